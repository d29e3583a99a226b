"""Scores trained policies, beside random ones and the baselines on the same episodes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from harness import backends, processes, usercode
from harness.config import Experiment
from harness.diagnosis.returns import greedy_shortfall
from harness.envs.vector.episode_set import EpisodeSet, stepwise_infos
from harness.envs.vector.episode_stats import Episode
from harness.envs.vector.info_sums import without_a_mean
from harness.errors import ConfigError
from harness.estimates import Estimate
from harness.inference import loading
from harness.inference.baselines import Baseline, compared
from harness.inference.episodes import Lineup, play_episodes
from harness.inference.loading import LoadedPolicies
from harness.inference.matches import Referee, as_episode_set, fixed_opponent
from harness.inference.players import Player
from harness.inference.video import VideoRecorder
from harness.runs.reader import Location

_CHANGEABLE = (
    *("env.args", "env.source", "env.randomize", "env.wrappers", "model.custom", "baselines"),
    *("evaluation.args", "evaluation.explore", "evaluation.final_episodes", "include"),
)
_CHANGEABLE_IN_POLICIES = (".model.custom", ".fixed")
_RAISED = "The environment or the model raised an exception."
_OTHER_EPISODES = (
    "The environment goes through its episodes by state in its module, so the players have had "
    "different ones. `harness evaluate` without --video gives them the same."
)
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
    explore: bool | None,
    recorder: VideoRecorder | None,
) -> dict[str, Any]:
    paths = _paths(overrides)
    with ExitStack() as stack:
        stack.callback(usercode.forget_all_but, ())  # The caller's modules may have the same names.
        trained = loading.load(
            location, trial, iteration, seed, overrides=overrides, with_env=stack, is_lazy=True
        )
        trained.require_own_env()
        if not _needs_forks(trained, recorder):
            trained.make_actors()
        if any(not each.startswith(("evaluation.explore", "baselines")) for each in paths):
            trained = replace(trained, training_scores=[])  # They are from another task.
        trained = trained.exploring(explore_for(trained.experiment, overrides, explore))
        seeds = range(seed, seed + episodes)
        with usercode.user_code_errors(_RAISED):
            played = _play(trained, Lineup.of, seeds, recorder)
            random = _play(
                trained, partial(Lineup.at_random, rng=np.random.default_rng(seed)), seeds
            )
        warnings = trained.warnings + _doubts(trained, played, random)
        if trained.layout.has_series_in_process and not _needs_forks(trained, recorder):
            warnings.append(_OTHER_EPISODES)
        is_asked = any(each.startswith("baselines") for each in paths)
        pairs = _baselines(trained, played, seeds, None if is_asked else warnings)
    everyone = played, random, *(theirs for _, theirs in pairs.values())
    stepwise = stepwise_infos(episode for each in everyone for episode in each.episodes)
    alike = partial(replace, stepwise_infos=stepwise)
    baselines = {
        name: _beside(alike(ours), alike(theirs), trained.experiment)
        for name, (ours, theirs) in pairs.items()
    }
    return {
        **trained.origin,
        "explore": trained.explores,
        "episodes": episodes,
        "seed": seed,
        "changed_args": trained.changed_args,
        "score_metric": trained.experiment.episode_score and trained.experiment.score_metric,
        **_scores(alike(played), trained.experiment),
        "random": _scores(alike(random), trained.experiment),
        "baselines": baselines,
        "video": recorder and recorder.save(),
        "warnings": warnings,
    }


def explore_for(
    experiment: Experiment, overrides: Sequence[str], explore: bool | None
) -> bool | None:
    """What the user has asked for. None leaves each policy the way that is stored with it."""
    setting = experiment.evaluation.explore
    is_set = "evaluation.explore" in _paths(overrides) and setting != "auto"
    if is_set and explore not in (None, setting):
        option = "--explore" if explore else "--greedy"
        raise ConfigError(f"evaluation.explore would be ignored: {option} overrules it.")
    return bool(setting) if is_set else explore


def check_options(episodes: int, seed: int, overrides: Sequence[str]) -> None:
    if episodes < 1 or not 0 <= seed < 2**31:
        raise ConfigError("episodes must be 1 or more, and seed from 0 to 2**31 - 1.")
    for path, assignment in zip(_paths(overrides), overrides, strict=True):
        check_changeable(path, f"--set {assignment}")


def check_changeable(path: str, option: str) -> None:
    """Refuse a setting that an evaluation does not read. `option` is what the error names."""
    if not path.startswith(_CHANGEABLE) and not any(e in path for e in _CHANGEABLE_IN_POLICIES):
        raise ConfigError(
            f"{option} would be ignored. An evaluation takes {', '.join(_CHANGEABLE)} and "
            "policies.NAME.fixed."
        )


def _paths(overrides: Sequence[str]) -> list[str]:
    return [each.partition("=")[0].strip() for each in overrides]


def _needs_forks(trained: LoadedPolicies, recorder: VideoRecorder | None = None) -> bool:
    """Whether each player must have a process of its own to get the same episodes, and can."""
    return trained.layout.has_series_in_process and backends.can_fork() and not recorder


def _play(
    trained: LoadedPolicies,
    lineup_for: Callable[[LoadedPolicies], Lineup],
    seeds: range,
    recorder: VideoRecorder | None = None,
) -> EpisodeSet:
    def play() -> list[Episode]:
        return list(play_episodes(trained, lineup_for(trained), seeds, recorder=recorder))

    if _needs_forks(trained, recorder):
        episodes = processes.isolated(usercode.user_code_errors(_RAISED)(play))
    else:
        episodes = play()
    return EpisodeSet.of(episodes, trained.experiment, trained.layout.all_policies)


def _baselines(
    trained: LoadedPolicies, played: EpisodeSet, seeds: range, warnings: list[str] | None
) -> dict[str, tuple[EpisodeSet, EpisodeSet]]:
    """The policy's episodes and each baseline's.

    With `warnings`, one that fails is left out. A run that it names may have been deleted.
    """
    experiment, found = trained.experiment, {}

    def against_fixed(player: Player) -> EpisodeSet:
        names = experiment.self_play.fixed_opponents if experiment.self_play else ()
        opponents = (fixed_opponent(experiment, name) for name in names)
        return as_episode_set(list(Referee(trained, (), seeds).against_all(player, opponents)))

    if experiment.self_play and experiment.baselines:
        played = against_fixed(Player("the policy", trained))
    for name in experiment.baselines:
        try:
            baseline = Baseline(experiment, name)
            with baseline.explaining_errors():
                if experiment.self_play:
                    theirs = against_fixed(baseline.player)
                else:
                    theirs = _play(trained, baseline.lineup, seeds)
        except ConfigError as error:
            if warnings is None:
                raise
            warnings.append(f"The baseline {name} is left out. {error}")
            continue
        found[name] = played, theirs
    return found


def _beside(ours: EpisodeSet, theirs: EpisodeSet, experiment: Experiment) -> dict[str, Any]:
    figures = asdict(compared(ours, theirs, experiment.episode_score or "score", experiment))
    del figures["metrics"]
    return _scores(theirs, experiment) | figures


def _doubts(trained: LoadedPolicies, played: EpisodeSet, random: EpisodeSet) -> list[str]:
    found = without_a_mean(played.info_means)
    ours, theirs = played.estimate("score"), random.estimate("score")
    if ours and theirs and not trained.explores and trained.training_scores:  # noqa: SIM102
        if text := greedy_shortfall(ours, Estimate.of(trained.training_scores), theirs):
            found.append(f"{text} Add --explore.")
    is_game = sum(len(each.agents) for each in trained.layout.policies.values()) > 1
    episodes = [*played.episodes, *random.episodes]
    sizes = (abs(value) for each in episodes for value in each.returns.values())
    tolerance = 1e-6 * max(sizes, default=0.0)
    adds_to_zero = all(abs(each.total) <= tolerance for each in episodes)
    plays_itself = trained.learners == list(trained.layout.all_policies)
    if trained.experiment.self_play or (is_game and plays_itself and adds_to_zero):
        found.append(_PLAYS_ITSELF)
    return found


def _scores(played: EpisodeSet, experiment: Experiment) -> dict[str, Any]:
    def returns(metric: str) -> dict[str, Any]:
        estimate = Estimate.of(values := played.values(metric))
        interval = estimate.interval()
        return {
            "return_mean": estimate.mean,
            "return_interval": interval and list(interval),
            "returns": values,
        }

    score = played.estimate(experiment.episode_score or "score")
    interval = score and score.interval()
    return returns("return_mean") | {
        "score": score.mean if score else None,
        "score_interval": interval and list(interval),
        "episode_len_mean": Estimate.of(played.values("episode_len_mean")).mean,
        "policies": {name: returns(f"policies/{name}/return_mean") for name in played.policies},
        "info": played.info_means,
    }
