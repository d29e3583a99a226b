"""Puts a baseline in the place of the trainable policies, and compares the two."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from harness import usercode
from harness.config import Experiment
from harness.config.document import is_script
from harness.config.score import sign_of
from harness.envs.layout import EnvLayout
from harness.envs.schedule import EnvVariant
from harness.envs.vector.episode_set import EpisodeSet
from harness.envs.vector.episode_stats import Episode
from harness.envs.vector.scripted_policy import Script
from harness.errors import ConfigError
from harness.inference.episodes import play_briefly, play_episodes
from harness.inference.games.matches import Referee
from harness.inference.games.players import Entry, fixed_opponents, scripted
from harness.inference.games.seating import Seat, seated, take_seat
from harness.inference.loading import LoadedPolicies, models_of
from harness.inference.networks import references_of
from harness.models.actor import RandomActor
from harness.runs.final import BaselineFigures, Figures

CHECKED_STEPS = 30
Baseline = Mapping[str, LoadedPolicies]
"""The player that takes each trainable policy's place."""


def load(host: LoadedPolicies, name: str) -> Baseline:
    given, setting = host.experiment.baselines[name], f"baselines.{name}"
    named = given if isinstance(given, dict) else dict.fromkeys(host.learners, given)
    if named.keys() != set(host.learners):
        raise ConfigError(
            f"{setting} must name a player for each trainable policy, and no other: "
            f"{', '.join(host.learners):.300}."
        )
    players = {each: _player(host, each, setting) for each in dict.fromkeys(named.values())}
    return {policy: players[reference] for policy, reference in named.items()}


def _player(host: LoadedPolicies, reference: str, setting: str) -> LoadedPolicies:
    if is_script(reference):
        return scripted(host, setting, Script.load(reference, setting))
    try:
        if (entry := Entry.parse(reference)).is_every_checkpoint or not entry.location:
            raise ConfigError("Name one checkpoint, or a script as file.py:function.")
        loaded = replace(entry.load(0, is_lazy=True), name=setting)
    except ConfigError as error:
        raise ConfigError(f"{setting}: {error} --set {setting}=null removes it.") from None

    @cache
    def with_its_own_code() -> Any:
        """The two runs' code may have modules of the same names."""
        usercode.forget_all_but(references_of(loaded.experiment))
        actors = loaded.actors
        usercode.forget_all_but(references_of(host.experiment))
        return actors

    has_code = any(model.custom for model in models_of(loaded.experiment))
    return replace(loaded, make_actors=with_its_own_code) if has_code else loaded


def _seated(host: LoadedPolicies, baseline: Baseline) -> LoadedPolicies:
    """Fixed and frozen policies keep their agents, as they are a part of the task."""
    seats = {}
    for policy, spaces in host.layout.all_policies.items():
        if policy in baseline:
            seats[policy] = take_seat(baseline[policy], policy, spaces.agents, host.layout)
        elif policy in host.layout.fixed:
            script = Script.fixed(host.experiment, policy)
            seats[policy] = Seat(scripted(host, policy, script), [policy])
        else:
            seats[policy] = Seat(host, [policy])
    return seated(host, seats, host.layout.mapping.policy_of)


def play(
    host: LoadedPolicies,
    baseline: Baseline | None,
    opponents: Sequence[LoadedPolicies],
    chunks: Iterable[Sequence[int]],
    **options: Any,
) -> Iterator[Episode]:
    """The host's episodes, or a baseline's in its place. With opponents, its games against them.

    One copy of the environment plays all the chunks of seeds, but games need new ones for each.
    """
    if opponents:
        player = next(iter(baseline.values())) if baseline else host
        referee = Referee(host, ())
        games = (referee.against_all(player, opponents, seeds, **options) for seeds in chunks)
        return chain.from_iterable(games)
    together = _seated(host, baseline) if baseline else host
    return play_episodes(together, chain.from_iterable(chunks), **options)


def check(experiment: Experiment, layout: EnvLayout, variant: EnvVariant) -> None:
    """Raise ConfigError unless each baseline fits, and each script can take a few steps.

    Self-play's fixed opponents are scripts too, and play on through short games.
    """
    rng = np.random.default_rng(0)
    actors: Any = {name: RandomActor(each.actions, rng) for name, each in layout.policies.items()}
    acting = layout.without_critics()
    host = LoadedPolicies(experiment, acting, lambda: actors, {}, frozenset(), {}, variant=variant)
    for opponent in fixed_opponents(host)[1:]:  # The first is the random player.
        with usercode.user_code_errors(f"The opponent {opponent.name} raised an exception."):
            play_briefly(opponent, range(CHECKED_STEPS), CHECKED_STEPS)
    for name in experiment.baselines:
        with usercode.user_code_errors(f"baselines.{name} raised an exception."):
            together = _seated(host, baseline := load(host, name))
            if all(each.scripts for each in baseline.values()):
                play_briefly(together, [0], CHECKED_STEPS)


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
    figures = BaselineFigures(**vars(figures_of(baseline, metric)))
    if difference := policy.minus(baseline, metric):
        figures.difference, figures.difference_sem = difference.mean, difference.sem
        figures.low, figures.high = difference.interval() or (None, None)
        sign = sign_of(experiment.score_mode) if experiment.episode_score == metric else 1
        figures.verdict = difference.verdict(sign)
    return figures
