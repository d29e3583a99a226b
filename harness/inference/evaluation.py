"""Scores trained policies, beside random ones and the baselines on the same episodes."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from harness import backends, processes, usercode
from harness.config import Experiment
from harness.config.document import paths_of
from harness.diagnosis.returns import greedy_shortfall
from harness.envs.vector.episode_set import EpisodeSet, stepwise_infos
from harness.envs.vector.episode_stats import Episode
from harness.envs.vector.info_sums import without_a_mean
from harness.errors import ConfigError
from harness.estimates import Estimate
from harness.inference import baselines
from harness.inference.episodes import RAISED
from harness.inference.games.matches import as_episode_set
from harness.inference.games.players import Entry, fixed_opponents
from harness.inference.loading import LoadedPolicies
from harness.inference.video import VideoRecorder

STORED_IN_THE_RUN = ("baselines", "evaluation.final_episodes")
_CHANGEABLE = (
    *("env.args", "env.source", "env.randomize", "env.wrappers", "model.custom", "baselines"),
    *("evaluation.args", "evaluation.explore", "evaluation.final_episodes", "include"),
    "framework",
)
_CHANGEABLE_IN_POLICIES = (".model.custom", ".fixed")
_OF_THE_SAME_TASK = ("evaluation.explore", "baselines", "framework")
_OTHER_EPISODES = (
    "The environment goes through its episodes by state in its module, so the players have had "
    "different ones. `harness evaluate` without --video gives them the same."
)
_PLAYS_ITSELF = (
    "The policy plays every agent here, so in a game between two sides these returns do not show "
    "its strength. Add --against random, or name another opponent."
)


@dataclass(frozen=True)
class Options:
    """What `evaluate`, its grid and a tournament all take."""

    episodes: int
    seed: int
    overrides: Sequence[str]
    explore: bool | None
    """None leaves each policy the way of acting that is stored with it."""

    def __post_init__(self) -> None:
        if self.episodes < 1 or not 0 <= self.seed < 2**31:
            raise ConfigError("episodes must be 1 or more, and seed from 0 to 2**31 - 1.")
        for path in paths_of(self.overrides):
            check_changeable(path, f"--set {path}")

    def explore_for(self, experiment: Experiment) -> bool | None:
        setting = experiment.evaluation.explore
        is_set = "evaluation.explore" in paths_of(self.overrides) and setting != "auto"
        if is_set and self.explore not in (None, setting):
            option = "--explore" if self.explore else "--greedy"
            raise ConfigError(f"evaluation.explore would be ignored: {option} overrules it.")
        return bool(setting) if is_set else self.explore


def evaluate(run: Entry, options: Options, recorder: VideoRecorder | None = None) -> dict[str, Any]:
    seed, paths = options.seed, paths_of(options.overrides)
    seeds = range(seed, seed + options.episodes)
    with run.playable(seed, options.overrides) as trained:
        experiment = trained.experiment
        is_same_task = all(each.startswith(_OF_THE_SAME_TASK) for each in paths)
        if experiment.evaluation.args or not is_same_task:
            trained = replace(trained, training_episodes=[])
        trained = trained.exploring(options.explore_for(experiment))
        played = _play(trained, seeds, recorder=recorder)
        random = _play(trained.at_random(seed), seeds)
        warnings = trained.warnings + _doubts(trained, played, random)
        if trained.layout.has_series_in_process and (recorder or not backends.can_fork()):
            warnings.append(_OTHER_EPISODES)
        opponents = fixed_opponents(trained) if experiment.baselines else []
        ours, theirs = _play(trained, seeds, opponents=opponents) if opponents else played, {}
        for name in experiment.baselines:
            try:
                theirs[name] = _play(trained, seeds, name, opponents)
            except ConfigError as error:  # A run that it names may have been deleted.
                if any(each.startswith("baselines") for each in paths):
                    raise
                warnings.append(f"The baseline {name} is left out. {error}")
    every = (episode for each in (played, random, *theirs.values()) for episode in each.episodes)
    alike = partial(replace, stepwise_infos=stepwise_infos(every))
    return {
        **trained.origin,
        "explore": trained.explores,
        "episodes": options.episodes,
        "seed": seed,
        "changed_args": trained.changed_args,
        "score_metric": experiment.episode_score and experiment.score_metric,
        **_scores(alike(played), experiment),
        "random": _scores(alike(random), experiment),
        "baselines": {n: _beside(alike(ours), alike(e), experiment) for n, e in theirs.items()},
        "video": recorder and recorder.save(),
        "warnings": warnings,
    }


def check_changeable(path: str, option: str) -> None:
    """Refuse a setting that an evaluation does not read. `option` is what the error names."""
    if not path.startswith(_CHANGEABLE) and not any(e in path for e in _CHANGEABLE_IN_POLICIES):
        raise ConfigError(
            f"{option} would be ignored. An evaluation takes {', '.join(_CHANGEABLE)} and "
            "policies.NAME.fixed."
        )


def _play(
    trained: LoadedPolicies,
    seeds: range,
    baseline: str | None = None,
    opponents: Sequence[LoadedPolicies] = (),
    recorder: VideoRecorder | None = None,
) -> EpisodeSet:
    @usercode.user_code_errors(f"baselines.{baseline} raised an exception." if baseline else RAISED)
    def play() -> list[Episode]:
        players = baselines.load(trained, baseline) if baseline else None
        return list(baselines.play(trained, players, opponents, seeds, recorder=recorder))

    # Where the process keeps a series of episodes, each player needs a process of its own.
    is_apart = trained.layout.has_series_in_process and backends.can_fork() and not recorder
    episodes = processes.isolated(play) if is_apart else play()
    if opponents:
        return as_episode_set(episodes)
    return EpisodeSet.of(episodes, trained.experiment, trained.layout.all_policies)


def _beside(ours: EpisodeSet, theirs: EpisodeSet, experiment: Experiment) -> dict[str, Any]:
    metric = experiment.episode_score or "score"
    figures = asdict(baselines.compared(ours, theirs, metric, experiment))
    del figures["metrics"]
    return _scores(theirs, experiment) | figures


def _doubts(trained: LoadedPolicies, played: EpisodeSet, random: EpisodeSet) -> list[str]:
    found = without_a_mean(played.info_means)
    ours, theirs = played.estimate("score"), random.estimate("score")
    before = [each.score(trained.learners) for each in trained.training_episodes]
    sampled = Estimate.of(before) if before and not trained.explores else None
    if ours and theirs and sampled and (text := greedy_shortfall(ours, sampled, theirs)):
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
