"""Ranks configurations by their seeds' scores, within each environment."""

import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from harness import estimates
from harness.config.score import Mode, episode_metric, sign_of
from harness.diagnosis.returns import WINDOW
from harness.errors import ConfigError
from harness.estimates import Estimate, Interval
from harness.reporting import environments, seeds
from harness.reporting.baselines import Baseline, baselines_of
from harness.reporting.configuration import Configuration
from harness.reporting.history import History
from harness.reporting.playback import Playback
from harness.reporting.seeds import MIN_SEEDS_FOR_INTERVAL, MIN_SEEDS_FOR_PROBABILITY
from harness.runs.score import Score, interquartile_mean
from harness.runs.summary import Summary, TrialSummary

MAX_COMPARED = 8
FALSE_CLAIMS = 0.02
"""The share of sweeps in which like configurations may be told apart. Researchers run many."""


class Criterion(NamedTuple):
    """What is ranked."""

    metric: str | None
    """None is the default score."""
    mode: Mode

    @property
    def sign(self) -> int:
        return sign_of(self.mode)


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
        return self.best.in_order[0] if self.best.known_scores else None

    @cached_property
    def baselines(self) -> list[Baseline]:
        own = self.best.experiment
        is_score = self.criterion == (own.score_metric, own.score_mode) and self.best.is_judged
        return baselines_of(self.configurations, self.criterion.sign if is_score else None)

    def level_of(self, baseline: Baseline, metric: str | None = None) -> Estimate | None:
        """What a baseline gets on that metric, by default the one that is ranked."""
        if self.is_self_play:  # Its games were against other opponents than training's.
            return None if metric or not self.best.is_judged else baseline.figures.estimate()
        name = episode_metric(self._named(metric))
        return baseline.figures.estimate(name) if name else None

    @property
    def is_self_play(self) -> bool:
        return self.best.experiment.self_play is not None

    def random_level(self, metric: str | None = None) -> Estimate | None:
        """What a random policy gets on that metric, by default the one that is ranked."""
        is_final = metric is None and self.best.is_judged
        metric = self._named(metric)
        metric = f"evaluation/{episode_metric(metric)}" if is_final else metric
        level = self.playback.random.get(metric) if self.playback else None
        return Estimate(*level) if level else None

    def _named(self, metric: str | None) -> str:
        metric = metric or self.criterion.metric or "score"
        own = {"score": self.best.experiment.score_metric, "default_score": "score"}
        return own.get(metric) or metric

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
            if len(each.known_scores) >= MIN_SEEDS_FOR_PROBABILITY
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
                "mean": each.mean,
                "interval": each.interval,
                "final": each.is_judged,
                "versus_first": each.versus_first,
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
    summaries = {each.run.path: each.run.summary for each in configurations}
    scores = {path: _RunScores.of(summary) for path, summary in summaries.items()}
    for each in configurations:
        experiment = each.experiment
        criterion = Criterion(metric or experiment.score_metric, mode or experiment.score_mode)
        _measure(each, criterion, scores[each.run.path])
        environment = environments.environment_of(each)
        key = environments.key_of(environment), criterion
        groups.setdefault(key, (environment, []))[1].append(each)
    for (_, criterion), (_, members) in groups.items():
        own = {each.run.path: each.run.summary for each in members}
        shared = _RunScores.of_several(own) if len(own) > 1 else {}
        for each in members:
            if shared:
                _measure(each, criterion, shared[each.run.path])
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


class _RunScores(NamedTuple):
    is_judged: bool
    ranking: dict[str, Score]

    @classmethod
    def of(cls, summary: Summary, *, as_picked: bool = True) -> "_RunScores":
        return cls(summary.is_judged, summary.scores(as_picked=as_picked))

    @classmethod
    def of_several(cls, runs: dict[Path, Summary]) -> dict[Path, "_RunScores"]:
        """All runs pick on the same episodes, but in self-play each has met other opponents."""
        trials = [trial for summary in runs.values() for trial in summary.trials]
        if any(trial.self_play for trial in trials):
            return {
                path: cls(False, {trial.id: trial.training_score for trial in summary.trials})
                for path, summary in runs.items()
            }
        have_picked = all(t.final.pick_score is not None for t in trials if t.final)
        return {path: cls.of(summary, as_picked=have_picked) for path, summary in runs.items()}


