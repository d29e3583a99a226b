"""Numbers the agent of each time step, for inputs that have a place for each agent."""

from collections.abc import Callable

import numpy as np

from harness.envs.adapters import Agent
from harness.envs.vector.timestep import FIRST, EnvBatch, TimeSteps, with_capacity


class AgentIndex:
    """It must see all of one policy's time steps, before the environments take another step."""

    def __init__(self, policy: str, env_batch: EnvBatch, index_of: Callable[[Agent], int]) -> None:
        self._policy, self._env_batch, self._index_of = policy, env_batch, index_of
        self._by_slot = np.zeros(0, np.int64)

    def __call__(self, timesteps: TimeSteps) -> np.ndarray:
        self._by_slot = with_capacity(self._by_slot, timesteps.slots.max() + 1)
        indices = self._by_slot[timesteps.slots]
        for row in np.flatnonzero(timesteps.step_types == FIRST).tolist():
            slot = int(timesteps.slots[row])
            agent, _ = self._env_batch.agent_in_slot(self._policy, slot)
            indices[row] = self._by_slot[slot] = self._index(agent, int(timesteps.envs[row]))
        return indices

    def _index(self, agent: Agent, env: int) -> int:
        return self._index_of(agent)
