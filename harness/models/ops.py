"""The operations in which the network and its update are written once, and where they run.

PyTorch, TensorFlow and ONNX Runtime each implement both protocols.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from harness.models.layers import Conv, Gru, Lstm

Array = Any
"""An array of one library. It has +, -, * and /, `shape`, and slices of its last axis."""
Inputs = Mapping[str, Array]
Program = Callable[..., dict[str, Array]]
"""A function of Ops, Inputs, and options that are the same for many calls."""


class Ops(Protocol):
    def exp(self, x: Array) -> Array: ...

    def log(self, x: Array) -> Array: ...

    def sqrt(self, x: Array) -> Array: ...

    def tanh(self, x: Array) -> Array: ...

    def sigmoid(self, x: Array) -> Array: ...

    def relu(self, x: Array) -> Array: ...

    def elu(self, x: Array) -> Array: ...

    def softmax(self, x: Array) -> Array:
        """Over the last axis."""

    def log_softmax(self, x: Array) -> Array: ...

    def minimum(self, a: Array, b: Array) -> Array: ...

    def lerp(self, start: Array, end: Array, share: Array) -> Array:
        """That share of the way from `start` to `end`."""

    def clip(self, x: Array, low: float, high: float) -> Array: ...

    def greater(self, x: Array, limit: float) -> Array:
        """1 where it is, and 0 elsewhere."""

    def one_hot(self, x: Array, size: int) -> Array:
        """The last axis of `x` has one whole number."""

    def cast(self, x: Array, dtype: str = "float32") -> Array: ...

    def sum(self, x: Array, axis: int) -> Array:
        """It keeps the axis."""

    def matmul(self, a: Array, b: Array, bias: Array | None = None) -> Array:
        """A product for each index of the first of three axes."""

    def transpose(self, x: Array) -> Array:
        """Swap the last two of three axes."""

    def reshape(self, x: Array, shape: Sequence[int]) -> Array: ...

    def split(self, x: Array, sizes: Sequence[int] | int, axis: int) -> Sequence[Array]:
        """Into parts of those sizes, or into so many equal ones."""

    def concat(self, parts: Sequence[Array], axis: int) -> Array: ...

    def pad(self, x: Array, before: int, after: int) -> Array:
        """With zeros, on the last of three axes."""

    def conv(self, layer: Conv, images: Array, kernel: Array, bias: Array) -> Array:
        """The axes of the images are rows, height, width and channels."""

    def recurrent(
        self,
        layer: Lstm | Gru,
        weights: Sequence[Array],
        rows: Array,
        state: Sequence[Array],
        time_steps: int,
    ) -> tuple[Array, Sequence[Array]]:
        """As `recurrent.unrolled`, by the library's fastest way."""

    def gradient(
        self, function: Callable[[Array], tuple[Array, Array]], x: Array
    ) -> tuple[Array, Array]:
        """The gradient of the sum of the function's first result, and its second result."""


class Device(Protocol):
    """A library on a CPU or a GPU."""

    name: str
    """`cpu` or `gpu:0`."""

    def upload(self, array: np.ndarray) -> Array: ...

    def download(self, array: Array) -> np.ndarray: ...

    def run(self, program: Program, inputs: Inputs, *options: Hashable) -> dict[str, Array]:
        """It may be built again if an input's first or last size changes, but not for another."""