def _measure(each: Configuration, criterion: Criterion, run: _RunScores) -> None:
    """Find each seed's value: in the final evaluation if that has it, or else last in training."""
    metric, finals = criterion.metric, [trial.final for trial in each.trials]
    is_score = criterion == (each.experiment.score_metric, each.experiment.score_mode)
    if is_score and (run.is_judged or any(t.score_metric == metric for t in each.trials)):
        each.is_judged = run.is_judged
        standings = [run.ranking[trial.id] for trial in each.trials]
        # A resume may have named another score since a trial's last iteration.
        each.estimates = [
            None
            if not (score.is_known and (run.is_judged or trial.score_metric == metric))
            else trial.final.estimate()
            if run.is_judged and trial.final
            else Estimate(score.value or 0.0, 0.0)
            for trial, score in zip(each.trials, standings, strict=True)
        ]
    else:
        name = None if each.experiment.self_play else episode_metric(metric or "score")
        each.estimates = [final.estimate(name) if final and name else None for final in finals]
        each.is_judged = any(each.estimates)
        if not each.is_judged:
            last = (history.latest(metric or "score") for history in each.histories)
            each.estimates = [Estimate(float(own[0]), 0.0) if len(own) else None for own in last]
        standings = [
            replace(run.ranking[trial.id], value=score, mode=criterion.mode)
            for trial, score in zip(each.trials, each.scores, strict=True)
        ]
    known = [
        s if e else replace(s, value=None) for s, e in zip(standings, each.estimates, strict=True)
    ]
    each.standing = Score.over_seeds(known)
    in_order = sorted(zip(known, each.trials, strict=True), key=lambda pair: pair[0], reverse=True)
    each.in_order = [trial for _, trial in in_order]
    each.is_evaluated = each.is_judged or (metric or "").startswith("evaluation/")


def _standard_error(configuration: Configuration, metric: str | None, spread: float) -> float:
    """Of the mean of the seeds' final values, from the chance in their episodes.

    `spread` is the standard deviation over episodes that a single value is taken to have.
    """
    if configuration.is_judged:  # The seeds have played the same episodes.
        return fmean(each.error for each in configuration.estimates if each)
    errors, is_score = [], metric == configuration.experiment.score_metric
    for history in configuration.histories:
        if is_score and len(known := history.latest("score_sem")):
            errors.append(float(known[0]))
        elif len(recent := history.latest(metric or "score", WINDOW)) > 1:
            # Estimate the noise from successive differences, which removes the trend.
            errors.append(math.sqrt(((recent[1:] - recent[:-1]) ** 2).mean() / 2))
        else:
            counter = (
                "evaluation/episodes" if (metric or "").startswith("evaluation/") else "episodes"
            )
            errors.append(spread / math.sqrt(max([1, *history.latest(counter)])))
    return math.hypot(*errors) / max(1, len(errors))


def _in_order(found: list[Configuration], criterion: Criterion) -> list[Configuration]:
    """Tasks are numbered within a run, so across runs only being on an earlier one counts."""
    found.sort(key=lambda c: replace(c.standing, task=-bool(c.on_earlier_task())), reverse=True)
    # The first was not chosen beforehand, so any pair might have been the one that is compared.
    level, first = 1 - FALSE_CLAIMS / max(1, math.comb(len(found), 2)), found[0]
    for place, each in enumerate(found, 1):
        each.rank = place
        if each.environment_params != first.environment_params:
            each.caveats.append("its environment has other settings than the first's")
        elif place > 1 and each.known_scores:
            lead = Estimate.of(each.known_scores).minus(Estimate.of(first.known_scores))
            margin = math.hypot(lead.margin(level), _luck(each, first, criterion, level))
            difference = estimates.around(lead.mean, margin)
            each.versus_first = estimates.verdict(difference, criterion.sign)
            if each.versus_first == "can't tell":
                each.caveats.append("can't be told from the first")
        if not each.is_judged and any(other.is_judged for other in found):
            each.caveats.append("scored in training, as it has had no final evaluation")
    return found


def _luck(one: Configuration, other: Configuration, criterion: Criterion, level: float) -> float:
    """The margin of their difference that is due to the episodes, which all seeds have shared."""
    finals = [[t.final for t in each.trials if t.final] for each in (one, other)]
    kinds = {(e.metric, e.episodes, len(e.blocks)) for own in finals for e in own}
    if one.is_judged and other.is_judged and [k[0] for k in kinds] == [criterion.metric]:
        ours, theirs = (np.mean([each.blocks for each in own], axis=0) for own in finals)
        return Estimate.of((ours - theirs).tolist()).margin(level) if ours.size else math.inf
    margins = ([e.margin(level) for e in each.estimates if e] for each in (one, other))
    return math.hypot(*(fmean(each) for each in margins if each))


def _summarise(configuration: Configuration) -> None:
    scores, caveats = configuration.known_scores, configuration.caveats
    if scores:
        configuration.iqm, configuration.mean = interquartile_mean(scores), fmean(scores)
    if len(scores) >= MIN_SEEDS_FOR_INTERVAL:
        known = [each for each in configuration.estimates if each]
        configuration.interval = estimates.interval_over_seeds(known)
    else:
        noun = "seed" if len(scores) == 1 else "seeds"
        caveats.append(f"{len(scores)} scored {noun}: too few for an interval")
    caveats += configuration.irregularities()
