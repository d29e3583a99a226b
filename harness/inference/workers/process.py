"""One worker process, as its parent sees it: its tasks, its output, and how it ended."""

import gc
import mmap
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing import connection
from typing import Any, NoReturn

from harness import backends, processes, redaction
from harness.errors import end_of
from harness.inference.workers.tasks import Counters, Died, Hung, SeedQueue, Task
from harness.processes import keeper, last_words

HUNG = "The environment or a player took no step"
_STREAMS, _SECONDS_TO_SHOW_STACK = (1, 2), 1.0
OnStep = Callable[[], None]


class WorkerProcess:
    pipe: connection.Connection
    keeper: int

    def __init__(self, make_worker: Callable[[OnStep], Any], counters: Counters) -> None:
        self.settings: str | None = None
        """None while there is no process."""
        self._make_worker, self._counters, self._files = make_worker, counters, ExitStack()
        self._stepped, self._idle = mmap.mmap(-1, 1), 0.0
        self._takes = mmap.mmap(-1, 1)
        self._outputs: list[Any] = []

    def restart(self, settings: str) -> None:
        self.close()
        self._outputs = [open(os.memfd_create("output"), "w+b", buffering=0) for _ in _STREAMS]  # noqa: SIM115
        self.pipe, theirs = connection.Pipe()
        for each in (self.pipe, *self._outputs):
            self._files.callback(each.close)
        last_words.flush_streams()  # Or the fork would write their buffers too.
        if not (pid := keeper.fork()):
            self._serve(theirs)
        self.keeper, self.settings = pid, settings
        theirs.close()

    def close(self) -> None:
        if self.settings is not None:
            self.settings = None
            keeper.end(self.keeper)
        self._pass_on_output()
        self._files.close()
        self._outputs = []

    def send(self, task: Task, counter: int) -> None:
        self._idle, self._takes[0] = 0.0, 0
        with suppress(OSError):  # `receive` finds out why.
            self.pipe.send((task, counter))

    def receive(self, frameworks: set[str]) -> tuple[Any, list[int]]:
        """The result, and which episodes it has. `frameworks` gains those that were imported."""
        try:
            (result, error), numbers, imported, secrets = self.pipe.recv()
            frameworks.update(imported)
            redaction.adopt(secrets)
        except (EOFError, OSError):
            code = os.waitstatus_to_exitcode(os.waitpid(self.keeper, 0)[1])
            why = last_words.explain(self._last_output(), code)
            result, error, numbers, self.settings = Died(f"A process {why}"), None, [], None
        self._pass_on_output()
        if error:
            raise error
        return result, numbers

    @property
    def is_starting(self) -> bool:
        """Whether it has yet to finish its task's first chunk of episodes."""
        return self._takes[0] < 2

    def idle_seconds(self, waited: float) -> float:
        self._idle = 0.0 if self._stepped[0] else self._idle + waited
        self._stepped[0] = 0
        return self._idle

    def give_up(self, patience: float) -> Hung:
        os.kill(self.keeper, last_words.SHOW_STACK)
        time.sleep(_SECONDS_TO_SHOW_STACK)
        where = last_words.whereabouts(self._last_output())
        self.close()
        return Hung(
            f"{HUNG} in {patience:,.0f} s, and was ended. "
            f"rllib.env_runners.sample_timeout_s sets another limit.{where}"
        )

    def _last_output(self) -> list[str]:
        return [end_of(f"/proc/self/fd/{each.fileno()}") for each in self._outputs]

    def _pass_on_output(self) -> None:
        for stream, output in zip(_STREAMS, self._outputs, strict=False):
            output.seek(0)
            with suppress(OSError), open(stream, "wb", closefd=False) as own:  # A disk may be full.
                own.write(output.readall())
            output.truncate(output.seek(0))

    def _note_step(self) -> None:
        self._stepped[0] = 1

    def _take(self, counter: int, seeds: int) -> int:
        self._takes[0] = min(2, self._takes[0] + 1)
        return self._counters.add(counter, seeds)

    def _serve(self, pipe: connection.Connection) -> NoReturn:
        try:
            for stream, output in zip(_STREAMS, self._outputs, strict=True):
                os.dup2(output.fileno(), stream)
            gc.freeze()
            last_words.leave()
            worker = self._make_worker(self._note_step)
            absent = backends.MODULES.keys() - sys.modules.keys()
            while True:
                task, counter = pipe.recv()
                queue = SeedQueue(task, partial(self._take, counter))
                with processes.around_isolated[-1]():
                    outcome = processes.outcome_of(call, task, worker, queue)
                last_words.flush_files()  # This process ends by SIGKILL.
                imported = [name for name in absent if name in sys.modules]
                pipe.send((outcome, queue.taken, imported, redaction.remembered()))
        finally:
            last_words.exit_quietly(1)


def call(task: Task, worker: Any, queue: SeedQueue) -> Any:
    arguments = (*task.arguments, queue) if task.seeds else task.arguments
    return task.method(worker, *arguments)
