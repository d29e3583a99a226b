"""Normalises observations by their running mean and standard deviation."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from harness.runs import migrate
from harness.spaces.encoders import RepeatedSpan

CLIP = 10.0
SETTLED_ROWS = 1000
"""Once a trial has seen so many observations, those of a batch count only from the next batch."""
_MOST_WAITING = 30_000
"""How many numbers may wait to be counted. More would no longer be in the processor's cache."""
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
    def of(
        cls, rows: np.ndarray, lists: Sequence[RepeatedSpan] = (), owners: np.ndarray | None = None
    ) -> "RunningMeanStd":
        """In `lists`, every place gets the statistics of all the items that are present.

        `owners` has for each of several policies a 1 for each of its rows. The statistics then
        have a first axis of policies.
        """
        if lists:
            policies, size = () if owners is None else (len(owners),), rows.shape[1]
            table, is_plain = np.empty((3, *policies, size)), np.ones(size, bool)
            for items in lists:
                places = np.ascontiguousarray(rows)[:, items.start : items.stop]
                width = 1 + items.item_size
                has_item = places[:, ::width] != 0
                # Viewed as one element each, items are gathered several times as fast.
                entries = places.view(f"V{width * rows.itemsize}")[has_item].view(rows.dtype)
                whose = None if owners is None else owners.repeat(has_item.sum(axis=1), axis=1)
                present = cls.of(entries.reshape(-1, width), (), whose)
                present._write_to_each_place(table, items)
                is_plain[items.start : items.stop] = False
            table[..., is_plain] = cls.of(rows[:, is_plain], (), owners).table()
            return cls(*table)
        # Unlike `sum`, a product is fast on narrow rows.
        weights = np.ones(len(rows)) if owners is None else owners
        count = len(rows) if owners is None else owners.sum(axis=1, keepdims=True)
        divisor = count + (count == 0)
        mean = weights @ rows / divisor
        centred = rows - (mean if owners is None else mean[owners.argmax(axis=0)])
        # A long sum rounds. In a constant column that would pass for a deviation, and be scaled up.
        error = weights @ centred / divisor
        squares = weights @ np.square(centred, out=centred) - count * error * error
        return cls(count, mean + error, np.maximum(squares, 0))

    @classmethod
    def from_arrays(cls, stored: dict[str, np.ndarray]) -> "RunningMeanStd":
        stored = migrate.statistics(stored)
        return cls(stored["count"][()], stored["mean"], stored["squares"], float(stored["epsilon"]))

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {each.name: np.asarray(getattr(self, each.name)) for each in fields(self)}

    def table(self) -> np.ndarray:
        """The count, the mean and the squares of each column, along a new first axis."""
        table = np.empty((3, *self.mean.shape))
        table[0], table[1], table[2] = self.count, self.mean, self.squares
        return table

    def __add__(self, other: "RunningMeanStd") -> "RunningMeanStd":
        count = self.count + other.count
        gap, share = other.mean - self.mean, other.count / (count + (count == 0))
        squares = self.squares + other.squares + gap * gap * (self.count * share)
        return RunningMeanStd(
            count, self.mean + gap * share, squares, self.epsilon or other.epsilon
        )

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
        table = self.table()
        second_moments = self.squares / max(self.count, 1) + np.square(self.mean)
        for items in lists:
            first, second = (
                each[items.start : items.stop].reshape(items.max_len, -1).sum(axis=0)
                for each in (self.mean, second_moments)
            )
            present = first[0] or 1.0
            mean, count = first / present, max(present * self.count, min(self.count, 2))
            squares = count * np.maximum(second / present - np.square(mean), 0)
            RunningMeanStd(count, mean, squares)._write_to_each_place(table, items)
        return RunningMeanStd(table[0], table[1], table[2], self.epsilon)

    def standardise(self, rows: np.ndarray) -> np.ndarray:
        scaled = (rows.astype(np.float32) if self.epsilon else rows) - self.mean
        scaled *= self._gain
        return _clipped(scaled)

    @cached_property
    def is_settled(self) -> bool:
        return bool(np.max(self.count, initial=0) >= SETTLED_ROWS)

    @cached_property
    def _gain(self) -> np.ndarray:
        return 1 / self.deviation

    def _write_to_each_place(self, table: np.ndarray, items: RepeatedSpan) -> None:
        """Of one place. Its flag gets a mean of 0 and a variance of 1, which leave it alone."""
        place = self.table()
        place[1, ..., 0], place[2, ..., 0] = 0, place[0, ..., 0]
        places = table[..., items.start : items.stop].reshape(*place.shape[:-1], items.max_len, -1)
        places[:] = place[..., None, :]  # Splitting the last axis has given a view.


