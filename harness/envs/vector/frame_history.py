"""`env.frame_stack`: each agent's latest observations."""

import numpy as np

from harness.envs.vector.timestep import FIRST, TimeSteps, with_capacity
from harness.spaces.frames import FrameStack
from harness.spaces.pixels import PIXELS, PixelCodec


class FrameHistory:
    """It must see all of one policy's time steps. An agent's first observation fills its stack."""

    def __init__(self, stack: FrameStack, pixels: PixelCodec | None = None) -> None:
        """With `pixels`, the time steps have their images apart."""
        is_pixel = pixels.is_pixel if pixels else np.zeros(stack.frame.size, bool)
        self._floats = _History(stack, ~is_pixel, stack.frame.encoding.dtype)
        self._bytes = _History(stack, is_pixel, np.uint8) if pixels else None

    def __call__(self, timesteps: TimeSteps) -> TimeSteps:
        extras = dict(timesteps.extras)
        if self._bytes:
            extras[PIXELS] = self._bytes.add(timesteps, extras[PIXELS])
        rows = self._floats.add(timesteps, timesteps.observations)
        return timesteps._replace(observations=rows, extras=extras)


class _History:
    """Of some of a frame's columns."""

    def __init__(self, stack: FrameStack, is_ours: np.ndarray, dtype: type) -> None:
        self._by_slot = np.zeros((0, stack.count, is_ours.sum()), dtype)
        side_by_side = np.tile(is_ours, stack.count)
        self._columns = (side_by_side.cumsum() - 1)[stack.columns[side_by_side[stack.columns]]]

    def add(self, timesteps: TimeSteps, rows: np.ndarray) -> np.ndarray:
        slots, newest = timesteps.slots, rows[:, None]
        self._by_slot = with_capacity(self._by_slot, slots.max() + 1)
        frames = np.concatenate([self._by_slot[slots, 1:], newest], axis=1)
        is_first = timesteps.step_types == FIRST
        frames[is_first] = newest[is_first]
        # A slot may be named twice: by an agent that ends, and by one that begins.
        self._by_slot[slots] = frames
        self._by_slot[slots[is_first]] = frames[is_first]
        return frames.reshape(len(frames), frames[0].size).take(self._columns, axis=1)
