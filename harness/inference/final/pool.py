"""Has all players play the same episodes on the worker processes, for as long as there is time."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from harness import usercode
from harness.config import Experiment
from harness.envs.layout import EnvLayout
from harness.envs.schedule import EnvVariant
from harness.envs.vector.episode_set import EpisodeSet, stepwise_infos
from harness.envs.vector.episode_stats import Episode
from harness.errors import HarnessError
from harness.inference import baselines, loading
from harness.inference.episodes import RAISED, StopPlaying, play_briefly
from harness.inference.games.matches import as_episode_set
from harness.inference.games.players import fixed_opponents
from harness.inference.loading import LoadedPolicies
from harness.inference.networks import Networks
from harness.inference.workers.count import WorkerCount
from harness.inference.workers.scheduler import Workers
from harness.inference.workers.tasks import SeedQueue, Task
from harness.runs import checkpoint
from harness.runs.trial_directory import CheckpointInfo

_GROWTH = 4
"""The most by which one block multiplies a round's episodes."""
_SHARE_OF_TIME_LEFT = 0.75
"""What a block is planned to take. One that does not end in time is lost."""
MIN_FAULTS = 3
"""A player is out once so many of its episodes have failed, if that is most of them."""
ENDLESS_FACTOR, ENDLESS_STEPS = 10, 1000
"""Greedy play is stuck once an episode is that much longer than training's longest, and so long."""


class Trial:
    layout: EnvLayout
    """Set once the environment has been probed."""

    def __init__(self, name: str, experiment: Experiment, variant: EnvVariant) -> None:
        self.id, self.experiment, self.variant = name, experiment, variant
        self.task = loading.task_of(experiment, variant)
        per_agent, models = experiment.policies == "per_agent", loading.models_of(experiment)
        self.networks = repr((self.task, experiment.env, per_agent, models))
        """Trials with the same one have the same layout, and can use the same networks."""
        self.chooses_way = experiment.evaluation.explore == "auto"
        """Whether the episodes decide between sampling and greedy play."""


class Player(NamedTuple):
    trial: Trial
    checkpoint: CheckpointInfo
    is_greedy: bool = False
    baseline: str | None = None
    """It plays in place of the checkpoint's trainable policies."""
    rivals: tuple["Player", ...] = ()
    meets_fixed: bool = False
    """In self-play, an episode is a game on each side against each rival and fixed opponent."""

    @property
    def name(self) -> str:
        return f"the baseline {self.baseline}" if self.baseline else self.trial.id

    @property
    def plays_games(self) -> bool:
        return bool(self.rivals or self.meets_fixed)


Played = dict[Player, EpisodeSet]
_Tried = dict[Player, list[Episode | str]]
"""With the cause in place of an episode that failed."""


class Round(NamedTuple):
    title: str
    seeds: Sequence[int]
    """Of all the episodes that it would play, given time."""
    deadline: float
    least: int = 0
    """How many episodes are played whatever the time."""
    after: int = 0
    """How many episodes the earlier rounds had."""


