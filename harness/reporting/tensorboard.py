"""TensorBoard as an application for our own server, as its server takes no token."""

from pathlib import Path
from typing import Any

from uvicorn.middleware.wsgi import WSGIMiddleware  # type: ignore[attr-defined]

from harness import invocation, usercode
from harness.errors import ConfigError


def application(folder: Path) -> Any:
    if not usercode.is_installed("tensorboard"):
        fix = invocation.how_to_install("tensorboard")
        raise ConfigError(f"--tensorboard needs its package. {fix}")
    from tensorboard import program  # type: ignore[import-untyped]

    made = []

    class Unserved(program.TensorBoardServer):
        def __init__(self, app: Any, flags: Any) -> None:
            made.append(app)

        def serve_forever(self) -> None:
            pass

        def get_url(self) -> str:
            return ""

    board = program.TensorBoard(server_class=Unserved)
    board.configure(logdir=str(folder), load_fast="false")  # The fast loader has its own port.
    board.launch()
    return WSGIMiddleware(made[0])
