"""What is drawn for a ranking. The page and the figure files both draw from this."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median_low
from typing import Any, Literal, NamedTuple

import numpy as np

from harness.reporting.configuration import Configuration
from harness.reporting.history import History
from harness.reporting.ranking import Ranking

Series = tuple[np.ndarray, np.ndarray]
# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444", "#999933")
_BASELINE_COLOURS = ("#000000", "#882255", "#332288", "#8c510a", "#117733", "#aa4499") * 2
MAX_LINES, MAX_POLICIES, _MAX_OWN_METRICS, _MAX_LABEL = 2 * len(COLOURS), 12, 400, 60
_MIN_POINTS, _MAX_POINTS, _POINTS_IN_ALL = 100, 500, 150_000
_RATING = "self_play/rating"
_OF_POLICIES = {
    "policies/*/entropy": "Entropy",
    "policies/*/approx_kl": "KL divergence",
    "policies/*/vf_loss": "Value loss",
    "policies/*/vf_explained_var": "Explained variance",
}
"""Each is the mean over the policies that report it."""


class Band(NamedTuple):
    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Plot(NamedTuple):
    title: str
    metric: str
    label: str
    """Of the vertical axis."""
    axis: Literal["steps", "seconds"] = "steps"


class Level(NamedTuple):
    """A horizontal line to judge a curve by."""

    name: str
    value: float
    margin: float
    """Half of its 95% interval."""
    colour: str = "#5c6570"


class Line(NamedTuple):
    id: str
    """It stays the same while the ranks change."""
    label: str
    colour: str
    dashed: bool
    marks: list[dict[str, Any]]
    """Each event's `text`, `steps` and `seconds`."""
    curves: dict[str, dict[str, np.ndarray]]
    """For each metric, the fields of a Band, and `seconds`."""


