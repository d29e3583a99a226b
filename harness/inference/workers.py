"""The processes that play. Each serves one set of settings, so that none sees another's state."""

import gc
import mmap
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import connection
from typing import Any, NoReturn

from harness import backends, processes
from harness.errors import TrialError, end_of
from harness.processes import keeper, last_words

HUNG = "The environment or a player took no step"
_TICK = 1.0
OnStep = Callable[[], None]


class Died(str):
    """In place of a task's result: why its process ended."""


class Hung(str):
    """In place of a task's result: where its process was when it was ended."""


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    settings: str
    """Only tasks with the same one share a process."""
    method: Callable[..., Any]
    """Of the process's worker."""
    arguments: tuple[Any, ...]
    may_hang: bool = False
    """Whether the others go on if it does. An environment that has hung would for them too."""


class Workers:
    def __init__(
        self, make_worker: Callable[[int, int, OnStep], Any], count: int, patience: float
    ) -> None:
        """Users make ports from a copy's worker_index, so a worker gets its index and the last.

        A process whose worker reports no step for `patience` seconds is ended.
        """
        self._processes = [_Process(partial(make_worker, n, count - 1)) for n in range(count)]
        self._patience = patience
        self._frameworks: set[str] = set()
        """Those that a process has had to import. The later ones inherit them."""

    def run(self, tasks: Sequence[Task], deadline: float, show: Callable[[str], None]) -> list[Any]:
        """Each task's result, or None if it was not done by the deadline."""
        waiting, results, began = list(tasks), dict[Task, Any](), time.monotonic()
        while (left := [t for t in tasks if t not in results]) and time.monotonic() < deadline:
            self._hand_out(waiting)
            minutes = int(time.monotonic() - began) // 60
            show(f", {minutes} min so far for {left[0].name}" if minutes else "")
            for task, result in self._finished(deadline):
                results[task] = result
                if isinstance(result, Hung) and task in left:
                    if not task.may_hang:
                        raise TrialError(f"{task.name}: {result}")
                    # The others of its name would hang too, one after another.
                    results |= {each: result for each in waiting if each.name == task.name}
                    waiting = [each for each in waiting if each not in results]
        return list(map(results.get, tasks))

    def _hand_out(self, waiting: list[Task]) -> None:
        """A process goes on with its settings while it can, as a new one must import the code."""
        while waiting and (idle := [each for each in self._processes if not each.task]):
            wanted, served = {t.settings for t in waiting}, {p.settings for p in self._processes}
            process = max(idle, key=lambda each: each.settings in wanted)
            own = process.settings
            task = min(waiting, key=lambda each: (each.settings != own, each.settings in served))
            waiting.remove(task)
            if task.settings != own:
                for framework in self._frameworks:
                    backends.preload(framework)
                process.restart(task.settings)
            process.send(task)

    def _finished(self, deadline: float) -> Iterator[tuple[Task, Any]]:
        """Wait for up to a tick."""
        busy, began = {p: p.task for p in self._processes if p.task}, time.monotonic()
        ready = connection.wait([each.pipe for each in busy], min(_TICK, deadline - began))
        waited = min(time.monotonic() - began, _TICK)  # Any more was a suspension.
        for process, task in busy.items():
            if process.pipe in ready:
                yield task, process.receive(self._frameworks)
            elif process.idle_seconds(waited) > self._patience:
                yield task, process.give_up(self._patience)


class _Process:
    pipe: connection.Connection

    def __init__(self, make_worker: Callable[[OnStep], Any]) -> None:
        self.settings: str | None = None
        """None while there is no process."""
        self.task: Task | None = None
        self._make_worker, self._stepped, self._idle = make_worker, mmap.mmap(-1, 1), 0.0
        self._output = open(os.memfd_create("output"), "w+b", buffering=0)  # noqa: SIM115
        self._output_path = f"/proc/self/fd/{self._output.fileno()}"

    def restart(self, settings: str) -> None:
        if self.settings is not None:
            keeper.end(self._keeper)
        self.settings, (self.pipe, theirs) = settings, connection.Pipe()
        if not (pid := keeper.fork()):
            self._serve(theirs)
        theirs.close()
        self._keeper: int = pid

    def send(self, task: Task) -> None:
        self.task, self._idle = task, 0.0
        with suppress(OSError):  # `receive` finds out why.
            self.pipe.send((task.method, task.arguments))

    def receive(self, frameworks: set[str]) -> Any:
        """The task's result. `frameworks` gains those that the process has imported."""
        try:
            (result, error), imported = self.pipe.recv()
            frameworks.update(imported)
        except (EOFError, OSError):
            code = os.waitstatus_to_exitcode(os.waitpid(self._keeper, 0)[1])
            why = last_words.explain([end_of(self._output_path)], code)
            result, error, self.settings = Died(f"A process {why}"), None, None
        self._finish()
        if error:
            raise error
        return result

    def idle_seconds(self, waited: float) -> float:
        self._idle = 0.0 if self._stepped[0] else self._idle + waited
        self._stepped[0] = 0
        return self._idle

    def give_up(self, patience: float) -> Hung:
        os.kill(self._keeper, last_words.SHOW_STACK)
        time.sleep(_TICK)
        where, self.settings = last_words.whereabouts([end_of(self._output_path)]), None
        keeper.end(self._keeper)
        self._finish()
        return Hung(
            f"{HUNG} in {patience:,.0f} s, and was ended. "
            f"rllib.env_runners.sample_timeout_s sets another limit.{where}"
        )

    def _finish(self) -> None:
        self.task = None
        self._output.seek(0)
        with suppress(OSError):  # The disk may be full.
            os.write(2, self._output.readall())
        self._output.truncate(self._output.seek(0))

    def _note_step(self) -> None:
        self._stepped[0] = 1

    def _serve(self, pipe: connection.Connection) -> NoReturn:
        try:
            for stream in (1, 2):
                os.dup2(self._output.fileno(), stream)
            gc.freeze()
            last_words.leave()
            worker = self._make_worker(self._note_step)
            while True:
                method, arguments = pipe.recv()
                outcome = processes.outcome_of(method, worker, *arguments)
                last_words.flush_files()  # This process ends by SIGKILL.
                pipe.send((outcome, [name for name in backends.MODULES if name in sys.modules]))
        finally:
            last_words.exit_quietly(1)
