"""The processes that play. Each serves one set of settings, so that none sees another's state."""

import gc
import mmap
import os
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import connection
from typing import Any, NoReturn

from harness import backends, processes
from harness.errors import end_of
from harness.inference.final.players import Trial, Worker
from harness.processes import keeper, last_words

HUNG = "The environment or a player took no step"
_TICK = 1.0


@dataclass(eq=False)
class Task:
    """A call of one of `Worker`'s methods."""

    trial: Trial
    name: str
    method: Callable[..., Any]
    arguments: tuple[Any, ...]
    is_done: bool = False
    result: Any = None
    death: str | None = None
    """Why its process is gone, if it is."""
    has_hung: bool = False

    def __post_init__(self) -> None:
        self.settings = self.trial.networks
        if self.trial.layout and self.trial.layout.has_series_in_process:
            self.settings += uuid.uuid4().hex  # So it gets a process of its own.


class Workers:
    def __init__(self, count: int, patience: float) -> None:
        """A process that takes no step for `patience` seconds is ended."""
        self._places: list[_Process | None] = [None] * count
        self._patience = patience
        self._frameworks: set[str] = set()
        """Those that a process has had to import. The later ones inherit them."""

    def run(self, tasks: Sequence[Task], deadline: float, show: Callable[[Task], None]) -> None:
        """A process gives up at the deadline by itself, unless one step is taking long."""
        waiting = list(tasks)
        while (left := [t for t in tasks if not t.is_done]) and time.monotonic() < deadline:
            if any(task.has_hung for task in tasks):  # The others might hang too, one by one.
                waiting.clear()
                if not any(each and each.task in left for each in self._places):
                    return
            self._hand_out(waiting)
            show(left[0])
            busy = [each for each in self._places if each and each.task]
            began = time.monotonic()
            ready = connection.wait([each.pipe for each in busy], min(_TICK, deadline - began))
            waited = min(time.monotonic() - began, _TICK)  # Any more was a suspension.
            for process in busy:
                if process.pipe in ready:
                    self._frameworks.update(process.receive())
                else:
                    process.end_if_stuck(waited, self._patience)

    def _hand_out(self, waiting: list[Task]) -> None:
        """A process goes on with its settings while it can, as a new one must import the code."""
        for process in self._places:
            if process and process.is_alive and not process.task:
                for task in [each for each in waiting if each.settings == process.settings][:1]:
                    waiting.remove(task)
                    process.send(task)
        for index, process in enumerate(self._places):
            if not waiting or (process and process.task):
                continue
            if process:
                process.end()
            served = {each.settings for each in self._places if each and each.is_alive}
            task = next((each for each in waiting if each.settings not in served), waiting[0])
            waiting.remove(task)
            for framework in self._frameworks:
                backends.preload(framework)
            new = self._places[index] = _Process(task.settings, index, len(self._places) - 1)
            new.send(task)


class _Process:
    def __init__(self, settings: str, index: int, last_index: int) -> None:
        """Users make ports from a copy's worker_index, so each living process has its own."""
        self.settings, self.is_alive = settings, True
        self.task: Task | None = None
        self._stepped, self._idle_seconds = mmap.mmap(-1, 1), 0.0
        self._output = open(os.memfd_create("output"), "w+b", buffering=0)  # noqa: SIM115
        self.pipe, theirs = connection.Pipe()
        if not (pid := keeper.fork()):
            self._serve(theirs, Worker(index, last_index, self._note_step))
        theirs.close()
        self._keeper = pid

    def send(self, task: Task) -> None:
        self.task, self._idle_seconds = task, 0.0
        with suppress(OSError):  # `receive` finds out why.
            self.pipe.send((task.method, task.arguments))

    def receive(self) -> list[str]:
        """Finish the task. Returns the frameworks that the process has imported."""
        assert self.task
        try:
            (self.task.result, error), frameworks = self.pipe.recv()
        except (EOFError, OSError):
            code = os.waitstatus_to_exitcode(os.waitpid(self._keeper, 0)[1])
            self.is_alive = False
            self._finish(f"A process {last_words.explain(self._outputs(), code)}")
            return []
        self._finish()
        if error:
            raise error
        return list(frameworks)

    def end_if_stuck(self, waited: float, patience: float) -> None:
        self._idle_seconds = 0.0 if self._stepped[0] else self._idle_seconds + waited
        self._stepped[0] = 0
        if self.task and self._idle_seconds > patience:
            os.kill(self._keeper, last_words.SHOW_STACK)
            time.sleep(_TICK)
            self.task.has_hung = True
            self._finish(
                f"{HUNG} in {patience:,.0f} s, and was ended. "
                "rllib.env_runners.sample_timeout_s sets another limit."
                + last_words.whereabouts(self._outputs())
            )
            self.end()

    def end(self) -> None:
        if self.is_alive:
            keeper.end(self._keeper)
        self.is_alive = False
        self.pipe.close()
        self._output.close()

    def _outputs(self) -> list[str]:
        return [end_of(f"/proc/self/fd/{self._output.fileno()}")]

    def _finish(self, death: str | None = None) -> None:
        assert self.task
        self.task.is_done, self.task.death, self.task = True, death, None
        self._output.seek(0)
        with suppress(OSError):  # The disk may be full.
            os.write(2, self._output.readall())
        self._output.truncate(self._output.seek(0))

    def _note_step(self) -> None:
        self._stepped[0] = 1

    def _serve(self, pipe: connection.Connection, worker: Worker) -> NoReturn:
        try:
            for stream in (1, 2):
                os.dup2(self._output.fileno(), stream)
            gc.freeze()
            last_words.leave()
            while True:
                method, arguments = pipe.recv()
                outcome = processes.outcome_of(method, worker, *arguments)
                last_words.flush_files()  # This process ends by SIGKILL.
                pipe.send((outcome, [name for name in backends.MODULES if name in sys.modules]))
        finally:
            last_words.exit_quietly(1)
