"""`env.frame_stack`: each agent's latest observations."""

import numpy as np

from harness.envs.vector.timestep import FIRST, TimeSteps, with_capacity
from harness.spaces.frames import FrameStack


class FrameHistory:
    """It must see all of one policy's time steps. An agent's first observation fills its stack."""

    def __init__(self, stack: FrameStack) -> None:
        self._stack = stack
        self._by_slot = np.zeros((0, stack.count, stack.frame.size), np.float32)

    def __call__(self, timesteps: TimeSteps) -> np.ndarray:
        slots, newest = timesteps.slots, timesteps.observations[:, None]
        self._by_slot = with_capacity(self._by_slot, slots.max() + 1)
        frames = np.concatenate([self._by_slot[slots, 1:], newest], axis=1)
        is_first = timesteps.step_types == FIRST
        frames[is_first] = newest[is_first]
        # A slot may be named twice: by an agent that ends, and by one that begins.
        self._by_slot[slots] = frames
        self._by_slot[slots[is_first]] = frames[is_first]
        return self._stack.join(frames)
