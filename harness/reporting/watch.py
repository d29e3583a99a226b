"""Serves the live page. It has two routes, and neither takes a path or changes anything."""

import hashlib
import ipaddress
import json
import os
import secrets
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse

from harness.config.settings import Server
from harness.errors import ConfigError
from harness.reporting import page
from harness.reporting.live import LiveFolder
from harness.serving import address

_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def serve(folder: Path, host: str, port: int, new_token: bool, say: Callable[[str], None]) -> None:
    """Answer requests until KeyboardInterrupt."""
    try:
        os.scandir(folder).close()
    except OSError as error:
        raise ConfigError(f"Cannot watch {folder}: {error.strerror}.") from None
    if not host.strip():
        raise ConfigError("--host is empty. Leave it out to listen on this machine alone.")
    made_token = secrets.token_hex(16) if new_token and not address.token() else None
    if made_token:
        os.environ["HARNESS_TOKEN"] = made_token
    listener = address.listen(Server(host=host, port=port), "--host or --port")
    runs = LiveFolder(folder)
    # Long runs take seconds to read, which can pass while the user opens the page.
    threading.Thread(target=runs.content, args=[None], daemon=True).start()
    app = application(runs, address.token(), host)
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=1,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    thread.start()
    is_any = ipaddress.ip_address(listener.getsockname()[0]).is_unspecified
    name = "127.0.0.1" if is_any else f"[{host}]" if ":" in host else host
    query = f"?token={made_token or '$HARNESS_TOKEN'}" if address.token() else ""
    say(f"Watching {folder} at http://{name}:{port}/{query}")
    try:
        while thread.is_alive():
            time.sleep(1)
    finally:
        server.should_exit = True
        thread.join(5)


def application(folder: LiveFolder, token: str | None, host: str = "localhost") -> FastAPI:
    app = FastAPI(openapi_url=None)
    # Other servers on the same host receive the cookie too, so it is not the token itself.
    cookie = hashlib.sha256(f"watch {token}".encode(errors="replace")).hexdigest()
    cookie_name = f"harness-{hashlib.sha256(cookie.encode()).hexdigest()[:8]}"

    @app.middleware("http")
    async def guard(
        request: Request, proceed: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        has_token = token and (
            _is_same(request.query_params.get("token"), token)
            or _is_same(request.headers.get("authorization"), f"Bearer {token}")
        )
        if token and not has_token and not _is_same(request.cookies.get(cookie_name), cookie):
            response: Response = PlainTextResponse("Add ?token=TOKEN to the address.", 401)
        elif not token and not _is_local(request.headers.get("host", ""), host):
            # Otherwise a web site could point its own name at loopback, and read the runs.
            response = PlainTextResponse("Use localhost in the address, or set a token.", 403)
        else:
            response = await proceed(request)
        if has_token:
            response.set_cookie(cookie_name, cookie, httponly=True, samesite="strict")
        response.headers.update(_HEADERS)
        return response

    @app.get("/")
    def whole_page(request: Request) -> Response:
        def read_content() -> page.Content:
            content = folder.content(request.query_params.getlist("run") or None)
            return [("list", content["list"]), *content["parts"]], content["data"]

        pieces = page.render(folder.path.name, read_content, is_live=True)
        return StreamingResponse(pieces, media_type="text/html")

    @app.get("/data")
    def update(request: Request, version: str = "") -> Response:
        content = folder.content(request.query_params.getlist("run") or None, version)
        return Response(json.dumps(content), media_type="application/json")

    @app.exception_handler(ConfigError)
    @app.exception_handler(OSError)
    def unreadable(_: Request, error: Exception) -> Response:
        return PlainTextResponse(str(error).encode(errors="replace"), 500)

    return app


def _is_same(given: str | None, expected: str) -> bool:
    return secrets.compare_digest(
        *(each.encode(errors="replace") for each in (given or "", expected))
    )


def _is_local(host_header: str, own_name: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host_header}").hostname or ""
        return name in ("localhost", own_name.lower()) or ipaddress.ip_address(name).is_loopback
    return False
