"""What is drawn for a ranking. The page and the figure files both draw from this."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median_low
from typing import Literal, NamedTuple

import numpy as np

from harness.reporting import curves
from harness.reporting.configuration import Configuration
from harness.reporting.curves import COLOURS, Band
from harness.reporting.history import History
from harness.reporting.ranking import Ranking

MAX_LINES, MAX_POLICIES = 2 * len(COLOURS), 12
_MAX_LABEL, _POINTS_IN_ALL, _MIN_POINTS = 60, 150_000, 100
_MAX_OWN_METRICS = 400
_RATING = "self_play/rating"
_BASELINE_COLOURS = ("#000000", "#882255", "#332288", "#8c510a", "#117733", "#aa4499") * 2
_OF_POLICIES = {
    "Entropy": ("entropy",),
    "KL divergence": ("approx_kl", "kl"),
    "Value loss": ("vf_loss",),
    "Explained variance": ("vf_explained_var",),
}


class Plot(NamedTuple):
    title: str
    metric: str
    label: str
    """Of the vertical axis."""
    axis: Literal["steps", "seconds"] = "steps"


class Mark(NamedTuple):
    steps: float
    text: str


class Level(NamedTuple):
    """A horizontal line to judge a curve by."""

    name: str
    value: float
    margin: float
    """Half of its 95% interval."""
    colour: str = "#5c6570"


@dataclass
class Line:
    id: str
    """It stays the same while the ranks change."""
    label: str
    colour: str
    is_dashed: bool
    bands: dict[str, Band]
    marks: list[Mark]
    clock: Band | None
    """The seeds' training time, by steps."""

    def place(self, steps: np.ndarray | float, axis: str) -> np.ndarray:
        """Where those steps lie on an axis. In time, it is when the seeds got there on average."""
        if axis == "steps" or not self.clock:
            return np.asarray(steps, float)
        seconds = np.maximum.accumulate(self.clock.mean)
        return np.asarray(np.interp(steps, self.clock.steps, seconds))


