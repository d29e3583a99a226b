"""Ranks configurations by their seeds' final scores, within each environment."""

import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

from harness.config.score import Mode
from harness.diagnosis.returns import WINDOW, Estimate
from harness.errors import ConfigError
from harness.reporting import environments, seeds
from harness.reporting.configuration import Configuration
from harness.reporting.history import History
from harness.reporting.seeds import MIN_SEEDS_FOR_INTERVAL, MIN_SEEDS_TO_TRUST, Interval
from harness.runs.playback import Playback
from harness.runs.summary import TrialSummary

MAX_COMPARED = 8


class Criterion(NamedTuple):
    """What is ranked."""

    metric: str | None
    """None is the default score."""
    mode: Mode

    @property
    def sign(self) -> int:
        return -1 if self.mode == "min" else 1


class Comparison(NamedTuple):
    first: Configuration
    second: Configuration
    probability: float
    """That a seed of the first does better than a seed of the second."""
    interval: Interval


@dataclass
class Ranking:
    """The configurations of one environment, best first."""

    key: str
    """What tells it from the other rankings."""
    title: str
    criterion: Criterion
    configurations: list[Configuration]
    playback: Playback | None = None
    """What the best configuration's environment gave a random policy, and its film."""

    @property
    def best(self) -> Configuration:
        return self.configurations[0]

    @property
    def best_trial(self) -> TrialSummary | None:
        scored = zip(self.best.scores, self.best.trials, strict=True)
        known = [(self.criterion.sign * score, t) for score, t in scored if score is not None]
        return max(known, key=lambda pair: pair[0])[1] if known else None

    @property
    def is_self_play(self) -> bool:
        return self.best.experiment.self_play is not None

    def random_level(self, metric: str | None = None) -> Estimate | None:
        """What a random policy gets on that metric, by default the one that is ranked."""
        metric = metric or self.criterion.metric or "score"
        own = {"score": self.best.experiment.score_metric, "default_score": "score"}
        metric = own.get(metric) or metric
        level = self.playback.random.get(metric) if self.playback else None
        return Estimate(*level) if level else None

    def has_task_of_best(self, other: Configuration) -> bool:
        """Whether the random policy's level holds for it too."""
        tasks = [(each.environment_params, each.stages_left) for each in (other, self.best)]
        return tasks[0] == tasks[1] and not other.on_earlier_task()

    def add_playback(self, playback: Playback | None) -> None:
        self.playback, sign = playback, self.criterion.sign
        if not (playback and (level := self.random_level())):
            return
        for each in self.configurations:
            if each.iqm is None or not self.has_task_of_best(each):
                continue
            spread = level.error * math.sqrt(playback.random_episodes)
            ours = Estimate(sign * each.iqm, _standard_error(each, self.criterion.metric, spread))
            if not ours.exceeds(Estimate(sign * level.mean, level.error)):
                each.caveats.insert(0, "not clearly better than a random policy")

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """Between the first few configurations whose seeds are enough, and ran to the end."""
        eligible = [
            each
            for each in self.configurations
            if each.is_complete and not each.stages_left
            if len(each.known_scores) >= MIN_SEEDS_TO_TRUST
        ]
        found = []
        for pair in combinations(eligible[:MAX_COMPARED], 2):
            ours, theirs = ([self.criterion.sign * s for s in each.known_scores] for each in pair)
            found.append(Comparison(*pair, *seeds.probability_of_improvement(ours, theirs)))
        return found

    def rows(self) -> list[dict[str, Any]]:
        return [
            {
                "rank": each.rank,
                "label": each.label,
                "run": str(each.run.path),
                "environment": self.title,
                "params": each.params,
                "iqm": each.iqm,
                "interval": each.interval,
                "seeds": [
                    {"trial": trial.id, "seed": trial.seed, "score": score}
                    for trial, score in zip(each.trials, each.scores, strict=True)
                ],
                "caveats": each.caveats,
            }
            for each in self.configurations
        ]


