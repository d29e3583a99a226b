"""Serves the live page. It has two routes, and neither takes a path or changes anything."""

import ipaddress
import json
import os
import secrets
import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse

from harness.config.settings import Server
from harness.errors import ConfigError
from harness.reporting import page, tensorboard
from harness.reporting.live import LiveFolder
from harness.serving import address
from harness.serving.server import ServerThread


def serve(
    folder: Path,
    host: str,
    port: int,
    say: Callable[[str], None],
    *,
    new_token: bool,
    as_tensorboard: bool,
) -> None:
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
    app = tensorboard.application(folder) if as_tensorboard else application(LiveFolder(folder))
    is_any = ipaddress.ip_address(listener.getsockname()[0]).is_unspecified
    name = "127.0.0.1" if is_any else f"[{host}]" if ":" in host else host
    query = f"?token={made_token or '$HARNESS_TOKEN'}" if address.token() else ""
    with closing(ServerThread(app, listener, host)) as server:
        say(f"Watching {folder} at http://{name}:{port}/{query}")
        server.wait()


def application(folder: LiveFolder) -> FastAPI:
    app = FastAPI(openapi_url=None)
    # Long runs take seconds to read, which can pass while the user opens the page.
    threading.Thread(target=folder.content, args=[None], daemon=True).start()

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
