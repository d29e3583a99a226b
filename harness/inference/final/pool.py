"""Has all players play the same episodes on the worker processes, for as long as there is time."""

import math
import multiprocessing
import time
from collections.abc import Callable, Collection, Sequence
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.envs.spec import EnvLayout
from harness.envs.vector.episode_stats import Episode
from harness.inference.final.players import Player, Trial, Worker

Played = dict[Player, list[Episode]]

_GROWTH = 4
"""The most by which one block multiplies a round's episodes."""
_SHARE_OF_TIME_LEFT = 0.75
"""What a block is planned to take. One that does not end in time is lost."""
_worker: Worker


@dataclass(frozen=True)
class Round:
    title: str
    seeds: Sequence[int]
    """Of all the episodes that it would play, given time."""
    deadline: float
    least: int = 0
    """So many are played whatever the time."""
    after: int = 0
    """How many episodes the earlier rounds had."""


class Pool:
    def __init__(self, workers: int, show: Callable[[str, float], None]) -> None:
        context, self._workers, self._show = multiprocessing.get_context("fork"), workers, show
        self._executor = futures.ProcessPoolExecutor(
            workers, context, _start_worker, (context.Value("i", 0), workers)
        )
        self._executor.submit(int)  # This forks all the workers, before any thread is started.
        self.failures: dict[Player, str] = {}

    def probe(self, trials: Sequence[tuple[Trial, Path]]) -> list[EnvLayout | str]:
        running = [self._executor.submit(_call, "probe", *each) for each in trials]
        self._wait(running, math.inf, "trying the environment", 0.0)
        return [each.result() for each in running]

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
        played: Played = {player: [] for player in players}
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
            done, pace = end, (time.monotonic() - began) / (end - start)
            if not (still_in := goes_on(played) if goes_on else played):
                break
            pace *= len(still_in) / len(played)
            played = {player: played[player] for player in still_in}
        return played

    def _block(
        self,
        plan: Round,
        players: Sequence[Player],
        numbers: range,
        can_split: bool,
        optional: Collection[Player],
    ) -> Played | None:
        """None if a player that is not optional ran out of time."""
        deadline = math.inf if numbers.stop <= plan.least else plan.deadline
        joining_ends = (
            deadline - (deadline - time.monotonic()) / 2 if deadline < math.inf else deadline
        )
        parts = self._workers // math.gcd(self._workers, len(players)) if can_split else 1
        size = math.ceil(len(numbers) / parts)
        running = {
            player: [
                self._executor.submit(
                    _call,
                    "play",
                    player,
                    plan.seeds[first : min(first + size, numbers.stop)],
                    plan.after + first,
                    joining_ends if player in optional else deadline,
                )
                for first in numbers[::size]
            ]
            for player in players
        }
        tasks = [task for each in running.values() for task in each]
        text = f"{plan.title}, episode {numbers.stop:,}"
        self._wait(tasks, deadline, text, numbers.stop / len(plan.seeds))
        block: Played = {}
        for player, own in running.items():
            results = [task.result() if task.done() else None for task in own]
            if failure := next((each for each in results if isinstance(each, str)), None):
                self.failures[player] = failure
            elif None not in results:
                block[player] = [episode for each in results for episode in each or ()]
            elif player not in optional:
                return None
        return block

    def _wait(self, tasks: Sequence[Any], deadline: float, text: str, share: float) -> None:
        """A worker gives up at the deadline by itself, unless one step is taking long."""
        while not all(task.done() for task in tasks) and (left := deadline - time.monotonic()) > 0:
            self._show(text, share)
            futures.wait(tasks, timeout=min(1.0, left))


def _start_worker(started: Any, count: int) -> None:
    """Users make ports from a copy's worker_index, so each worker has its own."""
    global _worker
    with started.get_lock():
        _worker, started.value = Worker(started.value, count - 1), started.value + 1


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_worker, method)(*arguments)
