"""Learning curves: one metric over a configuration's seeds, cut down to what can be drawn."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Series = tuple[np.ndarray, np.ndarray]

MAX_POINTS = 500
# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444", "#999933")


class Band(NamedTuple):
    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def band(seeds: Sequence[Series], points: int = MAX_POINTS) -> Band:
    """The steps to plot, and at each the mean, minimum and maximum of the seeds that reach it."""
    steps = np.unique(np.concatenate([x for x, _ in seeds]))
    steps = steps[np.unique(np.linspace(0, len(steps) - 1, points).round().astype(int))]
    values = np.array([np.interp(steps, x, y, left=np.nan, right=np.nan) for x, y in seeds])
    return Band(steps, np.nanmean(values, 0), np.nanmin(values, 0), np.nanmax(values, 0))


def series(steps: np.ndarray, values: np.ndarray, points: int = MAX_POINTS) -> Series | None:
    """The known values. Of too many, the first, the last and the means of equal runs between."""
    is_known = np.isfinite(values)
    steps, values = steps[is_known], values[is_known]
    if len(steps) <= points:
        return (steps, values) if len(steps) else None
    starts = np.append(0, np.linspace(1, len(steps) - 1, points - 1).round().astype(int))
    sizes = np.diff(starts, append=len(steps))
    return np.add.reduceat(steps, starts) / sizes, np.add.reduceat(values, starts) / sizes
