"""Ranks configurations by their seeds' scores, within each environment."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from harness import estimates
from harness.config.score import Mode, episode_metric, sign_of
from harness.diagnosis.returns import WINDOW
from harness.errors import ConfigError
from harness.estimates import Estimate, Interval
from harness.reporting.configuration import (
    Configuration,
    RunResults,
    configurations_of,
    folder_names,
    title_of,
)
from harness.reporting.playback import Playback
from harness.runs.final import BaselineFigures, Difference
from harness.runs.score import Score, interquartile_mean
from harness.runs.summary import TrialSummary
from harness.wording import closest, plural

MAX_COMPARED, MIN_SEEDS_FOR_PROBABILITY = 8, 5
FALSE_CLAIMS = 0.02
"""The accepted share of sweeps in which equal configurations are told apart by chance."""
OTHER_SETTINGS = "its environment has other settings than the first's"


class Comparison(NamedTuple):
    first: Configuration
    second: Configuration
    probability: float
    """That a seed of the first does better than a seed of the second."""
    interval: Interval


@dataclass
class Baseline:
    name: str
    label: str
    """The name, and whose environment it played if the configurations have several."""
    figures: BaselineFigures
    host: Configuration
    mean: float | None = None
    interval: Interval | None = None
    differences: dict[int, Difference] = field(default_factory=dict)
    """By the rank of each configuration that played the same episodes."""


@dataclass
class Ranking:
    """The configurations of one environment, best first."""

    key: str
    """What tells it from the other rankings."""
    title: str
    metric: str | None
    """What is ranked. None is the default score."""
    mode: Mode
    configurations: list[Configuration]
    playback: Playback | None = None
    """A random policy's level in the best configuration's environment, and that one's video."""

    def __post_init__(self) -> None:
        def standing(each: Configuration) -> Score:
            # Tasks are numbered within a run, so across runs only being on an earlier one counts.
            return replace(Score.over_seeds(each.standings), task=-bool(each.on_earlier_task()))

        self.configurations.sort(key=standing, reverse=True)
        self.best, self.sign = self.configurations[0], sign_of(self.mode)
        self.is_self_play = self.best.experiment.self_play is not None
        is_any_judged = any(each.is_judged for each in self.configurations)
        for place, each in enumerate(self.configurations, 1):
            each.rank = place
            if scores := each.known_scores:
                each.iqm, each.mean = interquartile_mean(scores), fmean(scores)
            if len(scores) > 1:
                each.interval = estimates.interval_over_seeds(list(filter(None, each.estimates)))
            else:
                each.caveats += [f"{plural(len(scores), 'scored seed')}: too few for an interval"]
            each.caveats += each.irregularities()
            if each.environment_params != self.best.environment_params:
                each.caveats.append(OTHER_SETTINGS)
            elif place > 1 and scores:
                each.versus_first = self._versus_first(each)
                if each.versus_first == "can't tell":
                    each.caveats.append("can't be told from the first")
            if is_any_judged and not each.is_judged:
                each.caveats.append("scored in training, as it has had no final evaluation")

    def _versus_first(self, other: Configuration) -> estimates.Verdict:
        # The first was not chosen beforehand, so the level must allow for every pair.
        level, pair = 1 - FALSE_CLAIMS / math.comb(len(self.configurations), 2), (other, self.best)
        lead = Estimate.of(other.known_scores).minus(Estimate.of(self.best.known_scores))
        # All seeds have played the same episodes, so their spread lacks the luck of those.
        kinds = {(e.metric, e.episodes, len(e.blocks)) for each in pair for e in each.finals}
        if other.is_judged and self.best.is_judged and [k[0] for k in kinds] == [self.metric]:
            ours, theirs = (np.mean([e.blocks for e in each.finals], axis=0) for each in pair)
            luck = Estimate.of((ours - theirs).tolist()).margin(level) if ours.size else math.inf
        else:
            luck = math.hypot(*(fmean(e.margin(level) for e in c.estimates if e) for c in pair))
        difference = estimates.around(lead.mean, math.hypot(lead.margin(level), luck))
        return estimates.verdict(difference, self.sign)

    @property
    def best_trial(self) -> TrialSummary | None:
        standings, trials = self.best.standings, self.best.trials
        return trials[standings.index(max(standings))] if self.best.known_scores else None

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """Between the first few configurations that have enough seeds, and ran to the end."""
        whole = (each for each in self.configurations if not each.irregularities())
        eligible = [each for each in whole if len(each.known_scores) >= MIN_SEEDS_FOR_PROBABILITY]
        found = []
        for pair in combinations(eligible[:MAX_COMPARED], 2):
            ours, theirs = ([self.sign * score for score in each.known_scores] for each in pair)
            found.append(Comparison(*pair, *probability_of_improvement(ours, theirs)))
        return found

    @cached_property
    def baselines(self) -> list[Baseline]:
        """They have differences only if the run's own score is ranked."""
        is_score = self.best.is_judged and _criterion(self.best) == (self.metric, self.mode)
        found: dict[str, Baseline] = {}
        for each in self.configurations:
            for name, figures in each.finals[0].baselines.items() if each.finals else ():
                key = repr((name, figures.episodes, figures.metrics))
                baseline = found.setdefault(key, Baseline(name, name, figures, each))
                if is_score and (difference := Difference.over_seeds(each.finals, name, self.sign)):
                    baseline.differences[each.rank] = difference
        for baseline in found.values():
            if level := self.level_of(baseline):
                baseline.mean, baseline.interval = level.mean, level.interval()
            if sum(other.name == baseline.name for other in found.values()) > 1:
                baseline.label += f", beside #{baseline.host.rank}"
        return list(found.values())

    def level_of(self, baseline: Baseline, metric: str | None = None) -> Estimate | None:
        """What a baseline gets on that metric, by default the one that is ranked."""
        if self.is_self_play:  # Its games were against other opponents than training's.
            return None if metric or not self.best.is_judged else baseline.figures.estimate()
        name = episode_metric(self._named(metric))
        return baseline.figures.estimate(name) if name else None

    def random_level(self, metric: str | None = None) -> Estimate | None:
        """What a random policy gets on that metric, by default the one that is ranked."""
        name, is_final = self._named(metric), metric is None and self.best.is_judged
        name = f"evaluation/{episode_metric(name)}" if is_final else name
        level = self.playback.random.get(name) if self.playback else None
        return Estimate(*level) if level else None

    def _named(self, metric: str | None) -> str:
        metric = metric or self.metric or "score"
        own = {"score": self.best.experiment.score_metric, "default_score": "score"}
        return own.get(metric) or metric

    def has_task_of_best(self, other: Configuration) -> bool:
        """Whether the random policy's level holds for it too."""
        tasks = [(each.environment_params, each.stages_left) for each in (other, self.best)]
        return tasks[0] == tasks[1] and not other.on_earlier_task()

    def add_playback(self, playback: Playback | None) -> None:
        """With None, the random level is taken from another run on the same task, if any."""
        peers = list(filter(self.has_task_of_best, self.configurations))
        for each in peers:
            is_alike = each.experiment.evaluation.args == self.best.experiment.evaluation.args
            if not playback and is_alike and (found := each.stored_playback()) and found.random:
                playback = replace(found, video=b"", notes=[], has_failed=False)
        self.playback = playback
        if not (playback and (level := self.random_level())):
            return
        random = Estimate(self.sign * level.mean, level.error)
        for each in peers:
            error = self._standard_error(each, level.error * math.sqrt(playback.random_episodes))
            if each.iqm is not None and not Estimate(self.sign * each.iqm, error).exceeds(random):
                each.caveats.insert(0, "not clearly better than a random policy")

    def _standard_error(self, each: Configuration, spread: float) -> float:
        """Of the mean over the seeds. `spread` is the assumed standard deviation of an episode."""
        if each.is_judged:  # The seeds have played the same episodes, so errors do not average out.
            return fmean([own.error for own in each.estimates if own] or [math.inf])
        errors, is_score = [], self.metric == each.experiment.score_metric
        for history in each.histories:
            if is_score and len(known := history.latest("score_sem")):
                errors.append(float(known[0]))
            elif len(recent := history.latest(self.metric or "score", WINDOW)) > 1:
                # Estimate the noise from successive differences, which removes the trend.
                errors.append(math.sqrt((np.diff(recent) ** 2).mean() / 2))
            else:
                counter = "evaluation/episodes" if each.is_evaluated else "episodes"
                errors.append(spread / math.sqrt(max([1, *history.latest(counter)])))
        return math.hypot(*errors) / len(errors)


