"""Blanks the secrets that the user's code or a library prints into a run's logs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from harness import redaction
from harness.runs.directory import RunDirectory

_SECONDS = 0.5


@contextmanager
def running(run: Callable[[], RunDirectory]) -> Iterator[None]:
    """The main log is blanked as it grows, in case of a kill. The others arrive at the end."""
    has_ended = threading.Event()

    def follow() -> None:
        position = 0
        while not has_ended.wait(_SECONDS):
            with suppress(OSError):
                position = redaction.blank_file(run().logs / "harness.log", position)

    threading.Thread(target=follow, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
        files = *run().logs.rglob("*"), *run().path.glob("tune/*/error.*")
        for file in files if redaction.known() else ():
            with suppress(OSError):
                redaction.blank_file(file)
