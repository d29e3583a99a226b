"""Scores trained policies, beside random ones and the baselines on the same episodes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from harness import usercode
from harness.config import Experiment
from harness.config.document import paths_of
from harness.diagnosis.returns import greedy_shortfall
from harness.envs.vector.episode_set import EpisodeSet, stepwise_infos
from harness.envs.vector.episode_stats import Episode
from harness.envs.vector.info_sums import without_a_mean
from harness.errors import ConfigError
from harness.estimates import Estimate
from harness.inference import baselines
from harness.inference.episodes import RAISED, play_episodes
from harness.inference.evaluators import Evaluators, Failed, Setup
from harness.inference.games.matches import as_episode_set
from harness.inference.games.players import Entry, fixed_opponents
from harness.inference.loading import LoadedPolicies
from harness.inference.video import VideoRecorder
from harness.inference.workers.tasks import SeedQueue, Task

STORED_IN_THE_RUN = ("baselines", "evaluation.final_episodes")
_CHANGEABLE = (
    *("env.args", "env.source", "env.randomize", "env.wrappers", "model.custom", "baselines"),
    *("evaluation.args", "evaluation.explore", "evaluation.final_episodes", "include"),
    *("framework", "resources.env_runners"),
)
_CHANGEABLE_IN_POLICIES = (".model.custom", ".fixed")
_OF_THE_SAME_TASK = ("evaluation.explore", "baselines", "framework", "resources")
_OTHER_EPISODES = (
    "The environment goes through its episodes by state in its module, so the players have had "
    "different ones. The command `harness evaluate` gives them the same."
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

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.episodes)

    def explore_for(self, experiment: Experiment) -> bool | None:
        setting = experiment.evaluation.explore
        is_set = "evaluation.explore" in paths_of(self.overrides) and setting != "auto"
        if is_set and self.explore not in (None, setting):
            option = "--explore" if self.explore else "--greedy"
            raise ConfigError(f"evaluation.explore would be ignored: {option} overrules it.")
        return bool(setting) if is_set else self.explore


class _Player(NamedTuple):
    """Who takes the place of the trainable policies. By default they play themselves."""

    is_random: bool = False
    baseline: str | None = None
    meets_opponents: bool = False
    """Whether an episode is a game on each side against each of self-play's fixed opponents."""


def evaluate(
    given: Entry, options: Options, recorder: VideoRecorder | None = None
) -> dict[str, Any]:
    entry, run = given.pinned()
    with Evaluators(run, entry.trial, options.overrides) as workers:
        (evaluation,) = prepared(workers, entry, [(options, "")])
        setup, seed = evaluation.setup, options.seed
        video = [workers.task(setup, partial(_record, seed, recorder))] if recorder else []
        (scores,), saved = play_all(workers, [evaluation], video)
    warnings = list(dict.fromkeys(run.warnings + workers.warnings + scores["warnings"]))
    return scores | {"run": given.location, "video": next(iter(saved), None), "warnings": warnings}


class Evaluation(NamedTuple):
    """One whose environment has been found to fit the checkpoint."""

    setup: Setup
    trained: LoadedPolicies
    options: Options
    note: str = ""


def prepared(
    workers: Evaluators, run: Entry, variants: Sequence[tuple[Options, str]]
) -> list[Evaluation]:
    """Each variant has the words that its errors begin with."""
    setups = [Setup(partial(_open, run, options), prefix) for options, prefix in variants]
    found = workers.prepare(setups, LoadedPolicies.detached)
    return [Evaluation(*each, options) for each, (options, _) in zip(found, variants, strict=True)]


def play_all(
    workers: Evaluators, evaluations: Sequence[Evaluation], others: Sequence[Task] = ()
) -> tuple[list[dict[str, Any]], list[Any]]:
    """Each one's scores, and the results of some other tasks, which go first."""
    players, tasks = [_players(each.trained.experiment) for each in evaluations], list(others)
    for (setup, _, options, note), own in zip(evaluations, players, strict=True):
        tasks += [
            workers.task(
                setup,
                partial(_play, player, options),
                options.seeds,
                rebuilds=player.meets_opponents,
                note=note if player is own[0] else "",
            )
            for player in own
        ]
    results = iter(workers.run(tasks))
    first = [next(results) for _ in others]
    return [
        _report(each, {player: next(results) for player in own}, is_apart=workers.can_fork)
        for each, own in zip(evaluations, players, strict=True)
    ], first


