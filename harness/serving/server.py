"""Runs any of our servers in a thread, behind a guard on who may ask and how much."""

import hashlib
import ipaddress
import secrets
import socket
import threading
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import unquote, unquote_plus, urlsplit

import uvicorn
from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from harness.serving import address

MAX_BODY_BYTES = 8 << 20
_MAX_CONTAINERS = 1 << 20
"""Lists and objects in a body. Each takes 2 bytes there, and 30 times as many once it is parsed."""
_TOO_LARGE = f"A body may have {MAX_BODY_BYTES >> 20} MiB, and a million lists and objects."
_HEADERS = {
    b"cache-control": b"no-store",
    b"referrer-policy": b"no-referrer",
    b"x-content-type-options": b"nosniff",
    b"x-frame-options": b"DENY",
}


class ServerThread:
    def __init__(self, app: Any, listener: socket.socket, host: str, keep_alive: float = 5) -> None:
        """`host` is the listener's, as the user named it."""
        config = uvicorn.Config(
            Guard(app, address.token(), host),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=max(5, int(keep_alive)),
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=[[listener]], daemon=True)
        self._thread.start()

    def wait(self) -> None:
        while self._thread.is_alive():
            self._thread.join(1)

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join(5)


def error_response(status: int, field: str | None, text: str) -> JSONResponse:
    # A lone surrogate from the request would stop the answer from being encoded.
    error, field = (each and each.encode(errors="replace").decode() for each in (text, field))
    return JSONResponse({"error": error, "field": field}, status)


class Guard:
    """Wraps an ASGI application that listens on `host`.

    With a token, a request must carry that, or the cookie that an address with it has set. Without
    one, it must name this machine: a web site could point its own name at loopback.
    """

    def __init__(self, app: Any, token: str | None, host: str) -> None:
        self._app, self._token, self._host = app, token, host.lower()
        # Other servers on the same host receive the cookie too, so it is not the token itself.
        self._cookie = hashlib.sha256(f"watch {token}".encode(errors="replace")).hexdigest()
        self._cookie_name = f"harness-{hashlib.sha256(self._cookie.encode()).hexdigest()[:8]}"

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        request, size, containers = Request(scope), 0, 0
        is_in_address = self._is_token(*_tokens_in(scope["query_string"].decode("latin-1")))

        async def counted() -> Any:
            nonlocal size, containers
            body = (event := await receive()).get("body", b"")
            size += len(body)
            containers += body.count(b"[") + body.count(b"{")
            if size > MAX_BODY_BYTES or containers > _MAX_CONTAINERS:
                raise HTTPException(413, _TOO_LARGE)
            return event

        async def with_headers(event: Any) -> None:
            if event["type"] == "http.response.start":
                headers = dict(_HEADERS)
                if is_in_address:
                    cookie = f"{self._cookie_name}={self._cookie}"
                    headers[b"set-cookie"] = f"{cookie}; HttpOnly; Path=/; SameSite=strict".encode()
                event["headers"] = [*event["headers"], *headers.items()]
            await send(event)

        await (self._refusal(request, is_in_address) or self._app)(scope, counted, with_headers)

    def _refusal(self, request: Request, is_in_address: bool) -> JSONResponse | None:
        headers = request.headers
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if not (is_in_address or (scheme == "Bearer" and self._is_token(given))):
            host = headers.get("host", "localhost")  # Every browser sends one.
            has_cookie = _is_same(request.cookies.get(self._cookie_name, ""), self._cookie)
            if self._token and not has_cookie and request.scope["path"] != "/health":
                text = "Add ?token=TOKEN to the address, or send Authorization: Bearer TOKEN."
                return error_response(401, "Authorization", text)
            if not (self._token or _is_local(host, self._host)):
                return error_response(403, "Host", "Use localhost in the address, or set a token.")
            if headers.get("origin", host).rpartition("://")[2] != host:
                return error_response(403, "Origin", "Another site's page may not send requests.")
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return error_response(413, "body", _TOO_LARGE)
        return None

    def _is_token(self, *given: str) -> bool:
        return any(_is_same(each, self._token) for each in given) if self._token else False


@lru_cache(16)
def _is_local(host: str, own_name: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name in ("localhost", own_name) or ipaddress.ip_address(name).is_loopback
    return False


def _tokens_in(query: str) -> list[str]:
    """What `token=` may mean. People paste a token with `+`, `&` or `%` in it as it is."""
    if not (rest := f"&{query}".partition("&token=")[2]):
        return []
    value = rest.partition("&")[0]
    return [rest, unquote(rest), value, unquote(value), unquote_plus(value)]


def _is_same(given: str, expected: str) -> bool:
    return secrets.compare_digest(*(each.encode(errors="replace") for each in (given, expected)))
