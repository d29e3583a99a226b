"""Normalises observations by their running mean and standard deviation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.runs import migrate
from harness.spaces.encoders import RepeatedSpan

CLIP = 10.0
_ROUNDING = 1e-13
"""As a share of the mean. A smaller deviation is only float64's rounding."""
_TINY = 1e-300


def deviation_of(variance: Any, mean: Any, epsilon: Any) -> Any:
    """What to divide by, for arrays or tensors. Its floor is relative, so units do not matter."""
    return (variance + (_ROUNDING * mean) ** 2 + (epsilon + _TINY)) ** 0.5


@dataclass(frozen=True)
class RunningMeanStd:
    count: Any
    """A number, or one for each column if some hold a list's items."""
    mean: np.ndarray
    squares: np.ndarray
    """The sum of squared distances from the mean."""
    epsilon: float = 0.0
    """Stored statistics may bring one. It is added to the variance, and rows are first rounded to
    float32, as they were when the network learned on them."""

    @classmethod
    def none(cls, size: int) -> "RunningMeanStd":
        return cls(0, np.zeros(size), np.zeros(size))

    @classmethod
    def of(cls, rows: np.ndarray, lists: Sequence[RepeatedSpan] = ()) -> "RunningMeanStd":
        """In `lists`, every place gets the statistics of all the items that are present."""
        if not len(rows):
            return cls.none(rows.shape[1])
        if not lists:
            mean = rows.sum(axis=0, dtype=np.float64) / len(rows)
            return cls(len(rows), mean, np.square(rows - mean).sum(axis=0))
        columns, is_plain = np.zeros((3, rows.shape[1])), np.ones(rows.shape[1], bool)
        for items in lists:
            places = rows[:, items.start : items.stop].reshape(-1, 1 + items.item_size)
            cls.of(places[places[:, 0] != 0])._write_to_each_place(columns, items)
            is_plain[items.start : items.stop] = False
        plain = cls.of(rows[:, is_plain])
        columns[:, is_plain] = np.broadcast_arrays(plain.count, plain.mean, plain.squares)
        return cls(columns[0], columns[1], columns[2])

    @classmethod
    def from_arrays(cls, stored: dict[str, np.ndarray]) -> "RunningMeanStd":
        stored = migrate.statistics(stored)
        return cls(stored["count"][()], stored["mean"], stored["squares"], float(stored["epsilon"]))

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {key: np.asarray(value) for key, value in vars(self).items()}

    def __add__(self, other: "RunningMeanStd") -> "RunningMeanStd":
        count = self.count + other.count
        gap, share = other.mean - self.mean, other.count / (count + (count == 0))
        squares = self.squares + other.squares + np.square(gap) * (self.count * share)
        epsilon = max(self.epsilon, other.epsilon)
        return RunningMeanStd(count, self.mean + gap * share, squares, epsilon)

    @property
    def variance(self) -> np.ndarray:
        if isinstance(self.count, np.ndarray):
            return np.where(self.count < 2, 1, self.squares / np.maximum(self.count, 1))
        return np.ones_like(self.mean) if self.count < 2 else self.squares / self.count

    @property
    def deviation(self) -> np.ndarray:
        return np.asarray(deviation_of(self.variance, self.mean, self.epsilon))

    def shared_across(self, lists: Sequence[RepeatedSpan]) -> "RunningMeanStd":
        """As `of` would have given them for those lists, if they were gathered over the padding.

        Padding is all zeros, so it adds to no sum.
        """
        if not lists or np.ndim(self.count):
            return self
        columns = np.array(np.broadcast_arrays(self.count, self.mean, self.squares))
        second_moments = self.squares / max(self.count, 1) + np.square(self.mean)
        for items in lists:
            first, second = (
                each[items.start : items.stop].reshape(items.max_len, -1).sum(axis=0)
                for each in (self.mean, second_moments)
            )
            present = first[0] or 1.0
            mean, count = first / present, max(present * self.count, min(self.count, 2))
            squares = count * np.maximum(second / present - np.square(mean), 0)
            RunningMeanStd(count, mean, squares)._write_to_each_place(columns, items)
        return RunningMeanStd(columns[0], columns[1], columns[2], self.epsilon)

    def standardise(self, rows: np.ndarray) -> np.ndarray:
        scaled = (rows.astype(np.float32) if self.epsilon else rows) - self.mean
        scaled /= self.deviation
        np.minimum(np.maximum(scaled, -CLIP, out=scaled), CLIP, out=scaled)
        return scaled.astype(np.float32)

    def _write_to_each_place(self, columns: np.ndarray, items: RepeatedSpan) -> None:
        """Of one place. Its flag gets a mean of 0 and a variance of 1, which leave it alone."""
        place = np.array(np.broadcast_arrays(self.count, self.mean, self.squares))
        place[1:, 0] = 0, self.count
        columns[:, items.start : items.stop] = np.tile(place, items.max_len)


