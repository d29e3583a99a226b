"""`env.frame_stack`: the space of several observations, and how their rows become one row."""

from typing import Any

import numpy as np
from gymnasium import spaces

from harness.spaces.canonical import Repeated
from harness.spaces.encoders import compile_space
from harness.spaces.observations import ObservationCodec
from harness.spaces.structure import Space, children, like


class FrameStack:
    """Each field is stacked by itself, oldest first, and an image along its channels."""

    def __init__(self, frame: ObservationCodec, count: int, mask_key: str) -> None:
        self.frame, self.count, self._mask_path = frame, count, tuple(mask_key.split("."))
        side_by_side = np.arange(count * frame.size).reshape(count, frame.size)
        space, self.columns = self._stack(frame.space, side_by_side, ())
        """For each column of a stacked row, its index among the frames' rows side by side."""
        self.stacked = ObservationCodec(space, frame.encoding)

    def join(self, frames: np.ndarray) -> np.ndarray:
        """Stacked rows, from an array of agents by frames by columns."""
        return frames.reshape(len(frames), -1).take(self.columns, axis=1)

    def _stack(
        self, space: Space, columns: np.ndarray, path: tuple[str, ...]
    ) -> tuple[Space, np.ndarray]:
        if path == self._mask_path:
            return space, columns[-1]
        encoder: Any = compile_space(space, self.frame.encoding)
        if fields := children(space):
            parts = {
                key: self._stack(child, columns[:, encoder.spans[key]], (*path, str(key)))
                for key, child in fields.items()
            }
            stacked = like(space, [(key, child) for key, (child, _) in parts.items()])
            return stacked, np.concatenate([each for _, each in parts.values()])
        if not isinstance(space, spaces.Box):
            # The newest list goes first, as an action picks a neighbour from the first that fits.
            ordered = columns[::-1] if isinstance(space, Repeated) else columns
            return spaces.Tuple([space] * self.count), ordered.ravel()
        image = next(encoder.images(0), None)

        def arranged(frames: Any) -> np.ndarray:
            if image is None:
                return np.ravel(frames)
            planes = np.reshape(frames, (self.count, *image.shape))
            return np.concatenate(
                np.moveaxis(planes, 1, -1) if image.channels_first else planes, -1
            )

        low, high = (arranged([bound] * self.count) for bound in (space.low, space.high))
        return spaces.Box(low, high, low.shape, low.dtype.type), arranged(columns).ravel()
