"""Plays a part of a round, in one of the final evaluation's worker processes."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from harness import usercode
from harness.config import Experiment
from harness.envs.layout import EnvLayout
from harness.envs.schedule import EnvVariant, evaluation_variant, fixed_args
from harness.envs.vector.episode_stats import Episode
from harness.errors import HarnessError
from harness.inference import loading, players
from harness.inference.baselines import Baseline
from harness.inference.episodes import Lineup, play_episodes
from harness.inference.loading import LoadedPolicies
from harness.inference.matches import Referee, fixed_opponent
from harness.inference.networks import Networks
from harness.runs import checkpoint

_MAX_NETWORKS = 4
ENDLESS_FACTOR, ENDLESS_STEPS = 10, 1000
"""Greedy play is stuck once an episode is that much longer than training's longest, and so long."""


@dataclass(frozen=True, eq=False)
class Trial:
    id: str
    experiment: Experiment
    stage: int
    layout: EnvLayout | None = None

    @property
    def variant(self) -> EnvVariant:
        return evaluation_variant(self.experiment, self.stage)

    @property
    def task(self) -> str:
        """Trials with the same one meet the same environment and opponents in an episode."""
        env, variant = self.experiment.env, self.variant
        drawn = {name: each for name, each in env.randomize.items() if name not in variant.pinned}
        others = {n: (b.agents, b.learns, b.fixed) for n, b in self.experiment.blocks.items()}
        arguments = sorted(fixed_args(self.experiment, variant).items())
        return repr((env.source, env.wrappers, env.action_mask, arguments, drawn, others))

    @property
    def networks(self) -> str:
        """Trials with the same one have the same layout, and can use the same networks."""
        experiment = self.experiment
        models = [experiment.settings_of(name).model for name in experiment.blocks or [None]]
        return repr((self.task, experiment.env, experiment.policies == "per_agent", models))


class Player(NamedTuple):
    trial: Trial
    checkpoint: Path
    is_greedy: bool = False
    baseline: str | None = None
    """It plays in place of the checkpoint's trainable policies."""
    opponents: tuple["Player | str", ...] = ()
    """In self-play, an episode is a game on each side against each. A name is a fixed opponent."""

    @property
    def name(self) -> str:
        return f"the baseline {self.baseline}" if self.baseline else self.trial.id


class _OutOfTime(BaseException):
    """It is no Exception, which would be blamed on the user's code."""


class _Stuck(BaseException):
    pass


class Worker:
    def __init__(self, index: int, count: int, on_step: Callable[[], None]) -> None:
        self._place, self._on_step = (index, count), on_step
        self._networks: dict[tuple[str, bool], Networks] = {}
        self._baselines: dict[str, Baseline] = {}

    def probe(self, trial: Trial, stored: Path) -> EnvLayout | str:
        """The trial's layout, or what went wrong."""
        try:
            return loading.probed(trial.experiment, trial.variant, checkpoint.read(stored), [])
        except HarnessError as error:
            return str(error)

    def warm_up(self, player: Player) -> None:
        """Act once, which imports the framework and traces the networks."""

        def stop(*_: Any) -> None:
            raise _OutOfTime

        with suppress(_OutOfTime, Exception):  # The round will meet any fault again.
            next(self._episodes(player, [0], after=0, on_step=stop))

    def play(
        self, player: Player, seeds: Sequence[int], after: int, deadline: float
    ) -> list[Episode | str] | str | None:
        """Each episode or why it failed. Or why the player is out, or None if time ran out."""
        found: list[Episode | str] = []
        steps, limit = 0, _step_limit(player)

        def check(*_: Any) -> None:
            nonlocal steps
            self._on_step()
            if (steps := steps + 1) > limit:
                raise _Stuck
            if time.monotonic() > deadline:
                raise _OutOfTime

        while len(found) < len(seeds):  # After a fault, a new copy plays the rest.
            try:
                check()
                with usercode.user_code_errors("The environment or a player raised an exception."):
                    rest, before = seeds[len(found) :], after + len(found)
                    for episode in self._episodes(player, rest, after=before, on_step=check):
                        found.append(episode)
                        steps = 0
            except _OutOfTime:
                return None
            except _Stuck:
                return f"An episode has not ended in {limit:,} steps."
            except HarnessError as error:
                found.append(str(error))
                steps = 0
        return found

    def _episodes(self, player: Player, seeds: Sequence[int], **options: Any) -> Iterator[Episode]:
        host, name = self._load(player, is_opponent=False), player.baseline
        if name and name not in self._baselines:
            self._baselines[name] = Baseline(host.experiment, name)
        baseline = self._baselines[name] if name else None
        if not player.opponents:
            lineup = baseline.lineup(host) if baseline else Lineup.of(host)
            return play_episodes(host, lineup, seeds, **options)
        opponents = (
            fixed_opponent(host.experiment, each)
            if isinstance(each, str)
            else players.Player(each.trial.id, self._load(each, is_opponent=True))
            for each in player.opponents
        )
        own = baseline.player if baseline else players.Player(player.trial.id, host)
        return Referee(host, (), seeds).against_all(own, opponents, **options)

    def _load(self, player: Player, *, is_opponent: bool) -> LoadedPolicies:
        trial, key = player.trial, (player.trial.networks, is_opponent)
        assert trial.layout
        networks = self._networks.pop(key, None) or Networks(trial.experiment, trial.layout, 0)
        self._networks = dict([*self._networks.items(), (key, networks)][-_MAX_NETWORKS:])
        snapshot = checkpoint.read(player.checkpoint)
        loaded = loading.of_snapshot(trial.experiment, trial.layout, snapshot, networks)
        loaded = loaded.exploring(not player.is_greedy)
        return replace(loaded, variant=trial.variant, worker=self._place)


def _step_limit(player: Player) -> float:
    """Greedy play may go round in a loop that sampling would leave."""
    is_on_trial = player.is_greedy and player.trial.experiment.evaluation.explore == "auto"
    if not is_on_trial or player.opponents:
        return math.inf
    recent = checkpoint.read(player.checkpoint).metadata["scores"]["recent"]
    longest: float = max((each["length"] for each in recent), default=math.inf)
    return max(ENDLESS_STEPS, ENDLESS_FACTOR * longest)