class Normalizer:
    """One runner's normaliser: the trial's statistics, plus its own since it last got those."""

    def __init__(self, size: int, *, learning: bool, lists: Sequence[RepeatedSpan] = ()) -> None:
        """`lists` are those that the network reads by attention."""
        self._learning, self.lists = learning, lists
        self.shared = self._unsynced = RunningMeanStd.none(size)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        if self._learning:
            self._unsynced += RunningMeanStd.of(rows, self.lists)
        return self.current.standardise(rows)

    @property
    def current(self) -> RunningMeanStd:
        return self.shared + self._unsynced

    def add(self, stats: RunningMeanStd) -> None:
        self._unsynced += stats

    def drain(self) -> RunningMeanStd:
        """The statistics of the observations since the last call, for the trial to merge."""
        unsynced, self._unsynced = self._unsynced, RunningMeanStd.none(len(self._unsynced.mean))
        self.shared += unsynced
        return unsynced


class StackedNormalizer:
    """Stands in for several policies' normalisers, from its first call until `hand_back`."""

    def __init__(self, members: Sequence[Normalizer]) -> None:
        self._members = members
        self._origins: np.ndarray | None = None

    def __call__(self, rows: np.ndarray, members: np.ndarray) -> np.ndarray:
        is_member = (members == np.arange(len(self._members))[:, None]).astype(np.float64)
        if self._origins is None:
            self._epsilons = np.array([[each.shared.epsilon] for each in self._members])
            self._earlier = [
                np.stack(each) for each in zip(*map(_fields, self._members), strict=True)
            ]
            # Sums of distances from a typical value lose nothing to rounding.
            self._origins = np.where(self._earlier[0], self._earlier[1], rows[is_member.argmax(1)])
            self._counts, self._sums, self._squares = (np.zeros(e.shape) for e in self._earlier)
        distances = rows - self._origins[members]
        self._counts += is_member.sum(axis=1, keepdims=True)
        self._sums += is_member @ distances
        self._squares += is_member @ np.square(distances)

        counts = np.maximum(self._earlier[0] + self._counts, 1)
        shifts = self._sums / counts
        variances = np.maximum((self._earlier[2] + self._squares) / counts - np.square(shifts), 0)
        deviations = deviation_of(np.where(counts < 2, 1, variances), self._origins, self._epsilons)
        scaled = (distances - shifts[members]) / deviations[members]
        return np.clip(scaled, -CLIP, CLIP).astype(np.float32)

    def hand_back(self) -> None:
        """Give each policy's normaliser the statistics of its observations."""
        if self._origins is None:
            return
        shifts = self._sums / np.maximum(self._counts, 1)
        squares = np.maximum(self._squares - shifts * self._sums, 0)
        counts, means, self._origins = self._counts[:, 0], self._origins + shifts, None
        for member, count, *moments in zip(self._members, counts, means, squares, strict=True):
            member.add(RunningMeanStd(int(count), *moments))


def _fields(normalizer: Normalizer) -> tuple[np.ndarray, ...]:
    stats = normalizer.current
    return np.array([stats.count]), stats.mean, stats.squares
