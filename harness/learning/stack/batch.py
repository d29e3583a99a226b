"""The batches and minibatches of a stack's policies, padded to one shape."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.learning.interfaces import LOSS_STATS
from harness.learning.minibatches import Minibatches, TrainBatch
from harness.learning.stack.step import ROWS, SEQUENCES, SHARES
from harness.sampling.rollout import OBS, Columns
from harness.spaces.masks import with_same_columns

_APPROX_KL = LOSS_STATS.index("approx_kl")


def joined_columns(
    batches: Sequence[TrainBatch], keys: Collection[str], state_keys: Sequence[str]
) -> Columns:
    """Float32 matrices. A column has a row for each step, and a state one for each sequence."""
    tables = []
    for batch in batches:
        own = {k: v.reshape(batch.mask.size, -1) for k, v in batch.columns.items() if k in keys}
        tables.append(own | dict(zip(state_keys, batch.states, strict=True)))
    same = with_same_columns(tables, (len(each[OBS]) for each in tables))
    if len(same) == 1:
        return {key: np.ascontiguousarray(values, np.float32) for key, values in same[0].items()}
    return {key: np.concatenate([each[key] for each in same], dtype=np.float32) for key in same[0]}


@dataclass(frozen=True)
class Steps:
    """Gradient steps. The axes are steps, policies, time (but not in `sequences`) and sequences.

    Without a recurrent layer, a sequence is one row.
    """

    rows: np.ndarray
    sequences: np.ndarray
    shares: np.ndarray
    """Each row's share of its policy's loss. A policy with none sits that step out."""
    epochs: int = 1
    target_kl: float | None = None

    @classmethod
    def of(
        cls,
        batches: Sequence[TrainBatch],
        minibatches: Sequence[Minibatches],
        epochs: int,
        target_kl: float | None,
    ) -> "Steps":
        """Their indices are into `joined_columns(batches)`."""
        lengths = [batch.mask[0].size for batch in batches]
        count, size = np.max([each.indices.shape for each in minibatches], axis=0)
        shape = epochs, count // epochs, len(batches), max(lengths), size
        shares, chosen = np.zeros(shape, np.float32), np.zeros((*shape[:3], 1, size), np.int64)
        for policy, (indices, weights) in enumerate(minibatches):
            steps, width = len(indices) // epochs, indices.shape[1]
            chosen[:, :steps, policy, 0, :width] = indices.reshape(epochs, steps, width)
            own = weights.reshape(epochs, steps, width, -1).swapaxes(2, 3)
            own = own / own.sum(axis=(2, 3), keepdims=True)
            shares[:, :steps, policy, : lengths[policy], :width] = own
        length, total = (
            np.reshape(each, (-1, 1, 1)) for each in (lengths, [len(b.mask) for b in batches])
        )
        first_row, first_sequence = (n.cumsum(axis=0) - n for n in (length * total, total))
        time = np.minimum(np.arange(max(lengths))[:, None], length - 1)
        arrays = chosen * length + (first_row + time), (chosen + first_sequence)[:, :, :, 0], shares
        rows, sequences, shares = (each.reshape(count, *each.shape[2:]) for each in arrays)
        return cls(rows, sequences, shares, epochs, target_kl)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def time_steps(self) -> int:
        return int(self.rows.shape[2])

    def part(
        self,
        steps: slice = slice(None),
        policies: slice = slice(None),
        sequences: slice = slice(None),
    ) -> "Steps":
        rows, chosen, shares = (
            each[steps, policies, ..., sequences]
            for each in (self.rows, self.sequences, self.shares)
        )
        return replace(self, rows=rows, sequences=chosen, shares=shares)

    def rounded_up(self) -> "Steps":
        """With up to an eighth more rows, of no weight, so that similar sizes become the same."""
        size = self.rows.shape[3]
        padding = [(0, 0)] * 3 + [(0, -size % (1 << max(0, size.bit_length() - 4)))]
        rows, sequences = (
            np.pad(self.rows, padding, "edge"),
            np.pad(self.sequences, padding[1:], "edge"),
        )
        return replace(self, rows=rows, sequences=sequences, shares=np.pad(self.shares, padding))

    def inputs(self) -> Columns:
        """What StackStep takes, for each index of the first axis."""
        shape = *self.rows.shape[:2], -1
        shares = self.shares.reshape(*shape, 1)
        arrays = {ROWS: self.rows.reshape(shape), SEQUENCES: self.sequences, SHARES: shares}
        return {key: np.ascontiguousarray(array) for key, array in arrays.items()}

    def is_stepping(self) -> np.ndarray:
        return np.asarray(self.shares.any(axis=(2, 3)))

    def run(self, take: Callable[["Steps"], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Each policy's count of steps taken, and its means of LOSS_STATS.

        `take` takes some steps, and returns the sums of their statistics. Each policy stops after
        an epoch that passes `target_kl`.
        """
        stride = len(self) // self.epochs if self.target_kl else len(self)
        is_going = np.ones(self.rows.shape[1], bool)
        counts, sums = np.zeros(len(is_going), np.int64), np.zeros((len(is_going), len(LOSS_STATS)))
        for start in range(0, len(self), stride):
            steps = self.part(slice(start, start + stride))
            if not is_going.all():
                steps = replace(steps, shares=steps.shares * is_going[:, None, None])
            added, taken = take(steps), steps.is_stepping().sum(axis=0)
            counts, sums = counts + taken, sums + added
            is_going &= added[:, _APPROX_KL] <= (self.target_kl or 0) * taken
            if not is_going.any():
                break
        return counts, sums / counts[:, None]
