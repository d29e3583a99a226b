"""Puts a baseline in the place of the trainable policies, and compares the two."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from harness import usercode
from harness.config import Experiment
from harness.config.document import is_script, native_path
from harness.config.score import sign_of
from harness.envs.layout import EnvLayout
from harness.envs.schedule import EnvVariant
from harness.envs.vector.episode_set import EpisodeSet
from harness.envs.vector.scripted_policy import Script
from harness.errors import ConfigError
from harness.inference import export, loading
from harness.inference.episodes import Lineup, play_episodes
from harness.inference.loading import LoadedPolicies
from harness.inference.networks import references_of
from harness.inference.players import Entry, Player
from harness.inference.seating import Seat, Seating, take_seat
from harness.models.actor import RandomActor
from harness.runs.final import BaselineFigures, Figures

CHECKED_STEPS = 30


class Baseline:
    """Fixed and frozen policies keep their agents, as they are a part of the task."""

    def __init__(self, experiment: Experiment, name: str) -> None:
        self.name, self._experiment = name, experiment
        given = experiment.baselines[name]
        self._by_policy = given if isinstance(given, dict) else {}
        self._for_all = None if isinstance(given, dict) else given
        with self.explaining_errors():
            named = dict.fromkeys(given.values() if isinstance(given, dict) else [given])
            self._players = {each: self._load(each) for each in named}

    @property
    def player(self) -> Player:
        """For a game, in which it takes a whole side."""
        return self._players[self._for_all or ""]

    def seats(self, host: LoadedPolicies) -> dict[str, Seat]:
        """For each of the host's policies. Raises ConfigError if the baseline does not fit."""
        if self._by_policy and self._by_policy.keys() != set(host.learners):
            raise ConfigError(
                f"baselines.{self.name} must name a player for each trainable policy, and no "
                f"other: {', '.join(host.learners):.300}."
            )
        seats = {}
        for policy, spaces in host.layout.all_policies.items():
            if policy in host.layout.fixed:
                seats[policy] = Seat(Player(policy, Script.fixed(host.experiment, policy)), policy)
            elif policy not in host.learners:
                seats[policy] = Seat(Player(policy, host), policy)
            else:
                player = self._players[self._for_all or self._by_policy[policy]]
                seat = take_seat(player, policy, spaces.agents, host.layout)
                if isinstance(seat, str):
                    raise ConfigError(f"baselines.{self.name} cannot play as {policy}: {seat}.")
                seats[policy] = seat
        return seats

    def lineup(self, host: LoadedPolicies) -> Lineup:
        agents = {name: each.agents for name, each in host.layout.all_policies.items()}
        seating = Seating(self.seats(host), host.layout.mapping.policy_of, agents, host)
        return seating.lineup()

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        with usercode.user_code_errors(f"baselines.{self.name} raised an exception."):
            yield

    def _load(self, reference: str) -> Player:
        setting = f"baselines.{self.name}"
        if is_script(reference):
            return Player(self.name, Script.load(reference, setting))
        try:
            if (entry := Entry.parse(reference)).is_every_checkpoint or not entry.location:
                raise ConfigError("Name one checkpoint, or a script as file.py:function.")
            if not entry.is_run:
                return Player(self.name, export.read(native_path(entry.location), 0))
            loaded = loading.load(entry.location, None, entry.iteration, 0, is_lazy=True)
        except ConfigError as error:
            raise ConfigError(f"{setting}: {error} --set {setting}=null removes it.") from None
        return Player(self.name, replace(loaded, make_actors=self._apart(loaded)))

    def _apart(self, loaded: LoadedPolicies) -> Any:
        """The two runs' code may have modules of the same names."""
        models = (loaded.experiment.settings_of(name).model for name in loaded.layout.policies)
        if not any(model.custom for model in models):
            return loaded.make_actors

        def make_actors() -> Any:
            usercode.forget_all_but(references_of(loaded.experiment))
            actors = loaded.make_actors()
            usercode.forget_all_but(references_of(self._experiment))
            return actors

        return make_actors


class _Enough(BaseException):
    """Ends a long episode. It is no Exception, which would be blamed on the user's code."""


def check(experiment: Experiment, layout: EnvLayout, variant: EnvVariant) -> None:
    """Raise ConfigError unless each baseline fits, and each script can take a few steps."""
    rng = np.random.default_rng(0)
    actors: Any = {name: RandomActor(each.actions, rng) for name, each in layout.policies.items()}
    rngs, acting = dict.fromkeys(actors, rng), layout.without_critics()
    host = LoadedPolicies(
        experiment, acting, lambda: actors, rngs, frozenset(), {}, variant=variant
    )
    for name in experiment.baselines:
        baseline, steps = Baseline(experiment, name), itertools.count(1)

        def count_step(*_: Any, steps: Iterator[int] = steps) -> None:
            if next(steps) > CHECKED_STEPS:
                raise _Enough

        players = (seat.player.source for seat in baseline.seats(host).values())
        if all(each is host or isinstance(each, Script) for each in players):
            with suppress(_Enough), baseline.explaining_errors():
                list(play_episodes(host, baseline.lineup(host), [0], on_step=count_step))


def figures_of(played: EpisodeSet, metric: str) -> Figures:
    estimates = {name: played.estimate(name) for name in played.metrics}
    score, total = played.estimate(metric), estimates["return_mean"]
    return Figures(
        episodes=len(played),
        score=score.mean if score else None,
        score_sem=score.sem if score else None,
        return_mean=total.mean if total else None,
        info=played.info_means,
        metrics={name: (each.mean, each.sem) for name, each in estimates.items() if each},
    )


def compared(
    policy: EpisodeSet, baseline: EpisodeSet, metric: str, experiment: Experiment
) -> BaselineFigures:
    figures = BaselineFigures(**asdict(figures_of(baseline, metric)))
    if difference := policy.minus(baseline, metric):
        figures.difference, figures.difference_sem = difference.mean, difference.sem
        figures.low, figures.high = difference.interval() or (None, None)
        sign = sign_of(experiment.score_mode) if experiment.episode_score == metric else 1
        figures.verdict = difference.verdict(sign)
    return figures
