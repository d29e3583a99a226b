"""One policy's experience, as every sampler hands it to the trainer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np

from harness.envs.vector.timestep import OBS as OBS
from harness.spaces.masks import with_same_columns

# The names are RLlib's, as users' models look these columns up in their batch.
ACTIONS = "actions"
LOGP = "action_logp"
LOGITS = "action_dist_inputs"
REWARDS = "rewards"
TERMINATED = "terminateds"
TRUNCATED = "truncateds"

# Added on the learner's side.
VALUES = "vf_preds"
ADVANTAGES = "advantages"
VALUE_TARGETS = "value_targets"
TARGET_LOGP = "target_action_logp"
TARGET_LOGITS = "target_action_dist_inputs"
ANCHOR_LOGP = "anchor_action_logp"
ANCHOR_LOGITS = "anchor_action_dist_inputs"

SET_BY_CALLBACK = "advantages_set_by_callback"
"""Marks the rows whose advantage and value target a user's callback or connector has written."""

STORE_ROW = "store_row"
"""Where a row's part of the rollout's `store` is."""

Columns = dict[str, np.ndarray]
Store = dict[str, Any]
"""Columns that are never reordered or copied on the host: images as bytes, or a GPU's tensors."""


@dataclass(frozen=True)
class Rollout:
    """Trajectories end to end, with one row for each action.

    A trajectory's last row is either terminated or truncated. It is truncated if the agent could
    have gone on: at a time limit, or where the sampling stopped.
    """

    columns: Columns
    final_inputs: Columns
    """For each truncated row, the network's inputs at the next step, to bootstrap a value from."""
    seq_lens: np.ndarray | None = None
    """For a recurrent policy, the rows in each sequence. No sequence spans two trajectories."""
    states: list[np.ndarray] = field(default_factory=list)
    """The recurrent state going into each sequence."""
    store: Store = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.columns[REWARDS])

    def with_columns(self, columns: Columns) -> "Rollout":
        return replace(self, columns=self.columns | columns)

    def with_final_rows(self) -> tuple["Rollout", np.ndarray]:
        """A copy with the final inputs as a row after each truncated one, and which rows those are.

        In its other columns, a final row repeats the row before it.
        """
        repeats = 1 + self.columns[TRUNCATED]
        is_final = np.ones(repeats.sum(), bool)
        is_final[np.cumsum(repeats) - repeats] = False
        columns = {key: values.repeat(repeats, axis=0) for key, values in self.columns.items()}
        for key, values in self.final_inputs.items():
            columns[key][is_final] = values
        seq_lens = self.seq_lens
        if seq_lens is not None:
            seq_lens = seq_lens + self.columns[TRUNCATED][np.cumsum(seq_lens) - 1]
        return Rollout(columns, {}, seq_lens, self.states, self.store), is_final

    def split(self, key: str) -> dict[int, "Rollout"]:
        """A rollout for each value of a column that the rows are sorted by."""
        numbers, parts = self.columns[key], {}
        of_sequences = numbers[:0] if self.seq_lens is None else numbers[self.seq_lens.cumsum() - 1]
        for number in np.unique(numbers).tolist():
            rows, final, sequences = (
                slice(*each.searchsorted([number, number + 1]))
                for each in (numbers, self.final_inputs[key], of_sequences)
            )
            parts[number] = Rollout(
                {k: values[rows] for k, values in self.columns.items() if k != key},
                {k: values[final] for k, values in self.final_inputs.items() if k != key},
                None if self.seq_lens is None else self.seq_lens[sequences],
                [part[sequences] for part in self.states],
            )
        return parts

    @staticmethod
    def concatenate(parts: Sequence["Rollout"]) -> "Rollout":
        if len(parts) == 1:
            return parts[0]
        store = {key: np.concatenate([part.store[key] for part in parts]) for key in parts[0].store}
        if store:
            sizes = [len(next(iter(part.store.values()))) for part in parts]
            parts = list(map(Rollout._further_in_store, parts, accumulate([0, *sizes])))
        seq_lens = [part.seq_lens for part in parts if part.seq_lens is not None]
        return Rollout(
            concatenate_columns([part.columns for part in parts]),
            concatenate_columns([part.final_inputs for part in parts]),
            np.concatenate(seq_lens) if seq_lens else None,
            [np.concatenate(each) for each in zip(*(part.states for part in parts), strict=True)],
            store,
        )

    def _further_in_store(self, offset: int) -> "Rollout":
        tables = self.columns, self.final_inputs
        columns, final = (each | {STORE_ROW: each[STORE_ROW] + offset} for each in tables)
        return replace(self, columns=columns, final_inputs=final)


def concatenate_columns(parts: Sequence[Columns]) -> Columns:
    tables = with_same_columns(parts, (len(part[OBS]) for part in parts))
    return {key: np.concatenate([each[key] for each in tables]) for key in tables[0]}


def concatenate_by_policy(samples: Sequence[dict[str, Rollout]]) -> dict[str, Rollout]:
    names = sorted({name for sample in samples for name in sample})
    return {name: Rollout.concatenate([s[name] for s in samples if name in s]) for name in names}
