"""A sparkline of a trial's score, on a scale at which noise looks flat."""

import math
from typing import Any

import numpy as np

from harness.runs.metric_names import has_new_score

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

    def add(self, result: dict[str, Any]) -> None:
        if (stage := result.get("curriculum_stage", 0)) != self._stage:
            self._points, self._stage, self._count, self._stride = [], stage, 0, 1
        if not has_new_score(result) or not math.isfinite(result["score"]):
            return
        if self._count % self._stride == 0:
            self._points.append((result["score"], result.get("score_sem", math.nan)))
        self._count += 1
        if len(self._points) > _MAX_POINTS:
            self._points, self._stride = self._points[::2], 2 * self._stride

    def __str__(self) -> str:
        if len(self._points) < MIN_POINTS:
            return ""
        scores, errors = np.array(self._points).T
        known = errors[np.isfinite(errors)]
        error = float(np.median(known)) if known.size else _noise(scores)
        means = np.array([part.mean() for part in np.array_split(scores, min(WIDTH, len(scores)))])
        # The last term keeps rounding errors in a constant score from filling the height.
        height = max(np.ptp(means), MIN_RANGE * error, 1e-9 * np.abs(means).max()) or 1.0
        middle = (means.min() + means.max()) / 2
        levels = np.rint((means - middle) / height * (len(_BARS) - 1) + len(_BARS) / 2 - 0.51)
        return "".join(_BARS[int(level)] for level in levels.clip(0, len(_BARS) - 1))


def _noise(scores: np.ndarray) -> float:
    """One score's standard deviation, from second differences, which a steady rise leaves at 0."""
    return float(np.median(np.abs(np.diff(scores, 2))) / (0.6745 * math.sqrt(6)))
