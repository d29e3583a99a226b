"""Measures how busy the cores are that this process may use."""

import os
from pathlib import Path

from harness.hardware.inventory import Machine

_IDLE, _WAITING_FOR_DISK, _COUNTED = 3, 4, 8
"""Columns of /proc/stat. The later ones repeat time that earlier ones have."""


class CpuMonitor:
    def __init__(self) -> None:
        self._names = {f"cpu{number}" for number in os.sched_getaffinity(0)}
        self._share = Machine().cores() / len(self._names)
        """Below 1 where a container's quota allows less than its cores."""
        self._last = self._ticks()

    def drain(self) -> dict[str, float]:
        """The utilisation in percent since the last call, if the kernel has counted any time."""
        before, self._last = self._last, self._ticks()
        idle, total = (now - then for now, then in zip(self._last, before, strict=True))
        return {"utilisation": min(100, 100 * (1 - idle / total) / self._share)} if total else {}

    def _ticks(self) -> tuple[int, int]:
        lines = map(str.split, Path("/proc/stat").read_text().splitlines())
        rows = [list(map(int, line[1:][:_COUNTED])) for line in lines if line[0] in self._names]
        return sum(row[_IDLE] + row[_WAITING_FOR_DISK] for row in rows), sum(map(sum, rows))