def rank(
    runs: Sequence[RunResults], metric: str | None = None, mode: Mode | None = None
) -> list[Ranking]:
    """A ranking for each environment and score. `metric` and `mode` replace the runs' scores."""
    names = [each.run.summary.name for each in runs]
    names = names if len(set(names)) == len(names) else folder_names(runs)
    by_run = [
        configurations_of(results, [name] if len(runs) > 1 else [])
        for results, name in zip(runs, names, strict=True)
    ]
    if (metric := None if metric == "score" else metric) is not None:
        known = sorted({name for r in runs for h in r.histories.values() for name in h.metrics})
        if metric not in known:
            hint = f" Did you mean {close}?" if (close := closest(metric, known)) else ""
            hint += f" They have: {', '.join(known) or 'no result yet'}."
            raise ConfigError(f"--metric {metric}: no run has reported it.{hint}")
        own = (_criterion(each) for configurations in by_run for each in configurations)
        mode = mode or next((own_mode for name, own_mode in own if name == metric), "max")
    groups: dict[tuple[str, str | None, Mode], list[Configuration]] = {}
    environments: dict[object, dict[str, Any]] = {}
    for configurations in by_run:
        _measure(configurations, metric, mode)
        for each in configurations:
            environment = each.environment()
            # Without its name, a renamed copy of the code is the same environment.
            text = json.dumps(environment | {"name": None}, sort_keys=True, default=str)
            groups.setdefault(key := (text, *_criterion(each, metric, mode)), []).append(each)
            environments.setdefault(key, environment)
    rankings = []
    for key, members in groups.items():
        _measure(members, metric, mode)  # Again, on what all the group's runs have in common.
        title = title_of(environments[key], list(environments.values()))
        rankings.append(Ranking(repr(key), title, key[1], key[2], members))
    return rankings


