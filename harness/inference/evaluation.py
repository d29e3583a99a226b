"""Scores trained policies, beside random ones on the same episodes."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from scipy import stats

from harness import usercode
from harness.diagnosis.returns import Estimate, greedy_shortfall
from harness.envs.vector.episode_stats import EpisodeStats
from harness.errors import ConfigError
from harness.inference import loading
from harness.inference.episodes import play_episodes, random_actors
from harness.inference.loading import LoadedPolicies
from harness.inference.video import VideoRecorder
from harness.runs.reader import Location
from harness.sampling.actor import Actor

_CHANGEABLE = (
    *("env.args", "env.source", "env.randomize", "env.wrappers", "model.custom"),
    *("evaluation.args", "evaluation.explore"),
)
_CHANGEABLE_IN_POLICIES = (".model.custom", ".fixed")
_PLAYS_ITSELF = (
    "The policy plays every agent here, so in a game between two sides these returns do not show "
    "its strength. Add --against random, or name another opponent."
)


def evaluate(
    location: Location,
    *,
    episodes: int,
    seed: int,
    trial: str | None,
    iteration: int | None,
    overrides: Sequence[str],
    explore: bool,
    video: Path | None,
) -> dict[str, Any]:
    check_options(episodes, seed, overrides)
    recorder = VideoRecorder(video) if video else None
    with ExitStack() as stack:
        stack.callback(usercode.forget_all_but, ())  # The caller's modules may have the same names.
        trained = loading.load(
            location, trial, iteration, seed, overrides=overrides, with_env=stack
        )
        if any(not each.strip().startswith("evaluation.explore") for each in overrides):
            trained = replace(trained, training_scores=[])  # They are from another task.
        explore = explore or trained.experiment.evaluation.explore
        return _evaluate(trained, episodes, seed, explore, recorder)


def check_options(episodes: int, seed: int, overrides: Sequence[str]) -> None:
    if episodes < 1 or not 0 <= seed < 2**31:
        raise ConfigError("episodes must be 1 or more, and seed from 0 to 2**31 - 1.")
    for assignment in overrides:
        check_changeable(assignment.partition("=")[0].strip(), f"--set {assignment}")


def check_changeable(path: str, option: str) -> None:
    """Refuse a setting that an evaluation does not read. `option` is what the error names."""
    if not path.startswith(_CHANGEABLE) and not any(e in path for e in _CHANGEABLE_IN_POLICIES):
        raise ConfigError(
            f"{option} would be ignored. An evaluation takes env.args, env.source, "
            "env.randomize, env.wrappers, model.custom, evaluation.args, evaluation.explore "
            "and policies.NAME.fixed."
        )


def _evaluate(
    trained: LoadedPolicies, episodes: int, seed: int, explore: bool, recorder: VideoRecorder | None
) -> dict[str, Any]:
    trained.require_own_env()
    seeds, rng = range(seed, seed + episodes), np.random.default_rng(seed)
    stand_ins = random_actors(trained, rng)
    with usercode.user_code_errors("The environment or the model raised an exception."):
        played = _play(trained, trained.actors, seeds, explore, recorder)
        baseline = _play(trained, trained.actors | stand_ins, seeds, explore, None)
    warnings = trained.warnings
    if not explore and episodes > 1 and len(trained.training_scores) > 1:
        greedy, random = (
            Estimate.of(
                [sum(e.returns.get(name, 0.0) for name in stand_ins) for e in each.episodes]
            )
            for each in (played, baseline)
        )
        if text := greedy_shortfall(greedy, Estimate.of(trained.training_scores), random):
            warnings = [*warnings, f"{text} Add --explore."]
    is_game = sum(len(each.agents) for each in trained.layout.policies.values()) > 1
    adds_to_zero = not any(
        abs(e.total) > 1e-6 for each in (played, baseline) for e in each.episodes
    )
    plays_itself = stand_ins.keys() == trained.layout.all_policies.keys()
    if trained.experiment.self_play or (is_game and plays_itself and adds_to_zero):
        warnings = [*warnings, _PLAYS_ITSELF]
    return {
        **trained.origin,
        "explore": explore,
        "episodes": episodes,
        "seed": seed,
        "changed_args": trained.changed_args,
        **_scores(played, trained),
        "random": _scores(baseline, trained),
        "video": recorder and recorder.save(),
        "warnings": warnings,
    }


def interval(values: Sequence[float]) -> list[float] | None:
    """Student's 95% interval for the mean."""
    if len(values) < 2:
        return None
    half = stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / np.sqrt(len(values))
    return [fmean(values) - float(half), fmean(values) + float(half)]


def _play(
    trained: LoadedPolicies,
    actors: Mapping[str, Actor],
    seeds: range,
    explore: bool,
    recorder: VideoRecorder | None,
) -> EpisodeStats:
    total = EpisodeStats()
    for episode in play_episodes(trained, actors, seeds, explore, recorder):
        total.add(episode)
    return total


def _scores(episode_stats: EpisodeStats, trained: LoadedPolicies) -> dict[str, Any]:
    def summarise(returns: list[float]) -> dict[str, Any]:
        return {
            "return_mean": fmean(returns),
            "return_interval": interval(returns),
            "returns": returns,
        }

    return summarise([episode.total for episode in episode_stats.episodes]) | {
        "episode_len_mean": fmean(episode.length for episode in episode_stats.episodes),
        "policies": {
            name: summarise([episode.returns.get(name, 0.0) for episode in episode_stats.episodes])
            for name in trained.layout.all_policies
        },
        "info": episode_stats.info_means(),
    }