def rank(
    configurations: Sequence[Configuration], metric: str | None = None, mode: Mode | None = None
) -> list[Ranking]:
    """A ranking for each environment and score. `metric` and `mode` replace the runs' scores."""
    metric = None if metric == "score" else metric
    if metric is not None:
        _check_reported(metric, [history for each in configurations for history in each.histories])
        named = (c.experiment for c in configurations if c.experiment.score_metric == metric)
        mode = mode or next((each.score_mode for each in named), "max")
    groups: dict[tuple[str, Criterion], tuple[dict[str, Any], list[Configuration]]] = {}
    for each in configurations:
        experiment = each.experiment
        criterion = Criterion(metric or experiment.score_metric, mode or experiment.score_mode)
        environment = environments.environment_of(each, criterion.metric)
        key = environments.key_of(environment), criterion
        groups.setdefault(key, (environment, []))[1].append(each)
        each.scores = [
            _last_value(history, metric) if metric else _score(trial, criterion)
            for trial, history in zip(each.trials, each.histories, strict=True)
        ]
        _summarise(each)
    titles = environments.titles([environment for environment, _ in groups.values()])
    return [
        Ranking(f"{key} {criterion}", title, criterion, _in_order(members, criterion))
        for title, ((key, criterion), (_, members)) in zip(titles, groups.items(), strict=True)
    ]


def _check_reported(metric: str, histories: Sequence[History]) -> None:
    names = sorted({name for history in histories for name in history.metrics})
    if metric not in names:
        close = difflib.get_close_matches(metric, names, 1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise ConfigError(
            f"--metric {metric}: no run has reported it.{hint} They have: "
            f"{', '.join(names) or 'no result yet'}."
        )


def _last_value(history: History, metric: str) -> float | None:
    return next(map(float, history.latest(metric)), None)


def _score(trial: TrialSummary, criterion: Criterion) -> float | None:
    """None if a resume has named another score since the trial's last iteration."""
    return trial.comparable_score if trial.score_metric == criterion.metric else None


def _standard_error(configuration: Configuration, metric: str | None, spread: float) -> float:
    """Of the mean of the seeds' final values, from the chance in their episodes.

    `spread` is the standard deviation over episodes that a single value is taken to have.
    """
    errors, is_score = [], metric == configuration.experiment.score_metric
    for history in configuration.histories:
        if is_score and len(known := history.latest("score_sem")):
            errors.append(float(known[0]))
        elif len(recent := history.latest(metric or "score", WINDOW)) > 1:
            # Differences leave out most of a trend, which is no chance.
            errors.append(math.sqrt(((recent[1:] - recent[:-1]) ** 2).mean() / 2))
        else:
            counter = (
                "evaluation/episodes" if (metric or "").startswith("evaluation/") else "episodes"
            )
            errors.append(spread / math.sqrt(max([1, *history.latest(counter)])))
    return math.hypot(*errors) / max(1, len(errors))


def _in_order(found: list[Configuration], criterion: Criterion) -> list[Configuration]:
    """By IQM. Configurations with an unfinished seed come last, as they had less training.

    One that is still in an earlier stage of its curriculum was scored on an easier task.
    """
    sign = criterion.sign
    found.sort(
        key=lambda c: (c.iqm is None, not c.is_complete, c.stages_left, -sign * (c.iqm or 0))
    )
    for place, each in enumerate(found, 1):
        each.rank, best, own = place, found[0].interval, each.interval
        if each.environment_params != found[0].environment_params:
            each.caveats.append("its environment has other settings than the first's")
        elif place > 1 and best and own and own[1] >= best[0] and own[0] <= best[1]:
            each.caveats.append("its interval overlaps the first's")
    return found


def _summarise(configuration: Configuration) -> None:
    scores, caveats = configuration.known_scores, configuration.caveats
    if scores:
        configuration.iqm = seeds.interquartile_mean(scores)
        configuration.interval = seeds.bootstrap_interval(scores)
    if len(scores) < MIN_SEEDS_FOR_INTERVAL:
        caveats.append(
            f"{len(scores)} scored seed{'s' * (len(scores) != 1)}: too few for an interval"
        )
    elif len(scores) < MIN_SEEDS_TO_TRUST:
        caveats.append(f"only {len(scores)} seeds: the interval is too narrow")
    for trial in configuration.trials:
        if trial.stopped_early or trial.status != "finished":
            state = "stopped early" if trial.stopped_early else trial.status
            caveats.append(f"seed {trial.seed} {state} at iteration {trial.iterations}")
        if trial.curriculum_stage + 1 < trial.curriculum_stages:
            caveats.append(f"seed {trial.seed} was scored in stage {trial.curriculum_stage}")
    for trial in configuration.on_earlier_task():
        caveats.append(f"seed {trial.seed} was scored before the task changed")
