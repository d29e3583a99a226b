"""Statistics that compare configurations over their seeds."""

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
    low, high = np.percentile(_interquartile_means(resampled), [2.5, 97.5])
    return float(low), float(high)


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


# SciPy has this, but importing its statistics takes longer than the rest of most reports.
def _interquartile_means(samples: np.ndarray) -> np.ndarray:
    cut = samples.shape[1] // 4
    return np.sort(samples)[:, cut : samples.shape[1] - cut].mean(1)
