"""The kinds of layer, with their shapes and initial weights. Kernels are laid out as in Keras."""

import math
from dataclasses import dataclass

import numpy as np

Weights = tuple[np.ndarray, ...]


@dataclass(frozen=True, eq=False)
class Dense:
    inputs: int
    outputs: int
    activation: str = "linear"
    gain: float = 1.0

    @property
    def weight_count(self) -> int:
        return (self.inputs + 1) * self.outputs

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        """A kernel whose random columns have the norm `gain` (RLlib's `normc`), and a bias."""
        kernel = rng.standard_normal((self.inputs, self.outputs), np.float32)
        kernel *= self.gain / np.linalg.norm(kernel, axis=0)
        return kernel, np.zeros(self.outputs, np.float32)


@dataclass(frozen=True, eq=False)
class Conv:
    """A square 2D convolution. `inputs` and `outputs` count channels."""

    inputs: int
    input_sides: tuple[int, ...]
    outputs: int
    kernel: int
    stride: int
    activation: str

    @property
    def padding(self) -> int:
        return self.kernel // 2

    @property
    def output_sides(self) -> tuple[int, ...]:
        reach = 2 * self.padding - self.kernel
        return tuple((side + reach) // self.stride + 1 for side in self.input_sides)

    @property
    def weight_count(self) -> int:
        return (self.inputs * self.kernel**2 + 1) * self.outputs

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        kernel = _glorot_uniform((self.kernel, self.kernel, self.inputs, self.outputs), rng)
        return kernel, np.zeros(self.outputs, np.float32)


@dataclass(frozen=True, eq=False)
class Lstm:
    """Both frameworks order the gates input, forget, cell, output."""

    inputs: int
    outputs: int

    @property
    def weight_count(self) -> int:
        return (self.inputs + self.outputs + 1) * 4 * self.outputs

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        """An input kernel, an orthogonal recurrent kernel, and a bias of 1 on the forget gate."""
        size = self.outputs
        kernel = _glorot_uniform((self.inputs, 4 * size), rng)
        q, r = np.linalg.qr(rng.standard_normal((4 * size, size), np.float32))
        recurrent = np.ascontiguousarray((q * np.sign(np.diag(r))).T)
        return kernel, recurrent, np.repeat(np.array([0, 1, 0, 0], np.float32), size)


Layer = Dense | Conv | Lstm


def _glorot_uniform(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    limit = math.sqrt(6 / (math.prod(shape[:-2]) * sum(shape[-2:])))
    return rng.uniform(-limit, limit, shape).astype(np.float32)