class Plots:
    def __init__(self, ranking: Ranking) -> None:
        self.ranking, drawn = ranking, ranking.configurations[:MAX_LINES]
        histories = [history for each in drawn for history in each.histories]
        self.policies = list(
            dict.fromkeys(p for h in histories for p in h.last.get("policies", ()))
        )
        self._main = ranking.metric or (_RATING if ranking.is_self_play else "score")
        left_out = (
            "self_play/opponents/past_",
            *(f"policies/{p}/" for p in self.policies[MAX_POLICIES:]),
        )
        offered = (name for name in _metrics_of(histories) if not name.startswith(left_out))
        metrics = list(dict.fromkeys([self._main, *offered, *_OF_POLICIES]))
        points = max(_MIN_POINTS, min(_MAX_POINTS, _POINTS_IN_ALL // (len(metrics) * len(drawn))))
        # Colours follow the runs and trials, so that a live page keeps them as ranks change.
        in_order = sorted(map(_identity, drawn))
        self.lines = [_line(c, in_order.index(_identity(c)), metrics, points) for c in drawn]
        self.metrics = [name for name in metrics if any(name in each.curves for each in self.lines)]
        self.plots = [each for each in self._wanted() if each.metric in self.metrics]
        self.not_recorded = [
            text for name, text in _OF_POLICIES.items() if name not in self.metrics
        ]
        self.levels = {name: found for name in self.metrics if (found := list(self._levels(name)))}

    def _wanted(self) -> Iterator[Plot]:
        metric, is_self_play = self.ranking.metric, self.ranking.is_self_play
        name = metric or ("Rating" if is_self_play else "Score")
        has_several = len(self.policies) > 1
        yield Plot(f"{name} by steps", self._main, name)
        yield Plot(f"{name} by time", self._main, name, "seconds")
        if (evaluated := f"evaluation/{metric or 'score'}") in self.metrics:
            yield Plot("Evaluation", evaluated, metric or "Score")
        elif not self._main.startswith("evaluation/"):
            yield Plot("Evaluation return", "evaluation/return_mean", "Return")
        for each in self.metrics:
            if match := re.fullmatch("self_play/opponents/(.+)/win_rate", each):
                yield Plot(f"Wins against {match[1]}", each, "Win rate")
        if not is_self_play:  # In self-play, a return adds up both sides.
            if self._main != "return_mean" and (metric or has_several):
                yield Plot("Return", "return_mean", "Return")
            for policy in self.policies[:MAX_POLICIES] if has_several else ():
                yield Plot(f"Return of policy {policy}", f"policies/{policy}/return_mean", "Return")
        yield Plot("Curriculum stage", "curriculum_stage", "Stage")
        for each, title in _OF_POLICIES.items():
            yield Plot(f"{title}, mean over policies" if has_several else title, each, title)
        yield Plot("Episode length", "episode_len_mean", "Steps")

    def _levels(self, metric: str) -> Iterator[Level]:
        ranking, best, name = self.ranking, self.ranking.best, "Random policy"
        if metric == _RATING:
            yield Level(name, 0.0, 0.0)
        elif random := ranking.random_level(metric):
            if not all(map(ranking.has_task_of_best, ranking.configurations)):
                name += " on the task of #1"
            if best.experiment.curriculum:
                name += f", in stage {best.experiment.stage_count - 1 - best.stages_left}"
            yield Level(name, random.mean, 2 * random.error)
        elif metric == (best.experiment.score_metric or "score") and not ranking.is_self_play:
            # An untrained policy is nearly uniform, so its score stands in for a random one's.
            history = best.histories[0]
            scores, errors = history["score"], np.nan_to_num(history["score_sem"])
            if len(known := np.flatnonzero(np.isfinite(scores))) and not history.tasks.any():
                yield Level("First score", float(scores[known[0]]), 2 * float(errors[known[0]]))
        for baseline, colour in zip(ranking.baselines, _BASELINE_COLOURS, strict=False):
            if level := ranking.level_of(baseline, metric):
                name, own = f"Baseline {_short(baseline.label)}", baseline.host.experiment
                if own.evaluation.args and not metric.startswith("evaluation/"):
                    name += ", with evaluation.args"
                yield Level(name, level.mean, level.margin() if level.size > 1 else 0.0, colour)


def band(seeds: Sequence[Series], points: int = _MAX_POINTS) -> Band:
    """The steps to plot, and at each the mean, minimum and maximum of the seeds that reach it."""
    steps = np.unique(np.concatenate([x for x, _ in seeds]))
    steps = steps[np.unique(np.linspace(0, len(steps) - 1, points).round().astype(int))]
    values = np.array([np.interp(steps, x, y, left=np.nan, right=np.nan) for x, y in seeds])
    return Band(steps, np.nanmean(values, 0), np.nanmin(values, 0), np.nanmax(values, 0))


def series(steps: np.ndarray, values: np.ndarray, points: int = _MAX_POINTS) -> Series | None:
    """The known values. If there are too many, neighbours are averaged, but the ends are kept."""
    is_known = np.isfinite(values)
    steps, values = steps[is_known], values[is_known]
    if len(steps) <= points:
        return (steps, values) if len(steps) else None
    starts = np.append(0, np.linspace(1, len(steps) - 1, points - 1).round().astype(int))
    sizes = np.diff(starts, append=len(steps))
    return np.add.reduceat(steps, starts) / sizes, np.add.reduceat(values, starts) / sizes


def _line(configuration: Configuration, index: int, metrics: list[str], points: int) -> Line:
    seeds = [(history["env_steps"], history) for history in configuration.histories]

    def band_of(name: str) -> Band | None:
        known = [found for x, each in seeds if (found := series(x, _values(each, name), points))]
        return band(known, points) if known else None

    def seconds_at(steps: Any) -> Any:
        """When the seeds got to those steps, on average."""
        return np.interp(steps, clock.steps, np.maximum.accumulate(clock.mean)) if clock else steps

    clock, bands = band_of("seconds/total"), {n: b for n in metrics if (b := band_of(n))}
    rating, low, high = (bands.get(_RATING + end) for end in ("", "_low", "_high"))
    if rating and low and high:
        lowest = np.interp(rating.steps, low.steps, low.low)
        highest = np.interp(rating.steps, high.steps, high.high)
        bands[_RATING] = rating._replace(low=lowest, high=highest)
    events = sorted(_events(configuration.histories).items())
    return Line(
        hashlib.sha256(ascii(_identity(configuration)).encode()).hexdigest()[:8],
        _short(f"{configuration.rank}. {configuration.label}"),
        COLOURS[index % len(COLOURS)],
        index >= len(COLOURS),
        [{"steps": float(x), "text": text, "seconds": float(seconds_at(x))} for x, text in events],
        {name: b._asdict() | {"seconds": seconds_at(b.steps)} for name, b in bands.items()},
    )


def _metrics_of(histories: list[History]) -> list[str]:
    """Only the user's most frequent metrics are kept, as keys that hold an id are countless."""
    names, counts = set(), Counter[str]()
    for history in histories:
        for name in history.metrics:
            if name.startswith(("info/", "evaluation/info/", "callbacks/")):
                counts[name] += history.count_of(name)
            else:
                names.add(name)
    return sorted([*names, *dict(counts.most_common(_MAX_OWN_METRICS))])


def _short(label: str) -> str:
    label = "".join(filter(str.isprintable, label))
    return label if len(label) <= _MAX_LABEL else f"{label[:29]}…{label[-30:]}"


def _identity(configuration: Configuration) -> tuple[str, str]:
    return str(configuration.run.path), configuration.trials[0].id


def _values(history: History, metric: str) -> np.ndarray:
    if metric not in _OF_POLICIES:
        return history[metric]
    total, count = np.zeros(len(history)), np.zeros(len(history))
    for policy in history.last.get("policies", ()):
        name = metric.replace("*", policy)
        if name not in history:  # An older run has only the KL of the loss.
            name = name.replace("/approx_kl", "/kl")
        is_known = np.isfinite(values := history[name])
        total, count = total + np.where(is_known, values, 0), count + is_known
    return total / np.where(count, count, np.nan)


def _events(histories: list[History]) -> dict[float, str]:
    """By their steps. A stage is marked where the median seed began it."""
    starts: dict[int, list[float]] = defaultdict(list)
    texts: dict[float, str] = {}
    for history in histories:
        steps, stages = history["env_steps"], np.nan_to_num(history["curriculum_stage"])
        for at in np.flatnonzero(np.diff(stages) > 0):
            starts[int(stages[at + 1])].append(steps[at])
        texts = dict.fromkeys(history.resumed_at, "Resumed") | texts
        texts |= dict.fromkeys(steps[np.flatnonzero(np.diff(history.tasks))], "Task changed")
    for stage, places in starts.items():
        place = median_low(places)
        texts[place] = ", ".join(filter(None, [texts.get(place), f"Stage {stage}"]))
    return texts
