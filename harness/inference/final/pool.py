"""Has all players play the same episodes on the worker processes, for as long as there is time."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from harness.envs.layout import EnvLayout
from harness.envs.vector.episode_set import stepwise_infos
from harness.envs.vector.episode_stats import Episode
from harness.errors import TrialError
from harness.inference.final.players import Player, Trial, Worker
from harness.inference.final.workers import Task, Workers

Played = dict[Player, list[Episode]]
_Tried = dict[Player, list[Episode | str]]
"""With the cause in place of an episode that failed."""

_GROWTH = 4
"""The most by which one block multiplies a round's episodes."""
_SHARE_OF_TIME_LEFT = 0.75
"""What a block is planned to take. One that does not end in time is lost."""
MIN_FAULTS = 3
"""A player is out once so many of its episodes have failed, if that is most of them."""


@dataclass(frozen=True)
class Round:
    title: str
    seeds: Sequence[int]
    """Of all the episodes that it would play, given time."""
    deadline: float
    least: int = 0
    """So many are played whatever the time, by those who have joined."""
    after: int = 0
    """How many episodes the earlier rounds had."""


class _Job(NamedTuple):
    """The arguments of `Worker.play`."""

    player: Player
    seeds: Sequence[int]
    after: int
    deadline: float


class Pool:
    def __init__(self, workers: int, patience: float, show: Callable[[str, float], None]) -> None:
        self._workers, self._show = workers, show
        self._processes = Workers(workers, patience)
        self.failures: dict[Player, str] = {}
        self.left_out = Counter[str]()
        """How many episodes count for nobody, by the fault that some player had in them."""
        self.stepwise_infos: set[str] = set()

    def probe(self, trials: Sequence[tuple[Trial, Path]]) -> list[EnvLayout | str]:
        tasks = [Task(each[0], each[0].id, Worker.probe, each) for each in trials]
        self._wait(tasks, math.inf, "trying the environment", 0.0)
        _raise_if_hung(tasks)
        return [task.death or task.result for task in tasks]

    def warm_up(self, player: Player, deadline: float) -> None:
        count = self._workers
        tasks = [Task(player.trial, player.name, Worker.warm_up, (player,)) for _ in range(count)]
        self._wait(tasks, deadline, "building the networks", 0.0)
        _raise_if_hung(tasks)

    def play(
        self,
        plan: Round,
        players: Sequence[Player],
        optional: Collection[Player] = (),
        goes_on: Callable[[Played], Collection[Player]] | None = None,
    ) -> Played:
        """The episodes of those who played to the end. All have the same ones, and perhaps none.

        `optional` players join, in their order, only while time is ample. After each block of
        episodes, `goes_on` says who is still in. If that is nobody, the round ends.
        """
        played: _Tried = {player: [] for player in players}
        done, pace = 0, math.inf
        while played and done < len(plan.seeds):
            began = time.monotonic()
            # A copy that goes through a series of scenarios must play them all by itself.
            can_split = all(each.trial.layout and each.trial.layout.follows_seed for each in played)
            start = done if can_split else 0
            if done:
                affordable = _SHARE_OF_TIME_LEFT * (plan.deadline - began) / pace
                end = int(min(start + affordable, _GROWTH * done))
            else:
                end = math.ceil(self._workers / len(played)) if can_split else 1
            if done < plan.least:
                end = min(plan.least, max(end, _GROWTH * done))
            end = min(end, len(plan.seeds))
            if end <= done:
                break
            block = self._block(
                plan, list(played), range(start, end), can_split, () if done else optional
            )
            if block is None:
                break
            played = {player: played[player][:start] + more for player, more in block.items()}
            for player, own in list(played.items()):
                causes = [each for each in own if isinstance(each, str)]
                if len(causes) >= min(MIN_FAULTS, len(plan.seeds)) and 2 * len(causes) > end:
                    self.failures[player] = causes[0]
                    del played[player]
            done, pace = end, (time.monotonic() - began) / (end - start)
            if not (still_in := goes_on(_without_faults(played)) if goes_on else played):
                break
            pace *= len(still_in) / len(played)
            played = {player: played[player] for player in still_in}
        for episode in zip(*played.values(), strict=True):
            self.left_out.update([each for each in episode if isinstance(each, str)][:1])
        return _without_faults(played)

    def _block(
        self,
        plan: Round,
        players: Sequence[Player],
        numbers: range,
        can_split: bool,
        optional: Collection[Player],
    ) -> _Tried | None:
        """None if a player that is not optional ran out of time."""
        deadline = math.inf if numbers.stop <= plan.least else plan.deadline
        joining_ends = (plan.deadline + 2 * time.monotonic()) / 3
        parts = self._workers // math.gcd(self._workers, len(players)) if can_split else 1
        size = math.ceil(len(numbers) / parts)
        jobs = [
            _Job(
                player,
                plan.seeds[first : min(first + size, numbers.stop)],
                plan.after + first,
                joining_ends if player in optional else deadline,
            )
            for player in players
            for first in numbers[::size]
        ]
        text, share = f"{plan.title}, episode {numbers.stop:,}", numbers.stop / len(plan.seeds)
        results: dict[Player, list[Any]] = {player: [] for player in players}
        for job, result in zip(jobs, self._run(jobs, text, share), strict=True):
            results[job.player].append(result)
        block: _Tried = {}
        for player, own in results.items():
            if failure := next((each for each in own if isinstance(each, str)), None):
                self.failures[player] = failure
            elif None not in own:
                block[player] = [episode for each in own for episode in each]
                self.stepwise_infos |= stepwise_infos(
                    _without_faults({player: block[player]})[player]
                )
        is_late = any(None in own and p not in optional for p, own in results.items())
        return None if is_late else block

    def _run(self, jobs: Sequence[_Job], text: str, share: float) -> list[Any]:
        """What `Worker.play` gives for each. A baseline that hangs is out."""
        tasks = {Task(job.player.trial, job.player.name, Worker.play, job): job for job in jobs}
        deadline, hung = max(job.deadline for job in jobs), dict[Player, str | None]()
        while left := [t for t, job in tasks.items() if not (t.is_done or job.player in hung)]:
            self._wait(left, deadline, text, share)
            _raise_if_hung([task for task in left if not tasks[task].player.baseline])
            if not any(task.has_hung for task in left):
                break
            hung |= {tasks[task].player: task.death for task in left if task.has_hung}
        return [
            hung.get(job.player) or ([task.death] * len(job.seeds) if task.death else task.result)
            for task, job in tasks.items()
        ]

    def _wait(self, tasks: Sequence[Task], deadline: float, text: str, share: float) -> None:
        began = time.monotonic()

        def show(task: Task) -> None:
            minutes = int(time.monotonic() - began) // 60
            self._show(f"{text}, {minutes} min so far for {task.name}" if minutes else text, share)

        self._processes.run(tasks, deadline, show)


def _raise_if_hung(tasks: Sequence[Task]) -> None:
    """An environment that has hung would for the other trials too, so the evaluation ends."""
    for task in tasks:
        if task.has_hung:
            raise TrialError(f"{task.name}: {task.death}")


def _without_faults(tried: _Tried) -> Played:
    """An episode in which any player failed counts for none, so that all have the same ones."""
    sound = [
        episode
        for episode in zip(*tried.values(), strict=True)
        if all(isinstance(each, Episode) for each in episode)
    ]
    return {player: [episode[number] for episode in sound] for number, player in enumerate(tried)}
