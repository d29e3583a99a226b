"""Reports which line of the user's code is running, if the checks or a command take long."""

import contextlib
import logging
import mmap
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator

from harness import environ, processes
from harness.errors import is_our_code, is_user_code

REPEAT_SECONDS = 30.0
"""Seconds before the first message, and between its repeats."""
_WAITS = {"isolated", "judge", "_wait_for_workers"}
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
    """For a command that plays the environment, in its own process or in forks."""
    said_at = memoryview(mmap.mmap(-1, 8)).cast("d")

    def say(text: str) -> None:
        """Of the workers that are slow at the same time, one speaks."""
        if time.monotonic() - said_at[0] > REPEAT_SECONDS / 2:
            said_at[0] = time.monotonic()
            logging.getLogger("harness.inference").warning(text)

    with environ.restored(), report_if_slow(say, "playing"):
        yield
