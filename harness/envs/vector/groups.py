"""Like policies that act as one. Their agents are batched together, under the first one's name."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from harness.envs.adapters import Agent
from harness.envs.layout import EnvLayout
from harness.envs.vector.agent_index import AgentIndex
from harness.envs.vector.timestep import MEMBER, EnvBatch, TimeSteps

Groups = Sequence[Sequence[str]]


def first_of_each(layout: EnvLayout, groups: Groups) -> dict[str, str]:
    """For each policy, the name that its time steps and actions go under."""
    alone = {name: name for name in layout.all_policies}
    return alone | {name: group[0] for group in groups for name in group}


class Group:
    def __init__(self, names: Sequence[str], layout: EnvLayout, env_batch: EnvBatch) -> None:
        self.names, numbers = names, {name: index for index, name in enumerate(names)}

        @lru_cache(10_000)
        def number_of(agent: Agent) -> int:
            return numbers[layout.mapping.policy_of(agent)]

        self._members = AgentIndex(names[0], env_batch, number_of)

    def numbered(self, timesteps: TimeSteps) -> TimeSteps:
        """With the column MEMBER. It must see all of the group's time steps."""
        return timesteps._replace(extras={**timesteps.extras, MEMBER: self._members(timesteps)})

    def split(self, timesteps: TimeSteps) -> dict[str, TimeSteps]:
        members = timesteps.extras[MEMBER]
        return {self.names[n]: timesteps.take(members == n) for n in np.unique(members).tolist()}
