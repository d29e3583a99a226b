"""Compares configurations over their seeds, as Agarwal et al. (2021) recommend."""

from collections.abc import Sequence

import numpy as np

MIN_SEEDS_FOR_INTERVAL, MIN_SEEDS_TO_TRUST = 3, 5
RESAMPLES = 10_000
Interval = tuple[float, float]


def interquartile_mean(scores: Sequence[float]) -> float:
    return float(_interquartile_means(np.array([scores], float))[0])


def bootstrap_interval(scores: Sequence[float]) -> Interval | None:
    """The 95% percentile interval of the interquartile mean, over resampled seeds."""
    if len(scores) < MIN_SEEDS_FOR_INTERVAL:
        return None
    resampled = np.random.default_rng(0).choice(np.array(scores, float), (RESAMPLES, len(scores)))
    return _middle_95_percent(_interquartile_means(resampled))


def probability_of_improvement(
    ours: Sequence[float], theirs: Sequence[float]
) -> tuple[float, Interval]:
    """The chance that a seed of ours scores above one of theirs, and its 95% bootstrap interval.

    A tie counts half.
    """
    wins = (np.sign(np.subtract.outer(ours, theirs)) + 1) / 2
    rng = np.random.default_rng(0)
    left, right = (rng.multinomial(n, [1 / n] * n, RESAMPLES) / n for n in wins.shape)
    return float(wins.mean()), _middle_95_percent((left @ wins * right).sum(1).round(12))


# SciPy has these, but importing its statistics takes longer than the rest of most reports.
def _interquartile_means(samples: np.ndarray) -> np.ndarray:
    cut = samples.shape[1] // 4
    return np.sort(samples)[:, cut : samples.shape[1] - cut].mean(1)


def _middle_95_percent(values: np.ndarray) -> Interval:
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)