class Pool:
    def __init__(self, workers: int, patience: float, show: Callable[[str, float], None]) -> None:
        self._count, self._show = WorkerCount(workers), show
        self._workers = Workers(_Worker, self._count, patience)
        self.note_memory = self._count.note_memory
        self._stepwise_infos: set[str] = set()
        self.failures: dict[Player, str] = {}
        self.left_out = Counter[str]()
        """How many episodes count for nobody, by the fault that some player had in them."""

    def probe(self, trials: Collection[tuple[Trial, Path]]) -> list[EnvLayout | str]:
        """Each trial's layout with that checkpoint, or what went wrong."""
        tasks = [Task(each[0].id, each[0].networks, _Worker.probe, each) for each in trials]
        return self._run(tasks, math.inf, "trying the environment")

    def warm_up(self, player: Player, deadline: float) -> None:
        tasks = [_task(_Worker.warm_up, player) for _ in range(self._count.now)]
        self._run(tasks, deadline, "building the networks")

    def play(
        self,
        plan: Round,
        players: Sequence[Player],
        optional: Collection[Player] = (),
        goes_on: Callable[[Played], Collection[Player]] = list,
    ) -> Played:
        """The episodes of those who played to the end. All have the same ones, and perhaps none.

        `optional` players join, in their order, only while time is ample. After each block of
        episodes, `goes_on` says who is still in. If that is nobody, the round ends.
        """
        tried: _Tried = {player: [] for player in players}
        done, pace = 0, math.inf
        # A copy that goes through a series of scenarios must play them all by itself.
        can_split = all(each.trial.layout.follows_seed for each in players)
        while tried and done < len(plan.seeds):
            began, start = time.monotonic(), done if can_split else 0
            if done:
                affordable = _SHARE_OF_TIME_LEFT * (plan.deadline - began) / pace
                end = int(min(start + affordable, _GROWTH * done))
            else:
                end = math.ceil(self._count.now / len(tried)) if can_split else 1
            if done < plan.least:
                end = min(plan.least, max(end, _GROWTH * done))
            if (end := min(end, len(plan.seeds))) <= done:
                break
            parts = self._count.now // math.gcd(self._count.now, len(tried))
            if not self._add_block(plan, tried, range(start, end), parts, () if done else optional):
                break
            done, pace = end, (time.monotonic() - began) / (end - start)
            if not (still_in := goes_on(self._sets(tried))):
                break
            pace *= len(still_in) / len(tried)
            tried = {player: tried[player] for player in still_in}
        for episode in zip(*tried.values(), strict=True):
            self.left_out.update([each for each in episode if isinstance(each, str)][:1])
        return self._sets(tried)

    def _add_block(
        self, plan: Round, tried: _Tried, numbers: range, parts: int, optional: Collection[Player]
    ) -> bool:
        """Play those episodes, and drop the players that fail or are late.

        Returns False, and adds no episode, if a player that is not optional ran out of time.
        """
        deadline = math.inf if numbers.stop <= plan.least else plan.deadline
        joining_ends = (plan.deadline + 2 * time.monotonic()) / 3
        deadlines = {each: joining_ends if each in optional else deadline for each in tried}
        seeds, after = plan.seeds[numbers.start : numbers.stop], plan.after + numbers.start
        tasks = [
            _task(
                _Worker.play,
                p,
                after,
                deadlines[p],
                seeds=seeds,
                parts=parts if p.plays_games else None,
            )
            for p in tried
        ]
        text, progress = f"{plan.title}, episode {numbers.stop:,}", numbers.stop / len(plan.seeds)
        results = self._run(tasks, max(deadlines.values()), text, progress)
        late, block = [], {}
        for (player, earlier), own in zip(tried.items(), results, strict=True):
            if isinstance(own, str):
                self.failures[player] = own
            elif own is None:
                late.append(player)
            else:
                block[player] = earlier[: numbers.start] + own
        if any(player not in optional for player in late):
            return False
        tried.clear()
        for player, own in block.items():
            self._stepwise_infos |= stepwise_infos(e for e in own if isinstance(e, Episode))
            causes = [each for each in own if isinstance(each, str)]
            if len(causes) >= min(MIN_FAULTS, len(plan.seeds)) and 2 * len(causes) > len(own):
                self.failures[player] = causes[0]
            else:
                tried[player] = own
        return True

    def _run(self, tasks: list[Task], deadline: float, text: str, share: float = 0) -> list[Any]:
        return self._workers.run(tasks, deadline, lambda more: self._show(text + more, share))

    def _sets(self, tried: _Tried) -> Played:
        """An episode in which any player failed counts for none, so that all have the same ones."""
        failed = {n for own in tried.values() for n, e in enumerate(own) if isinstance(e, str)}
        sets, stepwise = {}, frozenset(self._stepwise_infos)
        for player, own in tried.items():
            sound: Any = [each for number, each in enumerate(own) if number not in failed]
            found = EpisodeSet.of(sound, player.trial.experiment, player.trial.layout.all_policies)
            found = replace(found, stepwise_infos=stepwise)
            sets[player] = as_episode_set(sound) if player.plays_games else found
        return sets


