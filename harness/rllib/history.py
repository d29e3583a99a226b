"""What an episode's agents saw, did and earned: as the environment has it, and as it is learned.

RLlib's sampler is given encoded rows and the environment's rewards. Hooks are shown the
environment's observations from here, and the learner gets its rewards from here.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


class AgentStep(NamedTuple):
    row: np.ndarray
    mask: np.ndarray | None
    step_type: int
    reward: float
    """To learn from: after any clipping and team reward."""
    own_reward: float
    observation: Any
    """The environment's own. It is kept only if there are callbacks."""
    action: Any
    """The one that led to this step, nested as RLlib has it."""
    info: dict[Any, Any]


@dataclass
class History:
    agents: dict[Hashable, list[AgentStep]] = field(default_factory=lambda: defaultdict(list))
    """By the id that RLlib knows."""
    infos: list[Mapping[Hashable, Any]] = field(default_factory=list)
    """All infos of the reset and of each step. RLlib keeps only those of agents that observe."""
    waiting_actions: dict[Hashable, Any] = field(default_factory=dict)
    """Those whose agent has not had its next step yet."""


def learned_rewards(rewards: np.ndarray, steps: Sequence[AgentStep]) -> np.ndarray:
    """The steps' rewards to learn from, plus what hooks have added to RLlib's `rewards`."""
    added = rewards - np.array([step.own_reward for step in steps], rewards.dtype)
    return added + np.array([step.reward for step in steps], rewards.dtype)


def masks_of(steps: Sequence[AgentStep]) -> np.ndarray | None:
    """A row of flags for each step, or None if no step has a mask."""
    example = next((step.mask for step in steps if step.mask is not None), None)
    if example is None:
        return None
    return np.array([np.ones_like(example) if each.mask is None else each.mask for each in steps])