class Plots:
    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking
        drawn = ranking.configurations[:MAX_LINES]
        names = _metrics_of([history for each in drawn for history in each.histories])
        self._policies = list(
            dict.fromkeys(p for c in drawn for h in c.histories for p in h.last.get("policies", ()))
        )
        self.is_missing_policies = len(self._policies) > MAX_POLICIES
        self._main = ranking.criterion.metric or (_RATING if ranking.is_self_play else "score")
        metrics = [self._main, *filter(self._is_offered, names)]
        metrics += [f"policies/*/{keys[0]}" for keys in _OF_POLICIES.values()]
        metrics = list(dict.fromkeys(metrics))
        points = _POINTS_IN_ALL // (len(metrics) * len(drawn))
        self._points = max(_MIN_POINTS, min(curves.MAX_POINTS, points))
        # Colours follow the runs and trials, so that a live page keeps them as ranks change.
        in_order = sorted(map(_identity, drawn))
        self.lines = [self._line(each, in_order.index(_identity(each)), metrics) for each in drawn]
        self.metrics = [name for name in metrics if any(name in each.bands for each in self.lines)]
        self.plots = [each for each in self._wanted() if each.metric in self.metrics]
        self.not_recorded = [
            title
            for title, keys in _OF_POLICIES.items()
            if f"policies/*/{keys[0]}" not in self.metrics
        ]
        levels = {
            name: [*filter(None, [self._level(name)]), *self._baselines(name)]
            for name in self.metrics
        }
        self.levels = {name: each for name, each in levels.items() if each}

    def _is_offered(self, name: str) -> bool:
        left_out = tuple(f"policies/{policy}/" for policy in self._policies[MAX_POLICIES:])
        return not name.startswith(("self_play/opponents/past_", *left_out))

    def _wanted(self) -> Iterator[Plot]:
        metric, is_self_play = self._ranking.criterion.metric, self._ranking.is_self_play
        name = metric or ("Rating" if is_self_play else "Score")
        yield Plot(f"{name} by steps", self._main, name)
        yield Plot(f"{name} by time", self._main, name, "seconds")
        if not (metric or "").startswith("evaluation/"):
            evaluated = f"evaluation/{metric or 'score'}"
            if evaluated in self.metrics:
                yield Plot("Evaluation", evaluated, name if metric else "Score")
            else:
                yield Plot("Evaluation return", "evaluation/return_mean", "Return")
        for each in self.metrics:
            if match := re.fullmatch("self_play/opponents/(.+)/win_rate", each):
                yield Plot(f"Wins against {match[1]}", each, "Win rate")
        if not is_self_play:  # There, a return adds up both sides.
            if self._main != "return_mean" and (metric or len(self._policies) > 1):
                yield Plot("Return", "return_mean", "Return")
            for policy in self._policies[:MAX_POLICIES] if len(self._policies) > 1 else ():
                yield Plot(f"Return of policy {policy}", f"policies/{policy}/return_mean", "Return")
        yield Plot("Curriculum stage", "curriculum_stage", "Stage")
        for title, keys in _OF_POLICIES.items():
            suffix = ", mean over policies" * (len(self._policies) > 1)
            yield Plot(title + suffix, f"policies/*/{keys[0]}", title)
        yield Plot("Episode length", "episode_len_mean", "Steps")

    def _line(self, configuration: Configuration, index: int, metrics: list[str]) -> Line:
        histories = configuration.histories
        steps = [history["env_steps"] for history in histories]

        def band_of(values: list[np.ndarray]) -> Band | None:
            found = (curves.series(*each, self._points) for each in zip(steps, values, strict=True))
            known = [each for each in found if each]
            return curves.band(known, self._points) if known else None

        found = {name: band_of([_values(each, name) for each in histories]) for name in metrics}
        bands = {name: each for name, each in found.items() if each}
        if {_RATING, f"{_RATING}_low", f"{_RATING}_high"} <= bands.keys():
            rating, low, high = (bands[_RATING + end] for end in ("", "_low", "_high"))
            bands[_RATING] = rating._replace(
                low=np.interp(rating.steps, low.steps, low.low),
                high=np.interp(rating.steps, high.steps, high.high),
            )
        label = f"{configuration.rank}. {''.join(filter(str.isprintable, configuration.label))}"
        return Line(
            hashlib.sha256(ascii(_identity(configuration)).encode()).hexdigest()[:8],
            label if len(label) <= _MAX_LABEL else f"{label[:29]}…{label[-30:]}",
            COLOURS[index % len(COLOURS)],
            index >= len(COLOURS),
            bands,
            _marks(histories),
            band_of([history.seconds for history in histories]),
        )

    def _baselines(self, metric: str) -> Iterator[Level]:
        drawn = self._ranking.baselines[: len(_BASELINE_COLOURS)]
        for baseline, colour in zip(drawn, _BASELINE_COLOURS, strict=False):
            if level := self._ranking.level_of(baseline, metric):
                name = "Baseline " + "".join(filter(str.isprintable, baseline.label))[:_MAX_LABEL]
                if baseline.host.experiment.evaluation.args and not metric.startswith(
                    "evaluation/"
                ):
                    name += ", with evaluation.args"
                yield Level(name, level.mean, level.margin() if level.size > 1 else 0.0, colour)

    def _level(self, metric: str) -> Level | None:
        if metric == _RATING:
            return Level("Random policy", 0.0, 0.0)
        ranking, best = self._ranking, self._ranking.best
        if random := ranking.random_level(metric):
            name = "Random policy"
            if not all(map(ranking.has_task_of_best, ranking.configurations)):
                name += " on the task of #1"
            if best.experiment.curriculum:
                name += f", in stage {best.experiment.stage_count - 1 - best.stages_left}"
            return Level(name, random.mean, 2 * random.error)
        if metric != (best.experiment.score_metric or "score") or ranking.is_self_play:
            return None
        # An untrained policy is all but uniform, so its score stands in until one is played.
        history = best.histories[0]
        scores, errors = history["score"], np.nan_to_num(history["score_sem"])
        if not len(known := np.flatnonzero(np.isfinite(scores))) or history.tasks.any():
            return None
        return Level("First score", float(scores[known[0]]), 2 * float(errors[known[0]]))


def _metrics_of(histories: list[History]) -> list[str]:
    """Of the user's own, the most frequent. Those whose keys hold an id have no end."""
    counts: Counter[str] = Counter()
    names = {name for history in histories for name in history.metrics}
    own = {name for name in names if name.startswith(("info/", "evaluation/info/", "callbacks/"))}
    if len(own) <= _MAX_OWN_METRICS:
        return sorted(names)
    for history in histories:
        counts.update({name: history.count_of(name) for name in history.metrics if name in own})
    return sorted([*names - own, *dict(counts.most_common(_MAX_OWN_METRICS))])


def _identity(configuration: Configuration) -> tuple[str, str]:
    return str(configuration.run.path), configuration.trials[0].id


def _values(history: History, metric: str) -> np.ndarray:
    """`policies/*/NAME` is the mean over the policies that report it."""
    if not metric.startswith("policies/*/"):
        return history[metric]
    keys = next(each for each in _OF_POLICIES.values() if metric.endswith(f"/{each[0]}"))
    total, count = np.zeros(len(history)), np.zeros(len(history))
    for policy in history.last.get("policies", ()):
        if name := next((n for key in keys if (n := f"policies/{policy}/{key}") in history), None):
            is_known = np.isfinite(values := history[name])
            total, count = total + np.where(is_known, values, 0), count + is_known
    return total / np.where(count, count, np.nan)


def _marks(histories: list[History]) -> list[Mark]:
    """A stage begins where the middle one of the seeds that reach it begins it."""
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
    return [Mark(float(steps), text) for steps, text in sorted(texts.items())]