def _task(
    method: Callable[..., Any],
    player: Player,
    *arguments: Any,
    seeds: Sequence[int] = (),
    parts: int | None = None,
) -> Task:
    task = Task(player.name, player.trial.networks, method, (player, *arguments), seeds)
    return replace(task, may_hang=bool(player.baseline)).fitted(player.trial.layout, parts)


class _Worker:
    """The state of one worker process."""

    def __init__(self, index: int, last_index: int, on_step: Callable[[], None]) -> None:
        self._place, self._on_step = (index, last_index), on_step
        self._networks: dict[tuple[str, bool], Networks] = {}
        self._baselines: dict[str | None, baselines.Baseline] = {}

    def probe(self, trial: Trial, stored: Path) -> EnvLayout | str:
        try:
            return loading.probed(trial.experiment, trial.variant, checkpoint.read(stored), [])
        except HarnessError as error:
            return str(error)

    def warm_up(self, player: Player) -> None:
        """Act once, which imports the framework and traces the networks."""
        with suppress(Exception):  # The round will meet any fault again.
            play_briefly(self._load(player), [0], 1)

    def play(
        self, player: Player, after: int, deadline: float, queue: SeedQueue
    ) -> list[Episode | str] | str | None:
        """Each episode or why it failed. Or why the player is out, or None if time ran out."""
        found: list[Episode | str] = []
        steps, limit = 0, math.inf

        def check(*_: Any) -> None:
            nonlocal steps
            self._on_step()
            if (steps := steps + 1) > limit or time.monotonic() > deadline:
                raise StopPlaying

        while queue.has_more_than(len(found)):  # After a fault, a new copy plays the rest.
            try:
                check()
                with usercode.user_code_errors(RAISED):
                    limit = _step_limit(player, host := self._load(player))
                    rest, before = queue.chunks(len(found)), after + len(found)
                    for episode in self._episodes(player, host, rest, after=before, on_step=check):
                        found.append(episode)
                        steps = 0
            except StopPlaying:
                return f"An episode has not ended in {limit:,} steps." if steps > limit else None
            except HarnessError as error:
                found.append(str(error))
                steps = 0
        return found

    def _episodes(
        self,
        player: Player,
        host: LoadedPolicies,
        chunks: Iterable[Sequence[int]],
        **options: Any,
    ) -> Iterator[Episode]:
        if (name := player.baseline) and name not in self._baselines:
            self._baselines[name] = baselines.load(host, name)
        opponents = fixed_opponents(host) if player.meets_fixed else []
        opponents += [self._load(each, is_rival=True) for each in player.rivals]
        return baselines.play(host, self._baselines.get(name), opponents, chunks, **options)

    def _load(self, player: Player, *, is_rival: bool = False) -> LoadedPolicies:
        """Rivals share networks. Each one's weights are put in as its match begins."""
        trial, snapshot = player.trial, checkpoint.read(player.checkpoint.path)
        if (key := (trial.networks, is_rival)) not in self._networks:
            self._networks[key] = Networks(trial.experiment, trial.layout, 0)
        loaded = loading.of_snapshot(trial.experiment, trial.layout, snapshot, self._networks[key])
        loaded = loaded.exploring(not player.is_greedy)
        return replace(loaded, name=trial.id, variant=trial.variant, worker=self._place)


def _step_limit(player: Player, host: LoadedPolicies) -> float:
    """Greedy play may go round in a loop that sampling would leave."""
    if not (player.is_greedy and player.trial.chooses_way) or player.trial.experiment.self_play:
        return math.inf
    longest = max((each.length for each in host.training_episodes), default=math.inf)
    return max(ENDLESS_STEPS, ENDLESS_FACTOR * longest)
