"""What workers are asked to do, and how several of them share one task's episodes."""

import fcntl
import math
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from harness.envs.layout import EnvLayout

_COUNTER_BYTES = 8


class Died(str):
    """In place of a task's result, or of an episode: why its process ended."""


class Hung(str):
    """In place of a task's result: where its process was when it was ended."""


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    """What an error about it begins with."""
    settings: str
    """Only tasks with the same one share a process, so that none sees another's state."""
    method: Callable[..., Any]
    """Of the process's worker."""
    arguments: tuple[Any, ...]
    seeds: Sequence[int] = ()
    """Of episodes that free processes share. `method` then gets a `SeedQueue` last, and returns an
    item for each seed that it took. Anything but a list ends the task, and is its result."""
    chunk: int = 1
    """How many seeds a process takes at a time."""
    may_die: bool = True
    may_hang: bool = False
    """Whether the others go on if it does. An environment that has hung would for them too."""
    note: str = ""
    """It is logged as the task begins."""

    @property
    def size(self) -> int:
        return len(self.seeds) or 1

    def fitted(self, layout: EnvLayout, chunks: int | None = None) -> "Task":
        """To what the environment allows. Give a number of `chunks` if each needs a new copy."""
        # Where the process keeps a series of episodes, each task needs a process of its own.
        settings = uuid.uuid4().hex if layout.has_series_in_process else self.settings
        # A copy that goes through a series of scenarios must play them all by itself.
        chunks = chunks if layout.follows_seed else 1
        return replace(self, settings=settings, chunk=math.ceil(self.size / (chunks or self.size)))


class SeedQueue:
    """One process's view of a task's seeds. It takes the next when it is free to play them."""

    def __init__(self, task: Task, take: Callable[[int], int]) -> None:
        """`take` reserves so many seeds, and returns the number of the first."""
        self._task, self._take = task, take
        self.taken: list[int] = []
        """Their places among the task's seeds."""

    def has_more_than(self, count: int) -> bool:
        """Takes a chunk if it needs one for that, and one is left."""
        if len(self.taken) <= count:
            first = self._take(self._task.chunk)
            self.taken += range(first, min(first + self._task.chunk, self._task.size))
        return len(self.taken) > count

    def chunks(self, played: int = 0) -> Iterator[list[int]]:
        """The seeds that follow the first `played`."""
        while self.has_more_than(played):
            rest, played = self.taken[played:], len(self.taken)
            yield [self._task.seeds[number] for number in rest]


class Counters:
    """Numbers that forks share. The kernel frees the lock of a process that dies."""

    def __init__(self) -> None:
        self._file = open(os.memfd_create("counters"), "w+b", buffering=0)  # noqa: SIM115
        self.close = self._file.close

    def value(self, counter: int) -> int:
        stored = os.pread(self._file.fileno(), _COUNTER_BYTES, _COUNTER_BYTES * counter)
        return int.from_bytes(stored, "little")

    def add(self, counter: int, amount: int) -> int:
        """Returns the value before."""
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        try:
            after = ((before := self.value(counter)) + amount).to_bytes(_COUNTER_BYTES, "little")
            os.pwrite(self._file.fileno(), after, _COUNTER_BYTES * counter)
            return before
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)
