"""Decides how many workers play: those that pay for their start, may coexist, and fit in memory."""

import re
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from harness.config import Experiment
from harness.hardware.inventory import Machine
from harness.processes import keeper
from harness.runs.reader import StoredRun

WORKERS_ON_A_GPU = 2
"""For an environment that is on one."""
START_SECONDS = 0.2
"""About what a worker takes to load the players and build its environment."""
_SHARE_OF_MEMORY, _SECONDS_BETWEEN_LOOKS = 0.7, 1.0


def most_workers(run: StoredRun, experiment: Experiment) -> int:
    """`experiment` has a command's overrides, which overrule the run's `resources.env_runners`."""
    cores, at_once, given = Machine().cores(), run.concurrent_trials, experiment.resources
    runners = (run.document().data.get("resources") or {}).get("env_runners")
    if "env_runners" in given.model_fields_set:
        runners = given.env_runners
    if isinstance(runners, int):  # The user may have a simulator of which only so many can run.
        return min(cores, at_once * max(1, runners))
    plans = run.plan.get("plan", {}).get("trials", {}).values()
    was_alone = at_once == 1 and all(each.get("env_runners", 0) < 2 for each in plans)
    # Copies that disturb each other in one process may do so through a server or a file.
    return 1 if experiment.env.one_per_process and was_alone else cores


class WorkerCount:
    def __init__(self, most: int, *, starts_with_one: bool = False) -> None:
        self.most, self._wanted = most, 1 if starts_with_one else most
        self._memory, self._largest = _SHARE_OF_MEMORY * Machine().memory(), 1
        self._next_look = 0.0

    @property
    def now(self) -> int:
        return max(1, min(self._wanted, self.most, int(self._memory // self._largest)))

    def note_memory(self, of_one_worker: int) -> None:
        self._largest = max(self._largest, of_one_worker)

    def update(self, worked: float, begun: int, left: int, keepers: Collection[int]) -> None:
        """`worked` is all the workers' seconds for the episodes or tasks that they have `begun`."""
        before = self._wanted
        if begun and worked >= START_SECONDS:  # The first steps are slow, and say little.
            self._wanted = max(before, min(self.most, int(worked / begun * left / START_SECONDS)))
        if self.most > 1 and (self._wanted > before or time.monotonic() > self._next_look):
            self.note_memory(max(map(_peak_memory, keepers), default=0))
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS


def _peak_memory(root: int) -> int:
    """In bytes, of a worker and the simulators that it has started."""
    total = 0
    for pid in keeper.descendants([root]):
        with suppress(OSError):
            status = Path(f"/proc/{pid}/status").read_bytes()
            total += 1024 * sum(map(int, re.findall(rb"VmHWM:\s*(\d+)", status)))
    return total