def _criterion(
    each: Configuration, metric: str | None = None, mode: Mode | None = None
) -> tuple[str | None, Mode]:
    return metric or each.experiment.score_metric, mode or each.experiment.score_mode


def _measure(members: Sequence[Configuration], metric: str | None, mode: Mode | None) -> None:
    """Find each seed's value: in the final evaluation if that has it, or else last in training."""
    runs = {each.run.path: each.run.summary for each in members}
    trials = [trial for summary in runs.values() for trial in summary.trials]
    # In self-play each run's final evaluation has other opponents, so only training's compare.
    by_training = len(runs) > 1 and any(trial.self_play for trial in trials)
    as_picked = len(runs) == 1 or all(t.final.pick_score is not None for t in trials if t.final)
    scores = {path: summary.scores(as_picked=as_picked) for path, summary in runs.items()}
    judged = {path for path, summary in runs.items() if summary.is_judged and not by_training}
    for each in members:
        name, direction = _criterion(each, metric, mode)
        own = [scores[each.run.path][trial.id] for trial in each.trials]
        own = [trial.training_score for trial in each.trials] if by_training else own
        is_score, each.is_judged = (name, direction) == _criterion(each), each.run.path in judged
        if is_score and each.is_judged:
            found = [trial.final.estimate() if trial.final else None for trial in each.trials]
        # A resume may have named another score since a trial's last iteration.
        elif is_score and any(trial.score_metric == name for trial in each.trials):
            found = [
                Estimate(score.value or 0.0, 0) if trial.score_metric == name else None
                for trial, score in zip(each.trials, own, strict=True)
            ]
        else:
            key = None if each.experiment.self_play else episode_metric(name or "score")
            found = [t.final.estimate(key) if t.final and key else None for t in each.trials]
            each.is_judged = any(found)
            if not each.is_judged:
                last = (history.latest(name or "score") for history in each.histories)
                found = [Estimate(float(values[0]), 0) if len(values) else None for values in last]
            means = (estimate.mean if estimate else None for estimate in found)
            own = [replace(s, value=v, mode=direction) for s, v in zip(own, means, strict=True)]
        measured = list(zip(own, found, strict=True))
        each.estimates = [estimate if score.is_known else None for score, estimate in measured]
        each.standings = [s if estimate else replace(s, value=None) for s, estimate in measured]
        each.is_evaluated = each.is_judged or (name or "").startswith("evaluation/")


def probability_of_improvement(
    ours: Sequence[float], theirs: Sequence[float]
) -> tuple[float, Interval]:
    """The chance that a seed of ours scores above one of theirs, where a tie counts half.

    Its 95% interval is method 5 of Newcombe (2006). A bootstrap would claim certainty whenever all
    our seeds are above all theirs.
    """
    wins = (np.sign(np.subtract.outer(ours, theirs)) + 1) / 2
    share, seeds, p = float(wins.mean()), sum(wins.shape) / 2, np.linspace(0, 1, 1001)
    variance = p * (1 - p) * (1 + (seeds - 1) * ((1 - p) / (2 - p) + p / (1 + p))) / wins.size
    plausible = p[np.abs(share - p) <= 1.96 * np.sqrt(variance)]
    return share, (float(plausible[0]), float(plausible[-1]))
