"""Tells the driver what each of a trial's processes is doing.

A busy Ray actor answers no call, so a thread in each process posts its current activity to Ray's
key-value store, which has no public interface.
"""

import signal
import threading
import time
from contextlib import suppress

from ray.experimental import internal_kv

from harness import activity, clock
from harness.errors import location_of

STUCK_SECONDS = 5
"""Seconds that an activity must stay unchanged before its line names the code that is running."""
_MAX_RUNNERS_SHOWN = 3
_INTERRUPT = signal.SIGUSR2


_poster: "_Poster | None" = None


def post_to(channel: str | None, process: int) -> None:
    """Start posting this process's activities. `process` is a runner's number, or 0."""
    global _poster
    if channel and _poster is None:
        _poster = _Poster(channel, process)
    elif channel and _poster:
        _poster.channel = channel


def read(channel: str) -> str:
    lines = {}
    for key in internal_kv._internal_kv_list(f"{channel}/doing/"):
        if line := internal_kv._internal_kv_get(key):
            lines[int(key.rpartition(b"/")[2])] = line.decode()
    return summarise(lines)


def summarise(lines: dict[int, str]) -> str:
    """What follows "the trial is": the learner's line, then those of some runners at work."""
    if not lines:
        return ""
    shown = sorted(({0: "running"} | lines).items())[: 1 + _MAX_RUNNERS_SHOWN]
    return "; ".join(f"runner {n} is {line}" if n else line for n, line in shown)


def is_optional(channel: str) -> bool:
    return bool(internal_kv._internal_kv_get(f"{channel}/optional"))


def abandon_optional(channel: str) -> None:
    internal_kv._internal_kv_put(f"{channel}/abandon", b"yes")


class _Poster:
    def __init__(self, channel: str, process: int) -> None:
        self.channel, self._process, self._watched = channel, process, threading.get_ident()
        self._posted: dict[str, str] = {}
        self._state: tuple[activity.Activity | None, str] = None, ""
        self._since = clock.now()
        self._can_interrupt = not process and threading.current_thread() is threading.main_thread()
        if self._can_interrupt:
            signal.signal(_INTERRUPT, activity.abandon_if_optional)
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        while True:
            time.sleep(1)
            # The main thread changes what is described, and Ray may be on its way out.
            with suppress(Exception):
                self._post_current()

    def _post_current(self) -> None:
        current = activity.current()
        line = current.describe() if current else ""
        if (current, line) != self._state:
            self._state, self._since = (current, line), clock.now()
        stuck = clock.now() - self._since
        if line and stuck >= STUCK_SECONDS and (place := location_of(self._watched)):
            line += f", for {stuck:.0f} s in {place}"
        self._post(f"doing/{self._process}", line)
        if self._can_interrupt:
            is_optional = bool(current and current.is_optional)
            self._post("optional", "yes" * is_optional)
            if is_optional and internal_kv._internal_kv_get(f"{self.channel}/abandon"):
                # A signal also ends a sleep or a wait on a socket.
                signal.pthread_kill(self._watched, _INTERRUPT)

    def _post(self, name: str, text: str) -> None:
        key = f"{self.channel}/{name}"
        if text != self._posted.get(key, ""):
            internal_kv._internal_kv_put(key, text.encode(errors="replace"))
            self._posted[key] = text
