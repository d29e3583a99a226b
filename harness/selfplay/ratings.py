"""Win rates, ratings and cycles, from the results of games between two players."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, permutations
from typing import Any, NamedTuple

import numpy as np

ELO_PER_LOGIT = 400 / math.log(10)
"""On Elo's scale, a lead of 400 means odds of ten to one."""
_Z_95 = 1.959964
GENERAL_SUM = (
    "The game is not zero-sum, or a player broke its rules. A win means only that a side's rewards "
    "added up to more than the other's."
)
CLEAR_LEAD = 3.0
"""In standard errors. With fewer, the many pairs of a pool would form cycles by chance."""


class Record(NamedTuple):
    """One player's games against another. A game's margin is its return less the other's."""

    wins: int = 0
    draws: int = 0
    losses: int = 0
    won_by: float = 0.0
    lost_by: float = 0.0
    """The sums of the margins of its wins and of its losses. Both are positive."""
    largest_margin: float = 0.0

    @classmethod
    def of(cls, returns: Iterable[tuple[float, float]]) -> "Record":
        """From each game's two returns. Sums of the same rewards can differ by their order."""
        returns = list(returns)
        size = max((abs(each) for pair in returns for each in pair), default=0.0)
        margins = [a - b if abs(a - b) > 1e-6 * size else 0.0 for a, b in returns]
        won, lost = [m for m in margins if m > 0], [-m for m in margins if m < 0]
        draws = len(margins) - len(won) - len(lost)
        return cls(len(won), draws, len(lost), sum(won), sum(lost), max(won + lost, default=0.0))

    @classmethod
    def total(cls, records: Iterable["Record"]) -> "Record":
        *summed, largest = zip(cls(), *records, strict=True)
        return cls._make([*map(sum, summed), max(largest)])

    @property
    def games(self) -> int:
        return self.wins + self.draws + self.losses

    @property
    def mean_margin(self) -> float:
        return (self.won_by - self.lost_by) / self.games

    def points(self, full_margin: float) -> float:
        """The mean of 1 for a win by that margin, a half for a draw, and 0 for such a loss."""
        return 0.5 + self.mean_margin / (2 * full_margin)

    def swapped(self) -> "Record":
        return self._replace(
            wins=self.losses, losses=self.wins, won_by=self.lost_by, lost_by=self.won_by
        )

    def rates(self) -> dict[str, float]:
        counts = {"win_rate": self.wins, "draw_rate": self.draws, "loss_rate": self.losses}
        return {"games": self.games} | {key: n / self.games for key, n in counts.items()}


class Rating(NamedTuple):
    value: float
    error: float
    """The standard error."""

    @property
    def interval(self) -> list[float]:
        return [self.value - _Z_95 * self.error, self.value + _Z_95 * self.error]


Records = Mapping[tuple[str, str], Record]
"""For each pair that has played, in either order but once, the record of the first."""


def added_up(periods: Iterable[Mapping[str, Sequence[Any]]]) -> dict[str, Record]:
    """One record against each opponent, from those of several periods. They may be JSON lists."""
    totals: dict[str, Record] = {}
    for name, fields in (item for period in periods for item in period.items()):
        totals[name] = Record.total([totals.get(name, Record()), Record(*fields)])
    return totals


def is_constant_sum(returns: Sequence[Sequence[float]]) -> bool:
    """Whether the two sides' returns add up to the same in each of those games."""
    pairs = np.array(returns).reshape(-1, 2)
    return not len(pairs) or bool(np.ptp(pairs.sum(1)) <= 1e-4 * np.abs(pairs).max())


def full_margin(records: Iterable[Record]) -> float:
    """The margin that counts as a whole win: the largest that any game had."""
    return max((each.largest_margin for each in records), default=0.0) or 1.0


def rate_interval(count: int, total: int) -> list[float]:
    """Wilson's 95% interval, which keeps a width when every game ends alike."""
    from scipy import stats

    return list(map(float, stats.binomtest(count, total).proportion_ci(method="wilson")))


def fit_ratings(records: Records, anchor: str) -> dict[str, Rating]:
    """Bradley-Terry ratings on Elo's scale, for those whom some chain of games links to `anchor`.

    `anchor` is at 0. Each player is given about one more drawn game, spread over its opponents,
    which keeps an unbeaten player's rating finite.
    """
    import choix  # Only runs with ratings wait for the part of SciPy that it imports.

    names = _linked_to(anchor, records)
    if not (records := {pair: each for pair, each in records.items() if pair[0] in names}):
        return {}
    opponents = Counter(name for pair in records for name in pair)
    scale = full_margin(records.values())
    wins, draws = np.zeros((2, len(names), len(names)))
    for pair, record in records.items():
        a, b = (names[name] for name in pair)
        prior = sum(1 / opponents[name] for name in pair) / 4
        wins[a, b], wins[b, a] = prior + record.won_by / scale, prior + record.lost_by / scale
        draws[a, b] = draws[b, a] = record.games - (record.won_by + record.lost_by) / scale
    strengths = choix.ilsr_pairwise_dense(wins + draws / 2, max_iter=10_000, tol=1e-4)
    ratings = ELO_PER_LOGIT * np.array([strengths - strengths[0], _errors(strengths, wins, draws)])
    return dict(zip(names, map(Rating._make, ratings.T.tolist()), strict=True))


def _errors(strengths: np.ndarray, wins: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Standard errors of each strength less the first, by the sandwich estimator.

    The model's own would take every draw for a win or a loss, and be too wide.
    """
    expected = 1 / (1 + np.exp(strengths - strengths[:, None]))
    information = (wins + wins.T + draws) * expected * expected.T
    seen = wins * expected.T**2 + wins.T * expected**2 + draws * (expected - 0.5) ** 2
    variance = np.maximum(seen, information - draws / 4)
    bread, meat = ((np.diag(each.sum(1)) - each)[1:, 1:] for each in (information, variance))
    covariance = np.linalg.solve(bread, np.linalg.solve(bread, meat).T)
    return np.sqrt(np.append(0.0, covariance.diagonal()))


def _linked_to(anchor: str, records: Records) -> dict[str, int]:
    """A number for each player, from 0 for the anchor."""
    found = {anchor: 0}
    while new := [
        b for pair in records for a, b in permutations(pair) if a in found and b not in found
    ]:
        for name in new:
            found.setdefault(name, len(found))
    return found


def points_table(records: Records, names: list[str]) -> list[list[float | None]]:
    """Each row's points against each column, or None where they have not met."""
    scale, both = full_margin(records.values()), both_ways(records)
    return [[both[a, b].points(scale) if (a, b) in both else None for b in names] for a in names]


def find_cycles(records: Records) -> list[tuple[str, str, str]]:
    """Three players of which each clearly beats the next, and the last the first."""
    scale = full_margin(records.values())
    # No margin is above the scale, so this bounds the variance of the sum of the margins.
    beats = {
        pair
        for pair, each in both_ways(records).items()
        if each.won_by - each.lost_by > CLEAR_LEAD * math.sqrt(scale * (each.won_by + each.lost_by))
    }
    names = dict.fromkeys(name for pair in records for name in pair)
    return [
        (a, b, c)
        for a, *others in combinations(names, 3)
        for b, c in permutations(others)
        if {(a, b), (b, c), (c, a)} <= beats
    ]


def both_ways(records: Records) -> Records:
    return {**records, **{(b, a): each.swapped() for (a, b), each in records.items()}}
