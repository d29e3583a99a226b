"""Reports where the checks before training are stuck, if they take long."""

import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from harness.errors import is_user_code
from harness.runs.events import RunListener

REPEAT_SECONDS = 30.0
"""Seconds before the first message, and between its repeats."""


@contextmanager
def report_if_slow(listener: RunListener) -> Iterator[None]:
    watched, done, started = threading.get_ident(), threading.Event(), time.monotonic()
    depth = len(traceback.extract_stack()) - 2

    def watch() -> None:
        while not done.wait(REPEAT_SECONDS):
            stack = traceback.extract_stack(sys._current_frames()[watched])
            place = next(
                (f for f in reversed(stack[depth:]) if is_user_code(f.filename)), stack[-1]
            )
            listener.on_message(
                f"Still checking after {time.monotonic() - started:.0f} s, now in {place.name}() "
                f"at {place.filename}:{place.lineno}."
            )

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
