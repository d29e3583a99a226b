"""A learner's rollouts as one table on its device, and the rows that each step takes from it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from harness.config import Training
from harness.learning.networks import LearningDevice, Network, Tables
from harness.learning.step import IS_STEPPING, ROWS, SEQ_LENS, SEQUENCES, SHARES
from harness.models.network import longest_lists
from harness.models.spec import POLICY
from harness.sampling.rollout import OBS, REWARDS, TRUNCATED, Columns, Rollout
from harness.spaces.pixels import PIXELS


@dataclass(frozen=True)
class Steps:
    """The axes are steps, policies, time and sequences. `sequences` and `lengths` have one time.

    Without a recurrent layer, a sequence is one row.
    """

    rows: np.ndarray
    shares: np.ndarray
    """Each row's share of its policy's loss. A policy whose shares are all 0 skips that step."""
    sequences: np.ndarray
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def time_steps(self) -> int:
        return int(self.rows.shape[2])

    @property
    def width(self) -> int:
        """How many sequences each policy has in a step."""
        return int(self.rows.shape[3])

    def part(self, policies: slice = slice(None), sequences: slice = slice(None)) -> "Steps":
        return self._map(lambda each: each[:, policies, :, sequences])

    def padded(self, time_steps: int, width: int) -> "Steps":
        """With repeats of the last rows, which have no share."""
        if (time_steps, width) == self.rows.shape[2:]:
            return self
        sequences = [(0, 0)] * 3 + [(0, width - self.width)]
        both = [*sequences[:2], (0, time_steps - self.time_steps), sequences[3]]
        others = (np.pad(each, sequences, "edge") for each in (self.sequences, self.lengths))
        return Steps(np.pad(self.rows, both, "edge"), np.pad(self.shares, both), *others)

    def sorted_by(self, keys: np.ndarray) -> "Steps":
        """`keys` has one for each of the batch's sequences."""
        order = keys[self.sequences].argsort(axis=3, kind="stable")
        return self._map(lambda each: np.take_along_axis(each, order, axis=3))

    def is_stepping(self) -> np.ndarray:
        return np.asarray(self.shares.any(axis=(2, 3)))

    def inputs(self, *, has_state: bool) -> Columns:
        """What `minibatch` takes, for each index of the first axis."""
        shape = *self.rows.shape[:2], -1
        found = {ROWS: self.rows.reshape(shape), SHARES: self.shares.reshape(*shape, 1)}
        found[IS_STEPPING] = self.is_stepping()[..., None].astype(np.float32)
        if has_state:
            found[SEQUENCES] = self.sequences.reshape(shape)
            found[SEQ_LENS] = self.lengths.reshape(*shape, 1).astype(np.float32)
        return {key: np.ascontiguousarray(array) for key, array in found.items()}

    def _map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Steps":
        return Steps(*map(function, vars(self).values()))


