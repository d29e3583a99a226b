"""A sparkline of a trial's score, on a scale at which noise looks flat."""

import math
from itertools import pairwise
from statistics import fmean, median

from harness.runs.result import Result

WIDTH, MIN_POINTS = 10, 3
MIN_RANGE = 12
"""The least height of the line, in standard errors. A step of it is then 1.5 of them."""
_BARS, _MAX_POINTS = "▁▂▃▄▅▆▇█", 1000


class Trend:
    """It covers the latest stage of a curriculum, as earlier scores are from an easier task."""

    def __init__(self) -> None:
        self._points: list[tuple[float, float]] = []
        """Each score with its standard error, or NaN for that."""
        self._stage = self._count = 0
        self._stride = 1
        """A long run keeps one score in this many."""

    def add(self, result: Result) -> None:
        if (stage := result.curriculum_stage) != self._stage:
            self._points, self._stage, self._count, self._stride = [], stage, 0, 1
        if not result.has_new_score or (score := result.value("score")) is None:
            return
        if self._count % self._stride == 0:
            self._points.append((score, math.nan if result.score_sem is None else result.score_sem))
        self._count += 1
        if len(self._points) > _MAX_POINTS:
            self._points, self._stride = self._points[::2], 2 * self._stride

    def __str__(self) -> str:
        if len(self._points) < MIN_POINTS:
            return ""
        scores = [score for score, _ in self._points]
        errors = [error for _, error in self._points if math.isfinite(error)]
        error, width = median(errors) if errors else _noise(scores), min(WIDTH, len(scores))
        edges = [len(scores) * number // width for number in range(width + 1)]
        means = [fmean(scores[start:end]) for start, end in pairwise(edges)]
        low, high, top = min(means), max(means), len(_BARS) - 1
        # The last term keeps rounding errors in a constant score from filling the height.
        height = max(high - low, MIN_RANGE * error, 1e-9 * abs(high)) or 1.0
        shares = (0.5 + (mean - (low + high) / 2) / height for mean in means)
        # The middle lies between two bars, and rounds down.
        return "".join(_BARS[round(share * top - 0.01)] for share in shares)


def _noise(scores: list[float]) -> float:
    """One score's standard deviation, from second differences, which a steady rise leaves at 0."""
    changes = [after - before for before, after in pairwise(scores)]
    return median(abs(b - a) for a, b in pairwise(changes)) / (0.6745 * math.sqrt(6))
