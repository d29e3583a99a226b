"""The optional array protocol, in which an environment steps all its agents as arrays.

The environment has a fixed list of `seats`. A seat is one row of every array, and holds at most one
agent at a time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np


@dataclass(frozen=True, kw_only=True)
class ArrayStep:
    """One step of an environment. Every array has one row for each of its `seats`."""

    observations: Any
    """Nested as the space is. A `Repeated` field is a pair: padded items, and their counts."""
    acting: np.ndarray | None = None
    """Which seats hold an agent that acts next. Default: all."""
    rewards: np.ndarray | None = None
    terminated: np.ndarray | None = None
    """Which agents have just left. Their seats may take new agents from the next step on."""
    truncated: np.ndarray | None = None
    action_mask: np.ndarray | None = None
    """For each seat, a flag for each discrete action. Default: the observations' mask, if any."""
    all_terminated: bool = False
    """The episode has terminated, so there is no future value to bootstrap from."""
    all_truncated: bool = False
    """The episode is cut short, as by a time limit."""
    metrics: Mapping[str, float] = field(default_factory=dict)


@runtime_checkable
class ArrayEnv(Protocol):
    seats: Sequence[str]

    def reset_arrays(self, seed: int | None) -> ArrayStep: ...

    def step_arrays(self, actions: Any) -> ArrayStep: ...
