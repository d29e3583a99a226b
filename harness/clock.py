"""A clock that stands still while this process is suspended, as by Ctrl-Z or a sleeping host."""

import re
import sys
import threading
import time
from pathlib import Path

_TICK = 0.25
_LONGEST_GAP = 1.0
"""Seconds between two ticks from which the process counts as having been suspended."""


class _Clock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last: tuple[float, float, int] | None = None
        self._ticker = threading.Thread(target=self._tick, daemon=True)
        self._suspended = 0.0

    def now(self) -> float:
        """Seconds since some fixed moment."""
        with self._lock:
            if self._last is None:
                self._ticker.start()
            wall, cpu, wakes = time.monotonic(), time.process_time(), self._wakes()
            if self._last and (gap := wall - self._last[0]) > _LONGEST_GAP:
                # Native code that holds the interpreter's lock delays a tick too. Then it uses the
                # CPU, or at least the ticker keeps waking to ask for the lock.
                waited = (wakes - self._last[2]) * sys.getswitchinterval()
                self._suspended += max(0.0, gap - _TICK - max(waited, cpu - self._last[1]))
            self._last = wall, cpu, wakes
            return wall - self._suspended

    def _wakes(self) -> int:
        try:
            status = Path(f"/proc/self/task/{self._ticker.native_id}/status").read_text()
        except OSError:  # A forked process has no ticker.
            return 0
        return sum(map(int, re.findall(r"^voluntary_ctxt_switches:\s*(\d+)", status, re.M)))

    def _tick(self) -> None:
        while True:
            time.sleep(_TICK)
            self.now()


now = _Clock().now
