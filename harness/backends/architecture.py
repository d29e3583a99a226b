"""The built-in network's shape, which both frameworks follow."""

from dataclasses import dataclass

import numpy as np

from harness.config import Model
from harness.envs.encoders import Image

HIDDEN_GAIN, HEAD_GAIN = 1.0, 0.01


@dataclass(frozen=True)
class Convolution:
    """Padded by half the kernel on each side."""

    channels: int
    kernel: int
    stride: int

    def side_after(self, side: int) -> int:
        return (side + 2 * (self.kernel // 2) - self.kernel) // self.stride + 1


def convolutions(model: Model, image: Image) -> list[Convolution]:
    """The user's filters, or else as many as bring the image down to 8 pixels a side or fewer."""
    if model.conv_filters:
        return [Convolution(*layer) for layer in model.conv_filters]
    side = max(image.sides)
    layers = [Convolution(16, 7, 4) if side >= 64 else Convolution(16, 3, 2)]
    while (side := layers[-1].side_after(side)) > 8:
        layers.append(Convolution(min(64, 2 * layers[-1].channels), 3, 2))
    return layers


def vector_spans(images: tuple[Image, ...], size: int) -> list[slice]:
    """The parts of a row that are no image."""
    edges = [0, *(edge for image in images for edge in (image.start, image.stop)), size]
    return [slice(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]


def dense_kernel(inputs: int, outputs: int, gain: float) -> np.ndarray:
    """Random weights whose columns have the length `gain`, from the seed that RLlib has set."""
    kernel = np.random.standard_normal((inputs, outputs))
    return (gain * kernel / np.linalg.norm(kernel, axis=0)).astype(np.float32)
