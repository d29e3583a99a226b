"""The kinds of layer, with their shapes and initial weights. Kernels are laid out as in Keras."""

import math
from dataclasses import dataclass

import numpy as np

Weights = tuple[np.ndarray, ...]
HIDDEN_GAIN = math.sqrt(2)
"""The scale of a hidden layer's orthogonal weights."""


@dataclass(frozen=True, eq=False)
class Dense:
    inputs: int
    outputs: int
    gain: float = 1.0
    is_orthogonal: bool = False

    @property
    def weight_count(self) -> int:
        return (self.inputs + 1) * self.outputs

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        """A kernel and a bias. In RLlib's `normc`, each random column has the norm `gain`."""
        if self.is_orthogonal:
            kernel = self.gain * _orthogonal(self.inputs, self.outputs, rng)
        else:
            kernel = rng.standard_normal((self.inputs, self.outputs), np.float32)
            kernel *= self.gain / np.linalg.norm(kernel, axis=0)
        return kernel, np.zeros(self.outputs, np.float32)


@dataclass(frozen=True, eq=False)
class LayerNorm:
    outputs: int
    epsilon: float = 1e-5

    @property
    def weight_count(self) -> int:
        return 2 * self.outputs

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        """A scale and a bias."""
        return np.ones(self.outputs, np.float32), np.zeros(self.outputs, np.float32)


@dataclass(frozen=True, eq=False)
class Conv:
    """A square 2D convolution. `inputs` and `outputs` count channels."""

    inputs: int
    input_sides: tuple[int, ...]
    outputs: int
    kernel: int
    stride: int
    activation: str
    is_orthogonal: bool = False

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
        shape = self.kernel, self.kernel, self.inputs, self.outputs
        if self.is_orthogonal:
            kernel = HIDDEN_GAIN * _orthogonal(math.prod(shape[:3]), shape[3], rng).reshape(shape)
        else:
            kernel = _glorot_uniform(shape, rng)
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
        recurrent = _orthogonal(size, 4 * size, rng)
        return kernel, recurrent, np.repeat(np.array([0, 1, 0, 0], np.float32), size)


@dataclass(frozen=True, eq=False)
class Gru:
    """The gates are in Keras's order: update, reset, candidate."""

    inputs: int
    outputs: int

    @property
    def weight_count(self) -> int:
        return (self.inputs + self.outputs + 2) * 3 * self.outputs

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        """An input kernel, an orthogonal recurrent kernel, and a bias for each of the two."""
        size = self.outputs
        kernel = _glorot_uniform((self.inputs, 3 * size), rng)
        return kernel, _orthogonal(size, 3 * size, rng), np.zeros((2, 3 * size), np.float32)


Layer = Dense | LayerNorm | Conv | Lstm | Gru


def as_in_pytorch(layer: Layer, weights: Weights) -> Weights:
    """The same weights, as the parameters of PyTorch's layer."""
    if isinstance(layer, Conv):
        return weights[0].transpose(3, 2, 0, 1), weights[1]
    if isinstance(layer, Lstm):  # It has two biases, which it adds.
        weights = *weights, np.zeros_like(weights[2])
    if isinstance(layer, Gru):  # It has the reset gate before the update gate.
        order = np.arange(3 * layer.outputs).reshape(3, -1)[[1, 0, 2]].ravel()
        kernel, recurrent, biases = (array[:, order] for array in weights)
        weights = kernel, recurrent, *biases
    return tuple(array.T for array in weights)


def _orthogonal(rows: int, columns: int, rng: np.random.Generator) -> np.ndarray:
    """A random matrix whose rows or columns, whichever are fewer, are orthonormal."""
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns)), np.float32))
    tall = q * np.sign(np.diag(r))
    return np.ascontiguousarray(tall.T if rows < columns else tall)


def _glorot_uniform(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    limit = math.sqrt(6 / (math.prod(shape[:-2]) * sum(shape[-2:])))
    return rng.uniform(-limit, limit, shape).astype(np.float32)
