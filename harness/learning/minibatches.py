"""Lays a rollout out for the learner, and draws minibatches that all have the same shape."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from harness.config import Training
from harness.sampling.rollout import STORE_ROW, Columns, Rollout, Store
from harness.spaces.pixels import PIXELS


class Minibatches(NamedTuple):
    """The first axis of both arrays is the gradient step."""

    indices: np.ndarray
    """Which of the batch's rows, or sequences, each step takes."""
    weights: np.ndarray
    """Each row's weight in that step's loss: 1, or 0 for padding."""


@dataclass(frozen=True)
class TrainBatch:
    """The columns' first axis is rows. For a recurrent policy it is sequences, and then time."""

    columns: Columns
    mask: np.ndarray
    """Which rows are real. The others pad a sequence."""
    states: list[np.ndarray]
    """The recurrent state going into each sequence."""
    store: Store = field(default_factory=dict)

    @classmethod
    def of(cls, rollout: Rollout) -> "TrainBatch":
        if rollout.seq_lens is None:
            return cls(rollout.columns, np.ones(len(rollout), bool), [], rollout.store)
        lengths, time = rollout.seq_lens[:, None], np.arange(rollout.seq_lens.max())
        # Padding repeats the last row. The loss ignores it, but BatchNorm would count zeros.
        rows = np.cumsum(lengths, axis=0) - lengths + np.minimum(time, lengths - 1)
        columns = {key: values.take(rows, axis=0) for key, values in rollout.columns.items()}
        return cls(columns, time < lengths, rollout.states, rollout.store)

    def minibatches(self, training: Training, rng: np.random.Generator) -> Minibatches:
        """An epoch uses each row once. Where they do not divide evenly, repeats fill the gaps."""
        total = len(self.mask)
        count = min(total, training.minibatch_count(int(self.mask.sum())))
        size = math.ceil(total / count)
        order, epochs = rng.permutation(total), []
        for epoch in range(training.num_epochs):
            if epoch and training.shuffle_batch_per_epoch:
                order = rng.permutation(total)
            epochs.append(np.resize(order, (size, count)).T)
        indices = np.ascontiguousarray(np.concatenate(epochs))
        is_repeat = total <= np.arange(size * count).reshape(size, count).T
        weights = self.mask[indices].astype(np.float32)
        weights[np.tile(is_repeat, (training.num_epochs, 1))] = 0
        return Minibatches(indices, weights)

    def split(self, max_rows: int | None) -> Iterator["TrainBatch"]:
        """Consecutive parts of about so many real rows, each padded to its longest sequence."""
        size = math.ceil(len(self.mask) / self._part_count(max_rows))
        for start in range(0, len(self.mask), size):
            part = slice(start, start + size)
            yield self.take(part, self.mask[part].sum(axis=1).max() if self.states else None)

    def take(self, chosen: slice | np.ndarray, steps: int | None) -> "TrainBatch":
        """Some rows, or the first `steps` rows of some sequences."""
        rows = (chosen, slice(steps)) if self.states else chosen
        columns = {key: values[rows] for key, values in self.columns.items()}
        store, states = self.store, [state[chosen] for state in self.states]
        if PIXELS in store:  # Only these rows' images need go to the device.
            places = columns[STORE_ROW]
            store = {PIXELS: store[PIXELS].take(places.ravel(), axis=0)}
            columns[STORE_ROW] = np.arange(places.size).reshape(places.shape)
        return TrainBatch(columns, self.mask[rows], states, store)

    def _part_count(self, max_rows: int | None) -> int:
        rows = int(self.mask.sum())
        return min(len(self.mask), math.ceil(rows / (max_rows or rows)))