def _players(experiment: Experiment) -> list[_Player]:
    meets = bool(experiment.baselines and experiment.self_play)
    others = [_Player(baseline=name, meets_opponents=meets) for name in experiment.baselines]
    ours = [_Player(), _Player(is_random=True), _Player(meets_opponents=meets)]
    return [*dict.fromkeys(ours), *others]


@contextmanager
def _open(run: Entry, options: Options, **place: Any) -> Iterator[LoadedPolicies]:
    with run.playable(options.seed, options.overrides, **place) as trained:
        yield trained.exploring(options.explore_for(trained.experiment))


@usercode.user_code_errors(RAISED)
def _record(seed: int, recorder: VideoRecorder, host: LoadedPolicies) -> str:
    list(play_episodes(host, [seed], after=0, recorder=recorder))
    return recorder.save()


def _play(
    player: _Player, options: Options, trained: LoadedPolicies, queue: SeedQueue
) -> list[Episode] | Failed:
    """The episodes, or why a baseline is left out."""
    host, name = trained.at_random(0) if player.is_random else trained, player.baseline
    try:
        with usercode.user_code_errors(
            f"baselines.{name} raised an exception." if name else RAISED
        ):
            opponents = fixed_opponents(host) if player.meets_opponents else []
            baseline = baselines.load(host, name) if name else None
            return list(baselines.play(host, baseline, opponents, queue.chunks(), after=0))
    except ConfigError as error:  # A run that it names may have been deleted.
        if not name or any(each.startswith("baselines") for each in paths_of(options.overrides)):
            raise
        return Failed(f"The baseline {name} is left out. {error}")


def _report(
    evaluation: Evaluation, found: dict[_Player, list[Episode] | str], *, is_apart: bool
) -> dict[str, Any]:
    _, trained, options, _ = evaluation
    experiment, policies = trained.experiment, trained.layout.all_policies
    is_same_task = all(each.startswith(_OF_THE_SAME_TASK) for each in paths_of(options.overrides))
    if experiment.evaluation.args or not is_same_task:
        trained = replace(trained, training_episodes=[])
    sets = {
        p: as_episode_set(own) if p.meets_opponents else EpisodeSet.of(own, experiment, policies)
        for p, own in found.items()
        if not isinstance(own, str)
    }
    played, random = sets[_Player()], sets[_Player(is_random=True)]
    ours = sets.get(_Player(meets_opponents=True), played)
    theirs = {player.baseline: own for player, own in sets.items() if player.baseline}
    warnings = trained.warnings + _doubts(trained, played, random)
    if trained.layout.has_series_in_process and not is_apart:
        warnings.append(_OTHER_EPISODES)
    warnings += [each for each in found.values() if isinstance(each, str)]
    every = (episode for each in (played, random, *theirs.values()) for episode in each.episodes)
    alike = partial(replace, stepwise_infos=stepwise_infos(every))
    return {
        **trained.origin,
        "explore": trained.explores,
        "episodes": options.episodes,
        "seed": options.seed,
        "changed_args": trained.changed_args,
        "score_metric": experiment.episode_score and experiment.score_metric,
        **_scores(alike(played), experiment),
        "random": _scores(alike(random), experiment),
        "baselines": {n: _beside(alike(ours), alike(e), experiment) for n, e in theirs.items()},
        "video": None,
        "warnings": warnings,
    }


def check_changeable(path: str, option: str) -> None:
    """Refuse a setting that an evaluation does not read. `option` is what the error names."""
    if not path.startswith(_CHANGEABLE) and not any(e in path for e in _CHANGEABLE_IN_POLICIES):
        raise ConfigError(
            f"{option} would be ignored. An evaluation takes {', '.join(_CHANGEABLE)} and "
            "policies.NAME.fixed."
        )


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
