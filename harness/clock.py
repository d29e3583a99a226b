"""A clock that stands still while this process is suspended, as by Ctrl-Z or a sleeping host."""

import re
import sys
import threading
import time
from pathlib import Path

_TICK = 0.25
_LONGEST_GAP = 1.0
"""A gap of more seconds than this between two ticks may mean that the process was suspended."""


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
            wall, cpu, wakeups = time.monotonic(), time.process_time(), self._ticker_wakeups()
            if self._last and (gap := wall - self._last[0]) > _LONGEST_GAP:
                # Native code that holds the GIL delays a tick too, and that time must count. It
                # shows as CPU time, or as the ticker thread waking repeatedly to ask for the GIL.
                waited = (wakeups - self._last[2]) * sys.getswitchinterval()
                self._suspended += max(0.0, gap - _TICK - max(waited, cpu - self._last[1]))
            self._last = wall, cpu, wakeups
            return wall - self._suspended

    def _ticker_wakeups(self) -> int:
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
