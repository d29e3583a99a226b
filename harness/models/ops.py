"""The array operations in which a computation is written once, for several libraries to run."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

Array = Any
"""A float32 array of one library, which also has +, -, * and /, with arrays and with numbers."""


class Ops(Protocol):
    """PyTorch, TensorFlow and an ONNX graph each implement these."""

    def exp(self, x: Array) -> Array: ...

    def log(self, x: Array) -> Array: ...

    def sqrt(self, x: Array) -> Array: ...

    def tanh(self, x: Array) -> Array: ...

    def sigmoid(self, x: Array) -> Array: ...

    def relu(self, x: Array) -> Array: ...

    def elu(self, x: Array) -> Array: ...

    def log_softmax(self, x: Array) -> Array:
        """Over the last axis."""

    def minimum(self, a: Array, b: Array) -> Array: ...

    def clip(self, x: Array, low: float, high: float) -> Array: ...

    def greater(self, x: Array, limit: float) -> Array:
        """1 where it is, and 0 elsewhere."""

    def one_hot(self, x: Array, size: int) -> Array:
        """The last axis of `x` has one whole number."""

    def sum(self, x: Array, axis: int) -> Array:
        """It keeps the axis."""

    def matmul(self, a: Array, b: Array, transpose_b: bool = False) -> Array:
        """A product for each index of the first of three axes."""

    def reshape(self, x: Array, shape: Sequence[int]) -> Array: ...

    def split(self, x: Array, sizes: Sequence[int] | int, axis: int) -> Sequence[Array]:
        """Into parts of those sizes, or into so many equal ones."""

    def concat(self, parts: Sequence[Array], axis: int) -> Array: ...

    def gradient(
        self, function: Callable[[Array], tuple[Array, Array]], x: Array
    ) -> tuple[Array, Array]:
        """The gradient of the sum of the function's first result, and its second result."""
