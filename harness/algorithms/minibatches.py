"""Lays columns out as RLlib's losses expect them, and draws the minibatches."""

import math
from dataclasses import dataclass

import numpy as np

from harness.config import Training
from harness.sampling import rollout as c

TRACE_STEPS = 50
"""Rows in each stretch that V-trace runs over for a feed-forward policy, as in RLlib."""


@dataclass(frozen=True)
class TrainBatch:
    """Minibatches are drawn along the first axis, whose units are rows or padded sequences."""

    arrays: dict[str, np.ndarray]
    seq_lens: np.ndarray | None
    """None if the units are rows. Otherwise the arrays' second axis is time."""
    states: list[np.ndarray]
    rows: int

    def minibatches(self, training: Training, rng: np.random.Generator) -> list[np.ndarray]:
        """The units of each gradient step. An epoch uses every unit once."""
        units = len(self.arrays[c.REWARDS])
        count = min(units, math.ceil(self.rows / (training.minibatch_size or self.rows)))
        order, steps = rng.permutation(units), []
        for epoch in range(training.num_epochs):
            if epoch and training.shuffle_batch_per_epoch:
                order = rng.permutation(units)
            steps += np.array_split(order, count)
        return steps


def for_ppo(columns: c.Columns) -> TrainBatch:
    rows = dict(columns.rows)
    advantages = rows[c.ADVANTAGES]
    rows[c.ADVANTAGES] = (advantages - advantages.mean()) / max(1e-4, advantages.std())
    if columns.seq_lens is None:
        return TrainBatch(rows, None, [], len(columns))
    return _in_sequences(rows, columns.seq_lens, columns.states)


def for_appo(columns: c.Columns, gamma: float) -> TrainBatch:
    """RLlib's V-trace knows only terminations: it bootstraps a truncated or cut trajectory from
    padding, or from another agent's rows. So every stretch is made to stand alone, by adding the
    discounted next value to its last reward and marking that row terminal."""
    rows, count = dict(columns.rows), len(columns)
    ends = rows[c.ENDS].copy()
    if columns.seq_lens is None:
        # TensorFlow's loss has no mask for this case, so the last stretch is filled with real rows.
        places = np.arange(math.ceil(count / TRACE_STEPS) * TRACE_STEPS) % count
        rows = {key: values[places.reshape(-1, TRACE_STEPS)] for key, values in rows.items()}
        ends = rows[c.ENDS]
        ends[:, -1] = True
    else:
        ends[np.cumsum(columns.seq_lens) - 1] = True
    rows[c.REWARDS] = rows[c.REWARDS] + np.float32(gamma) * rows[c.NEXT_VALUES] * ends
    rows[c.TERMINATED] = ends
    if columns.seq_lens is None:
        return TrainBatch(rows, np.full(len(ends), TRACE_STEPS, np.int32), [], count)
    return _in_sequences(rows, columns.seq_lens, columns.states)


def _in_sequences(
    rows: dict[str, np.ndarray], lengths: np.ndarray, states: list[np.ndarray]
) -> TrainBatch:
    # Padding repeats the last row. The losses mask it, but BatchNorm would count zeros.
    starts = np.cumsum(lengths) - lengths
    places = starts[:, None] + np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)
    arrays = {key: values[places] for key, values in rows.items()}
    return TrainBatch(arrays, lengths.astype(np.int32), states, int(lengths.sum()))
