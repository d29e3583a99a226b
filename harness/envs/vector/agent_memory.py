"""What is remembered of an agent between its time steps. Each must see all of its policy's."""

from collections.abc import Callable

import numpy as np

from harness.envs.adapters import Agent
from harness.envs.vector.batch import EnvBatch
from harness.envs.vector.timestep import FIRST, TimeSteps, slots_needed, with_capacity
from harness.spaces.observations import FrameStack


class AgentIndex:
    """Numbers each time step's agent. Call it before the environments take another step."""

    def __init__(self, policy: str, env_batch: EnvBatch, index_of: Callable[[Agent], int]) -> None:
        self._policy, self._env_batch, self._index_of = policy, env_batch, index_of
        self._by_slot = np.zeros(0, np.int64)

    def __call__(self, timesteps: TimeSteps) -> np.ndarray:
        self._by_slot = with_capacity(self._by_slot, slots_needed(timesteps.slots))
        indices = self._by_slot[timesteps.slots]
        for row in (timesteps.step_types == FIRST).nonzero()[0].tolist():
            slot = int(timesteps.slots[row])
            agent = self._env_batch.agent_at(self._policy, slot)
            indices[row] = self._by_slot[slot] = self._index(agent, int(timesteps.envs[row]))
        return indices

    def _index(self, agent: Agent, env: int) -> int:
        return self._index_of(agent)


class FrameHistory:
    """`env.frame_stack`: each agent's latest observations. Its first one fills its stack."""

    def __init__(self, stack: FrameStack, is_kept: np.ndarray, dtype: type) -> None:
        """`is_kept` marks the columns of a frame that it gets: the floats, or the bytes."""
        self._by_slot = np.zeros((0, stack.count, is_kept.sum()), dtype)
        side_by_side = np.tile(is_kept, stack.count)
        self._columns = (side_by_side.cumsum() - 1)[stack.columns[side_by_side[stack.columns]]]

    def add(self, timesteps: TimeSteps, rows: np.ndarray) -> np.ndarray:
        slots, newest = timesteps.slots, rows[:, None]
        self._by_slot = with_capacity(self._by_slot, slots_needed(slots))
        frames = np.concatenate([self._by_slot[slots, 1:], newest], axis=1)
        is_first = timesteps.step_types == FIRST
        frames[is_first] = newest[is_first]
        # A slot may be named twice: by an agent that ends, and by one that begins.
        self._by_slot[slots] = frames
        self._by_slot[slots[is_first]] = frames[is_first]
        return frames.reshape(len(frames), frames[0].size).take(self._columns, axis=1)
