"""Normalises observations by their running mean and standard deviation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from harness.spaces.encoders import RepeatedSpan

CLIP = 10.0
VARIANCE_EPSILON = 1e-8


@dataclass(frozen=True)
class RunningMeanStd:
    count: int
    mean: np.ndarray
    squares: np.ndarray
    """The sum of squared distances from the mean."""

    @classmethod
    def none(cls, size: int) -> "RunningMeanStd":
        return cls(0, np.zeros(size), np.zeros(size))

    @classmethod
    def of(cls, rows: np.ndarray) -> "RunningMeanStd":
        mean = rows.mean(axis=0, dtype=np.float64)
        return cls(len(rows), mean, np.square(rows - mean).sum(axis=0))

    @classmethod
    def from_arrays(cls, stored: dict[str, np.ndarray]) -> "RunningMeanStd":
        return cls(int(stored["count"]), stored["mean"], stored["squares"])

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {key: np.asarray(value) for key, value in vars(self).items()}

    def __add__(self, other: "RunningMeanStd") -> "RunningMeanStd":
        count = self.count + other.count
        gap, share = other.mean - self.mean, other.count / max(count, 1)
        squares = self.squares + other.squares + np.square(gap) * self.count * share
        return RunningMeanStd(count, self.mean + gap * share, squares)

    @property
    def deviation(self) -> np.ndarray:
        if self.count < 2:
            return np.ones_like(self.mean)
        return np.sqrt(self.squares / self.count + VARIANCE_EPSILON)

    def shared_across(self, lists: Sequence[RepeatedSpan]) -> "RunningMeanStd":
        """Statistics that scale a list's items alike in every place, and leave its flags alone.

        They are those of the items that were present. Padding is all zeros, so it adds to no sum.
        """
        if not lists:
            return self
        mean, squares = self.mean.copy(), self.squares.copy()
        second_moments = self.squares / max(self.count, 1) + np.square(self.mean)
        for items in lists:
            span = slice(items.start, items.stop)
            first, second = (
                each[span].reshape(items.max_len, -1).sum(axis=0)
                for each in (self.mean, second_moments)
            )
            present = first[0] or 1.0
            item_mean = first / present
            variance = np.maximum(second / present - np.square(item_mean), 0)
            item_mean[0], variance[0] = 0, 1 - VARIANCE_EPSILON
            mean[span] = np.tile(item_mean, items.max_len)
            squares[span] = np.tile(variance * self.count, items.max_len)
        return RunningMeanStd(self.count, mean, squares)

    def standardise(self, rows: np.ndarray) -> np.ndarray:
        return np.clip((rows - self.mean) / self.deviation, -CLIP, CLIP).astype(np.float32)


class Normalizer:
    """One runner's normaliser: the trial's statistics, plus its own since it last got those."""

    def __init__(self, size: int, *, learning: bool, lists: Sequence[RepeatedSpan] = ()) -> None:
        """`lists` are those that the network reads by attention."""
        self._learning, self._lists = learning, lists
        self.shared = self._unsynced = RunningMeanStd.none(size)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        if self._learning:
            self._unsynced += RunningMeanStd.of(rows)
        return self.current.shared_across(self._lists).standardise(rows)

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
        deviations = np.where(counts < 2, 1, np.sqrt(variances + VARIANCE_EPSILON))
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
