"""Means with their uncertainty, and what can be said of the difference between two."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Literal, NamedTuple

Interval = tuple[float, float]
Verdict = Literal["better", "worse", "can't tell"]

STANDARD_ERRORS = 3.0
"""How many a difference must exceed in a test that is repeated at every iteration."""
MIN_IDENTICAL = 6
"""Fewer episodes than this can all give the same value by chance, so they get no interval."""


class Estimate(NamedTuple):
    mean: float
    error: float
    """The standard error of the mean. It is infinite for a single value."""
    size: float = math.inf
    """How many independent values it is the mean of."""

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        error = stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.inf
        return cls(fmean(values), error, len(values))

    @property
    def sem(self) -> float | None:
        """The standard error, for JSON."""
        return self.error if math.isfinite(self.error) else None

    def margin(self, level: float = 0.95) -> float:
        """Half the width of Student's interval."""
        from scipy.special import stdtrit  # `harness ls` would wait for the import.

        if self.size < 2:
            return math.inf
        return float(stdtrit(self.size - 1, (1 + level) / 2)) * self.error

    def interval(self, level: float = 0.95) -> Interval | None:
        is_chance = not self.error and self.size < MIN_IDENTICAL
        return None if is_chance else around(self.mean, self.margin(level))

    def exceeds(self, other: "Estimate") -> bool:
        return self.mean - other.mean > STANDARD_ERRORS * math.hypot(self.error, other.error)

    def minus(self, other: "Estimate") -> "Estimate":
        """The difference of two independent means: Student's for equal sizes, or else Welch's."""
        error, size = math.hypot(self.error, other.error), min(self.size, other.size)
        if self.size == other.size:
            size = 2 * size - 1
        elif 0 < error < math.inf:
            shares = (((each.error / error) ** 4, each.size - 1) for each in (self, other))
            size = 1 + 1 / sum(share / freedom for share, freedom in shares)
        return Estimate(self.mean - other.mean, error, size)

    def verdict(self, sign: int = 1, level: float = 0.95) -> Verdict:
        """On a paired difference. `sign` is -1 where lower is better."""
        return verdict(self.interval(level), sign)


def around(mean: float, margin: float) -> Interval | None:
    return (mean - margin, mean + margin) if math.isfinite(margin) else None


def verdict(difference: Interval | None, sign: int = 1) -> Verdict:
    if difference is None or difference[0] <= 0 <= difference[1]:
        return "can't tell"
    return "better" if sign * difference[0] > 0 else "worse"


def interval_over_seeds(seeds: Sequence[Estimate]) -> Interval | None:
    """The 95% interval for the mean of seeds that all played the same episodes.

    The luck of those episodes is common to the seeds, so their spread does not show it, and its
    margin is added. One seed's interval is that of its episodes alone.
    """
    spread = Estimate.of([each.mean for each in seeds])
    of_episodes = math.sqrt(fmean(each.margin() ** 2 for each in seeds))
    return around(spread.mean, math.hypot(spread.margin() if seeds[1:] else 0, of_episodes))
