"""Serves an application from a thread, behind the guard."""

import socket
import threading
from typing import Any

import uvicorn

from harness.serving import address
from harness.serving.guard import Guard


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
