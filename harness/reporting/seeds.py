"""The chance that one configuration's seed beats another's."""

from collections.abc import Sequence

import numpy as np

from harness.estimates import Interval

MIN_SEEDS_FOR_INTERVAL, MIN_SEEDS_FOR_PROBABILITY = 2, 5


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