class Batch:
    """After each truncated row comes a final one, which has a value and is not learned from."""

    def __init__(
        self, rollouts: Sequence[Rollout | None], network: Network, device: LearningDevice
    ) -> None:
        """There is a place for each of the learner's policies, whether or not it has rows."""
        self._device = device
        joined = Rollout.concatenate(
            [_only_what_is_read(each, network) for each in rollouts if each]
        )
        table, is_final = joined.with_final_rows()
        self._real_rows, self._size = np.flatnonzero(~is_final), len(table)
        ends = np.cumsum([len(each or ()) for each in rollouts]).tolist()
        self._spans = [slice(*each) for each in pairwise([0, *ends])]

        self.lengths = np.ones(len(table), np.int64) if table.seq_lens is None else table.seq_lens
        """Of each sequence, with any final row."""
        self._starts = np.cumsum(self.lengths) - self.lengths
        self._real_lengths = self.lengths - is_final[self._starts + self.lengths - 1]
        first_rows = np.append(self._real_rows, len(table))[ends[:-1]]
        self._sequences = np.split(
            np.arange(len(self.lengths)), self._starts.searchsorted(first_rows)
        )
        """Each policy's."""

        self.longest_lists: np.ndarray | None = None
        """For each sequence, if the network attends to lists that the host can read."""
        if network.spec and network.spec.towers[POLICY].attention and not table.store:
            longest = longest_lists(network.spec, table.columns[OBS])
            self.longest_lists = np.maximum.reduceat(longest, self._starts)

        self._store, self._states = table.store, table.states
        self.has_images = PIXELS in table.store
        shapes = {key: each.shape[1:] for key, each in table.store.items() if key != PIXELS}
        self.tables = Tables({}, {}, device.upload_store(table.store), shapes)
        self._upload(
            self.tables.columns, {k: v for k, v in table.columns.items() if network.reads(k)}
        )
        self._upload(self.tables.states, dict(zip(network.state_keys, table.states, strict=True)))

    def add(self, columns: Sequence[Columns]) -> None:
        """Upload more columns: those of each policy that has rows."""
        for key, example in columns[0].items():
            values = np.zeros((self._size, *example.shape[1:]), example.dtype)
            values[self._real_rows] = np.concatenate([each[key] for each in columns])
            self._upload(self.tables.columns, {key: values})

    def by_policy(self, steps: Steps, outputs: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """From the outputs of `every_row`: those of each policy's rows, and of the rows after."""
        is_counted = steps.shares.ravel() > 0
        found = np.zeros((self._size + 1, outputs.shape[-1]), np.float32)
        found[steps.rows.ravel()[is_counted]] = outputs.reshape(len(is_counted), -1)[is_counted]
        rows = (self._real_rows[span] for span in self._spans)
        return [(found[each], found[each + 1]) for each in rows]

    def every_row(self, rows_per_step: int | None) -> Steps:
        most = max(int(self.lengths[each].sum()) for each in self._sequences)
        count = math.ceil(most / (rows_per_step or most))
        return self._steps([_in_parts(each, count)[None] for each in self._sequences], self.lengths)

    def minibatches(self, training: Training, rngs: Sequence[np.random.Generator]) -> Steps:
        """Each epoch uses each row once, and has as many steps as every other."""
        drawn = []
        for sequences, rng in zip(self._sequences, rngs, strict=True):
            lengths = self._real_lengths[sequences]
            own, count = sequences[lengths > 0], training.minibatch_count(int(lengths.sum()) or 1)
            orders = [rng.permutation(len(own))]
            for _ in range(1, training.num_epochs):
                is_shuffled = training.shuffle_batch_per_epoch
                orders.append(rng.permutation(len(own)) if is_shuffled else orders[0])
            drawn.append(np.stack([_in_parts(own[order], count) for order in orders]))
        return self._steps(drawn, self._real_lengths)

    def without_final_rows(self, sequences: np.ndarray) -> Steps:
        """One step with those sequences, of a learner that has one policy."""
        return self._steps([sequences[None, None]], self._real_lengths)

    def split_off_final_rows(self, sequences: np.ndarray, states: Columns) -> None:
        """Make those sequences' final rows into sequences, which begin with these states."""
        self.lengths = np.append(self.lengths, np.ones_like(sequences))
        self.lengths[sequences] -= 1
        self._starts = np.append(self._starts, self._starts[sequences] + self.lengths[sequences])
        self._real_lengths = np.append(self._real_lengths, np.zeros_like(sequences))
        self._sequences = [np.arange(len(self.lengths))]
        for before, (key, more) in zip(self._states, states.items(), strict=True):
            joined = np.concatenate([before, more.reshape(-1, *before.shape[1:])])
            self._upload(self.tables.states, {key: joined})

    def _upload(self, table: dict[str, object], columns: Columns) -> None:
        """As matrices, with float32 for any float."""
        for key, values in columns.items():
            self.tables.shapes[key] = values.shape[1:]
            matrix = values.reshape(len(values), math.prod(values.shape[1:]))
            dtype = np.float32 if values.dtype.kind == "f" else values.dtype
            table[key] = self._device.upload(np.ascontiguousarray(matrix, dtype))

    def _steps(self, chosen: Sequence[np.ndarray], lengths: np.ndarray) -> Steps:
        """Each policy's sequences are by epoch, step and place. -1 is an empty place."""
        epochs, count, width = np.max([each.shape for each in chosen], axis=0)
        sequences = np.full((epochs, count, len(chosen), 1, width), -1)
        for policy, each in enumerate(chosen):
            sequences[:, : each.shape[1], policy, 0, : each.shape[2]] = each
        sequences = sequences.reshape(-1, *sequences.shape[2:])
        # Padding repeats real rows. The loss ignores it, but BatchNorm would count zeros.
        fillers = np.array([each.flat[0] if each.size else 0 for each in chosen])
        is_real = sequences >= 0
        sequences = np.where(is_real, sequences, fillers[:, None, None])
        own = lengths[sequences]
        time = np.arange(own.max())[:, None]
        weights = ((time < own) & is_real).astype(np.float32)
        shares = weights / np.maximum(1, weights.sum(axis=(2, 3), keepdims=True))
        return Steps(self._starts[sequences] + np.minimum(time, own - 1), shares, sequences, own)


def _in_parts(sequences: np.ndarray, count: int) -> np.ndarray:
    """Dealt into that many rows, or as many as there are sequences, with -1 in the gaps."""
    count = max(1, min(count, len(sequences)))
    gaps = np.full(-len(sequences) % count, -1)
    return np.concatenate([sequences, gaps]).reshape(-1, count).T


def _only_what_is_read(rollout: Rollout, network: Network) -> Rollout:
    columns, final_inputs = (
        {k: v for k, v in each.items() if network.reads(k) or k in (REWARDS, TRUNCATED)}
        for each in (rollout.columns, rollout.final_inputs)
    )
    return replace(rollout, columns=columns, final_inputs=final_inputs)
