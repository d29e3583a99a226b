"""One policy's experience, as every sampler hands it to the trainer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from harness.spaces.masks import with_same_columns

# The names are RLlib's, as users' models look these columns up in their batch.
OBS = "obs"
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

SET_BY_CALLBACK = "advantages_set_by_callback"
"""Marks the rows whose advantage and value target a user's callback or connector has written."""

Columns = dict[str, np.ndarray]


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
        return Rollout(columns, {}, seq_lens, self.states), is_final

    @staticmethod
    def concatenate(parts: Sequence["Rollout"]) -> "Rollout":
        if len(parts) == 1:
            return parts[0]
        seq_lens = [part.seq_lens for part in parts if part.seq_lens is not None]
        return Rollout(
            concatenate_columns([part.columns for part in parts]),
            concatenate_columns([part.final_inputs for part in parts]),
            np.concatenate(seq_lens) if seq_lens else None,
            [np.concatenate(each) for each in zip(*(part.states for part in parts), strict=True)],
        )


def concatenate_columns(parts: Sequence[Columns]) -> Columns:
    tables = with_same_columns(parts, (len(part[OBS]) for part in parts))
    return {key: np.concatenate([each[key] for each in tables]) for key in tables[0]}


def concatenate_by_policy(samples: Sequence[dict[str, Rollout]]) -> dict[str, Rollout]:
    names = sorted({name for sample in samples for name in sample})
    return {name: Rollout.concatenate([s[name] for s in samples if name in s]) for name in names}
