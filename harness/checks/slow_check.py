"""Reports which line of the user's code is running, if the checks or a command take long."""

import contextlib
import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator

from harness import environ, processes
from harness.errors import is_our_code, is_user_code

REPEAT_SECONDS = 30.0
"""Seconds before the first message, and between its repeats."""
_WAITS = {"isolated", "judge"}
"""Our functions that wait for another process, which reports for itself."""


@contextlib.contextmanager
def report_if_slow(say: Callable[[str], object], doing: str = "checking") -> Iterator[None]:
    watched, done, started = threading.get_ident(), threading.Event(), time.monotonic()
    callers = traceback.extract_stack()
    while callers[-1].filename in (__file__, contextlib.__file__):
        callers.pop()
    depth = len(callers)

    def watch() -> None:
        while not done.wait(REPEAT_SECONDS):
            stack = traceback.extract_stack(sys._current_frames()[watched])
            inner = stack[depth:]
            if any(f.name in _WAITS and is_our_code(f.filename) for f in inner):
                continue
            place = next((f for f in reversed(inner) if is_user_code(f.filename)), stack[-1])
            say(
                f"Still {doing} after {time.monotonic() - started:.0f} s, now in {place.name}() "
                f"at {place.filename}:{place.lineno}."
            )

    threading.Thread(target=watch, daemon=True).start()
    processes.around_isolated.append(in_a_fork := lambda: report_if_slow(say, doing))
    try:
        yield
    finally:
        processes.around_isolated.remove(in_a_fork)
        done.set()


@contextlib.contextmanager
def playing() -> Iterator[None]:
    """For a command that plays the environment in its own process."""
    with (
        environ.restored(),
        report_if_slow(logging.getLogger("harness.inference").warning, "playing"),
    ):
        yield
