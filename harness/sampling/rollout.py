"""A policy's experience, as both samplers hand it to the learners."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

# RLlib's own column names, so that its losses read ours as they are.
OBS = "obs"
ACTIONS = "actions"
LOGP = "action_logp"
LOGITS = "action_dist_inputs"
VALUES = "vf_preds"
NEXT_VALUES = "values_bootstrapped"
REWARDS = "rewards"
TERMINATED = "terminateds"
ADVANTAGES = "advantages"
TARGETS = "value_targets"
ENDS = "trajectory_ends"


@dataclass
class Columns:
    """One row for each action. A trajectory's rows are together and in order, and ENDS marks the
    last. NEXT_VALUES is the value of what the agent saw next, and 0 if it terminated."""

    rows: dict[str, np.ndarray]
    seq_lens: np.ndarray | None = None
    """For a recurrent policy, the rows in each sequence. No sequence spans two trajectories."""
    states: list[np.ndarray] = field(default_factory=list)
    """The recurrent state going into each sequence."""

    def __len__(self) -> int:
        return len(self.rows[REWARDS])

    @staticmethod
    def join(parts: Sequence["Columns"]) -> "Columns":
        if len(parts) == 1:
            return parts[0]
        lengths = [part.seq_lens for part in parts if part.seq_lens is not None]
        return Columns(
            {key: np.concatenate([part.rows[key] for part in parts]) for key in parts[0].rows},
            np.concatenate(lengths) if lengths else None,
            [np.concatenate(each) for each in zip(*(part.states for part in parts), strict=True)],
        )


def join_by_policy(samples: Sequence[dict[str, Columns]]) -> dict[str, Columns]:
    names = sorted({name for sample in samples for name in sample})
    return {name: Columns.join([s[name] for s in samples if name in s]) for name in names}


def add_advantages(rows: dict[str, np.ndarray], gamma: float, lambda_: float) -> None:
    """Generalised advantage estimation for all trajectories at once."""
    total = rows[REWARDS] + gamma * rows[NEXT_VALUES].astype(np.float64) - rows[VALUES]
    weight = gamma * lambda_ * ~rows[ENDS]
    # Each pass doubles the steps that a row has summed, so the passes number log2 of the longest.
    reach = 1
    while weight.any():
        total[:-reach] += weight[:-reach] * total[reach:]
        weight[:-reach] = weight[:-reach] * weight[reach:]
        reach *= 2
    rows[ADVANTAGES] = total.astype(np.float32)
    rows[TARGETS] = (total + rows[VALUES]).astype(np.float32)
