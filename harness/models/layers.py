"""The kinds of layer, with their shapes and initial weights. Kernels are laid out as in Keras."""

import math
from dataclasses import dataclass

import numpy as np

Weights = tuple[np.ndarray, ...]
Shapes = dict[str, tuple[int, ...]]
HIDDEN_GAIN = math.sqrt(2)
"""The scale of a hidden layer's orthogonal weights."""


@dataclass(frozen=True, eq=False)
class Dense:
    inputs: int
    outputs: int
    gain: float = 1.0
    is_orthogonal: bool = False

    @property
    def shapes(self) -> Shapes:
        return {"kernel": (self.inputs, self.outputs), "bias": (self.outputs,)}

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
    def shapes(self) -> Shapes:
        return {"scale": (self.outputs,), "bias": (self.outputs,)}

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
    def shapes(self) -> Shapes:
        kernel = self.kernel, self.kernel, self.inputs, self.outputs
        return {"kernel": kernel, "bias": (self.outputs,)}

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        shape = self.shapes["kernel"]
        if self.is_orthogonal:
            kernel = HIDDEN_GAIN * _orthogonal(math.prod(shape[:3]), shape[3], rng).reshape(shape)
        else:
            kernel = _glorot_uniform(shape, rng)
        return kernel, np.zeros(self.outputs, np.float32)


@dataclass(frozen=True, eq=False)
class Lstm:
    """The gates are in the order input, forget, cell, output."""

    inputs: int
    outputs: int
    state_parts = "h", "c"

    @property
    def shapes(self) -> Shapes:
        gates = 4 * self.outputs
        return {
            "kernel": (self.inputs, gates),
            "recurrent": (self.outputs, gates),
            "bias": (gates,),
        }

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
    state_parts = ("h",)

    @property
    def shapes(self) -> Shapes:
        gates = 3 * self.outputs
        return {
            "kernel": (self.inputs, gates),
            "recurrent": (self.outputs, gates),
            "bias": (2, gates),
        }

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        """An input kernel, an orthogonal recurrent kernel, and a bias for each of the two."""
        size = self.outputs
        kernel = _glorot_uniform((self.inputs, 3 * size), rng)
        return kernel, _orthogonal(size, 3 * size, rng), np.zeros((2, 3 * size), np.float32)


@dataclass(frozen=True, eq=False)
class LogStd:
    """Log standard deviations that are learned as biases."""

    outputs: int
    is_orthogonal: bool = False

    @property
    def shapes(self) -> Shapes:
        return {"bias": (self.outputs,)}

    def initial_weights(self, rng: np.random.Generator) -> Weights:
        """With a deviation of 1, a third of the actions would be clipped to their bounds."""
        return (np.full(self.outputs, -0.5 if self.is_orthogonal else 0, np.float32),)


Layer = Dense | LayerNorm | Conv | Lstm | Gru | LogStd


def _orthogonal(rows: int, columns: int, rng: np.random.Generator) -> np.ndarray:
    """A random matrix whose rows or columns, whichever are fewer, are orthonormal."""
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns)), np.float32))
    tall = q * np.sign(np.diag(r))
    return np.ascontiguousarray(tall.T if rows < columns else tall)


def _glorot_uniform(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    limit = math.sqrt(6 / (math.prod(shape[:-2]) * sum(shape[-2:])))
    return rng.uniform(-limit, limit, shape).astype(np.float32)