class _Tally:
    """Counts small batches of rows several at a time, as most of the cost is for each call."""

    def __init__(self, lists: Sequence[RepeatedSpan]) -> None:
        self._lists, self._numbers = lists, 0
        self._rows: list[np.ndarray] = []
        self._owners: list[np.ndarray] = []
        self._total: RunningMeanStd | None = None

    def add_rows(self, rows: np.ndarray, owners: np.ndarray | None = None) -> None:
        self._rows.append(rows)
        if owners is not None:
            self._owners.append(owners)
        self._numbers += rows.size
        if self._numbers > _MOST_WAITING:
            self.total()

    def add(self, stats: RunningMeanStd) -> None:
        self._total = stats if self._total is None else self._total + stats

    def total(self) -> RunningMeanStd | None:
        if self._rows:
            rows = np.concatenate(self._rows) if len(self._rows) > 1 else self._rows[0]
            owners = np.hstack(self._owners, dtype=np.float64) if self._owners else None
            self._rows, self._owners, self._numbers = [], [], 0
            self.add(RunningMeanStd.of(rows, self._lists, owners))
        return self._total


class Normalizer:
    """One runner's normaliser: the trial's statistics, plus its own since it last got those."""

    def __init__(self, size: int, *, learning: bool, lists: Sequence[RepeatedSpan] = ()) -> None:
        """`lists` are those that the network reads by attention."""
        self.is_learning, self.lists = learning, lists
        self.shared = RunningMeanStd.none(size)
        self._unsynced = _Tally(lists)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """It may keep `rows`, which must not be changed afterwards."""
        if self.is_learning:
            self._unsynced.add_rows(rows)
        return self.current.standardise(rows)

    @property
    def current(self) -> RunningMeanStd:
        """What observations are standardised by."""
        if self.shared.is_settled or (own := self._unsynced.total()) is None:
            return self.shared
        return self.shared + own

    def add(self, stats: RunningMeanStd) -> None:
        self._unsynced.add(stats)

    def drain(self) -> RunningMeanStd:
        """The statistics of the observations since the last call, for the trial to merge."""
        own, self._unsynced = self._unsynced.total(), _Tally(self.lists)
        if own is None:
            return RunningMeanStd.none(len(self.shared.mean))
        self.shared += own
        return own


class StackedNormalizer:
    """Stands in for several policies' normalisers, from its first call until `hand_back`."""

    def __init__(self, members: Sequence[Normalizer]) -> None:
        self._members, self._lists = members, members[0].lists
        self._unsynced: _Tally | None = None

    def __call__(self, rows: np.ndarray, members: np.ndarray) -> np.ndarray:
        if self._unsynced is None:
            self._unsynced = _Tally(self._lists)
            earlier = [each.current for each in self._members]
            self._earlier = RunningMeanStd(*np.stack([each.table() for each in earlier], axis=1))
            self._epsilons = np.array([[each.epsilon] for each in earlier])
            self._learners = np.array(
                [[n if m.is_learning else -1] for n, m in enumerate(self._members)]
            )
            self._is_moving = [[m.is_learning and not m.shared.is_settled] for m in self._members]
            self._scale_by(self._earlier)
        self._unsynced.add_rows(rows, members == self._learners)
        if [True] in self._is_moving and (own := self._unsynced.total()):
            self._scale_by(self._earlier + RunningMeanStd(*own.table() * self._is_moving))
        scaled = rows - self._means.take(members, axis=0)
        scaled *= self._gains.take(members, axis=0)
        return _clipped(scaled)

    def hand_back(self) -> None:
        """Give each policy's normaliser the statistics of its observations."""
        if not (own := self._unsynced and self._unsynced.total()):
            return
        for member, count, *moments in zip(self._members, *own.table(), strict=True):
            member.add(
                RunningMeanStd(count if self._lists else int(count.max(initial=0)), *moments)
            )
        self._unsynced = None

    def _scale_by(self, stats: RunningMeanStd) -> None:
        self._means = stats.mean
        self._gains = 1 / deviation_of(stats.variance, stats.mean, self._epsilons)


def _clipped(scaled: np.ndarray) -> np.ndarray:
    clipped: np.ndarray = scaled.clip(-CLIP, CLIP, out=np.empty(scaled.shape, np.float32))
    return clipped
