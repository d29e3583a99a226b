"""Tells the driver what each of a trial's processes is doing, and lets it end an evaluation.

A busy Ray actor answers no call, so a thread in each process posts its current activity to Ray's
key-value store, which has no public interface.
"""

import signal
import threading
import time
from contextlib import suppress
from functools import cache

from ray.experimental import internal_kv

from harness import activity, clock
from harness.errors import location_of

STUCK_SECONDS = 5
"""Seconds that an activity must stay unchanged before its line names the code that is running."""
_MAX_RUNNERS_SHOWN = 3
_INTERRUPT = signal.SIGUSR2


@cache
def post_to(channel: str | None, process: int) -> None:
    """Start posting the main thread's activities. `process` is a runner's number, or 0."""
    if channel:
        if not process:
            signal.signal(_INTERRUPT, activity.abandon_if_optional)
        threading.Thread(target=_post, args=(channel, process), daemon=True).start()


def read(channel: str) -> str:
    lines = {}
    for key in internal_kv._internal_kv_list(f"{channel}/doing/"):
        if line := internal_kv._internal_kv_get(key):
            lines[int(key.rpartition(b"/")[2])] = line.decode()
    return summarise(lines)


def line_of(channel: str, process: int) -> str:
    return (internal_kv._internal_kv_get(f"{channel}/doing/{process}") or b"").decode()


def summarise(lines: dict[int, str]) -> str:
    """What follows "the trial is": the learner's line, then those of some runners at work."""
    if not lines:
        return ""
    shown = sorted(({0: "running"} | lines).items())[: 1 + _MAX_RUNNERS_SHOWN]
    return "; ".join(f"runner {n} is {line}" if n else line for n, line in shown)


def abandon_optional(channel: str) -> None:
    internal_kv._internal_kv_put(f"{channel}/abandon", b"yes")


def _post(channel: str, process: int) -> None:
    main, since, posted = threading.main_thread().ident or 0, clock.now(), ""
    seen: tuple[activity.Activity | None, str] = None, ""
    while True:
        time.sleep(1)
        # The main thread changes what is described, and Ray may be on its way out.
        with suppress(Exception):
            current = activity.current()
            line = current.describe() if current else ""
            if (current, line) != seen:
                seen, since = (current, line), clock.now()
            stuck = clock.now() - since
            if line and stuck >= STUCK_SECONDS and (place := location_of(main)):
                line += f", for {stuck:.0f} s in {place}"
            if line != posted:
                key = f"{channel}/doing/{process}"
                internal_kv._internal_kv_put(key, line.encode(errors="replace"))
                posted = line
            is_optional = current and current.is_optional and not process
            if is_optional and internal_kv._internal_kv_get(f"{channel}/abandon"):
                signal.pthread_kill(main, _INTERRUPT)  # This also ends a sleep or a socket's wait.
