"""Gives each free worker a task, or a share of the episodes of one that has begun."""

import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import connection
from typing import Any

from harness import backends
from harness.errors import ConfigError, TrialError
from harness.inference.workers.count import WorkerCount
from harness.inference.workers.process import OnStep, WorkerProcess, call
from harness.inference.workers.tasks import Counters, Died, Hung, SeedQueue, Task
from harness.rllib import log_filter

_TICK, _TICK_WHILE_GROWING = 1.0, 0.05
_log = logging.getLogger(__name__)


class Clash(ConfigError):
    """A worker has failed at the start of a task, perhaps because another has its port."""


@dataclass(eq=False)
class _Job:
    """A task that has begun."""

    task: Task
    counter: int
    """Of the seeds that have been taken."""
    processes: int = 0
    episodes: dict[int, Any] = field(default_factory=dict)
    death: Died | None = None


class Workers:
    def __init__(
        self,
        make_worker: Callable[[int, int, OnStep], Any],
        count: WorkerCount,
        patience: float = math.inf,
        frameworks: Collection[str] = (),
    ) -> None:
        """Users make ports from a copy's worker_index, so a worker gets its index and the last.

        A process whose worker reports no step for `patience` seconds is ended.
        """
        self.count, self._patience = count, patience
        self._counters, self._job_numbers = Counters(), itertools.count()
        workers = (partial(make_worker, n, count.most - 1) for n in range(count.most))
        self._processes = [WorkerProcess(each, self._counters) for each in workers]
        self._busy: dict[WorkerProcess, _Job] = {}
        self.has_had_several = False
        """Whether two have played at once."""
        self._frameworks = set(frameworks)
        """Those that the processes need. They are imported once, here, before the next fork."""

    def close(self) -> None:
        for process in self._processes:
            process.close()
        self._counters.close()

    def run(
        self,
        tasks: Sequence[Task],
        deadline: float = math.inf,
        show: Callable[[str], object] = bool,
    ) -> list[Any]:
        """Each task's result, or None if it was not done by the deadline."""
        self._waiting: dict[str, deque[Task]] = {}
        self._running: list[_Job] = []
        self.results: dict[Task, Any] = {}
        for task in tasks:
            self._waiting.setdefault(task.settings, deque()).append(task)
        self._unbegun = total = sum(task.size for task in tasks)
        began, worked = time.monotonic(), 0.0
        try:
            while (self._waiting or self._running) and time.monotonic() < deadline:
                self._hand_out()
                minutes = int(time.monotonic() - began) // 60
                name = self._running[0].task.name if self._running else ""
                show(f", {minutes} min so far for {name}" if minutes and name else "")
                worked += self._wait_for_workers(deadline)
                left = self._unbegun + sum(map(self._left_of, self._running))
                keepers = [each.keeper for each in self._processes if each.settings is not None]
                self.count.update(worked, total - left, left, keepers)
        finally:
            for job in self._running:  # Its processes then find no seed left.
                self._counters.add(job.counter, job.task.size)
        return list(map(self.results.get, tasks))

    def _left_of(self, job: _Job) -> int:
        """The episodes that no process has taken."""
        return max(0, len(job.task.seeds) - self._counters.value(job.counter))

    def _hand_out(self) -> None:
        """A process goes on with its settings while it can, as a new one must import the code."""
        while idle := [p for p in self._processes[: self.count.now] if p not in self._busy]:
            shared = [
                job
                for job in self._running
                if self._left_of(job) and job.processes * job.task.chunk < job.task.size
            ]
            if not (shared or self._waiting):
                return
            wanted = {job.task.settings for job in shared}
            process = max(idle, key=lambda p: p.settings in self._waiting or p.settings in wanted)
            if (own := process.settings) in self._waiting:
                job = self._begin(own)
            elif own in wanted or not self._waiting:
                job = max(shared, key=lambda j: (j.task.settings == own, self._share_of(j)))
            else:
                served = {each.settings for each in self._processes}
                unserved = (each for each in self._waiting if each not in served)
                job = self._begin(next(unserved, next(iter(self._waiting))))
            if job.task.settings != own:
                self._import_frameworks()
                process.restart(job.task.settings)
            self._busy[process], job.processes = job, job.processes + 1
            self.has_had_several |= len(self._busy) > 1
            process.send(job.task, job.counter)

    def _share_of(self, job: _Job) -> float:
        return self._left_of(job) / (job.processes + 1)

    def _begin(self, settings: str) -> _Job:
        task = self._waiting[settings].popleft()
        if not self._waiting[settings]:
            del self._waiting[settings]
        _announce(task)
        self._unbegun -= task.size
        self._running.append(job := _Job(task, next(self._job_numbers)))
        return job

    def _import_frameworks(self) -> None:
        for framework in backends.ENVIRONMENT:
            if framework in self._frameworks:
                with backends.variables(framework), log_filter.hidden():
                    backends.preload(framework)

    def _wait_for_workers(self, deadline: float) -> float:
        """Wait for up to a tick, and take in what has come. Returns the workers' seconds."""
        busy, began = dict(self._busy), time.monotonic()
        tick = _TICK_WHILE_GROWING if self.count.now < self.count.most else _TICK
        ready = connection.wait([each.pipe for each in busy], min(tick, deadline - began))
        waited = min(time.monotonic() - began, _TICK)  # Any more was a suspension.
        for process in busy:
            if process.pipe in ready:
                try:
                    self._take_in(self._busy.pop(process), *process.receive(self._frameworks))
                except ConfigError as error:
                    if self.has_had_several and process.is_starting:
                        raise Clash(str(error)) from None
                    raise
            elif process.idle_seconds(waited) > self._patience:
                self._take_in(self._busy.pop(process), process.give_up(self._patience), [])
        return waited * len(busy)

    def _take_in(self, job: _Job, result: Any, numbers: Sequence[int]) -> None:
        if job not in self._running:  # It is late, or other processes have finished it.
            return
        task, job.processes = job.task, job.processes - 1
        if isinstance(result, Died) and not task.may_die:
            raise ConfigError(task.name + result)
        if isinstance(result, Hung):
            if not task.may_hang:
                raise TrialError(f"{task.name}: {result}")
            self._drop_waiting(task.name, result)  # They would hang too, one after another.
        if not (task.seeds and isinstance(result, Died | list)):
            return self._finish(job, result)
        if isinstance(result, list):
            job.episodes.update(zip(numbers, result, strict=True))
        else:
            job.death = result
            if not job.processes:  # Or processes that die as they start would never get further.
                self._counters.add(job.counter, task.chunk)
        # A process that is still starting has taken no episode, and is not waited for.
        if len(job.episodes) == task.size or not (job.processes or self._left_of(job)):
            self._finish(job, [job.episodes.get(number, job.death) for number in range(task.size)])

    def _finish(self, job: _Job, result: Any) -> None:
        self._counters.add(job.counter, job.task.size)
        self._running.remove(job)
        self.results[job.task] = result

    def _drop_waiting(self, name: str, result: Hung) -> None:
        for own in self._waiting.values():
            for task in [each for each in own if each.name == name]:
                own.remove(task)
                self.results[task] = result
        self._waiting = {settings: own for settings, own in self._waiting.items() if own}


def run_here(task: Task, worker: Any) -> Any:
    """All of a task, in a process that cannot fork."""
    _announce(task)
    firsts = itertools.count(step=task.chunk)
    return call(task, worker, SeedQueue(task, lambda _: next(firsts)))


def _announce(task: Task) -> None:
    if task.note:
        _log.info("%s", task.note)
