"""Records a computation and its gradient as an ONNX graph.

ONNX Runtime has no gradients of its own, so each operation here gives the rule for its own. A
convolution has none: networks with those learn in a framework.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from harness.models import recurrent
from harness.models.layers import Conv, Gru, Lstm
from harness.models.onnx.nodes import Nodes, Value, resized
from harness.models.onnx.protos import FLOAT

Rule = Callable[..., Value]
"""From the gradients of an operation's outputs to that of one input.

A gradient that is the same along an axis may have size 1 there.
"""


class Graph(Nodes):
    """An implementation of Ops."""

    def __init__(self, *, has_many_rows: bool = False) -> None:
        super().__init__(has_many_rows=has_many_rows)
        self._tape: list[tuple[Sequence[Value], Value, Rule]] = []
        self._watched: set[Value] = set()
        """What depends on the argument of `gradient`."""

    def gradient(
        self, function: Callable[[Value], tuple[Value, Value]], x: Value
    ) -> tuple[Value, Value]:
        self._watched = {x}
        total, other = function(x)
        tape, self._tape, self._watched = self._tape, [], set()
        gradients = {total: self.number(1.0, total)}
        for outputs, source, rule in reversed(tape):
            if any(each in gradients for each in outputs):
                part = rule(*(gradients.get(each) or each * 0.0 for each in outputs))
                gradients[source] = gradients[source] + part if source in gradients else part
        return self._expanded(gradients[x], x), other

    def number(self, number: float, beside: Value) -> Value:
        """It has as many axes as `beside`: ONNX Runtime is slow to broadcast a true scalar."""
        return self.constant(np.full([1] * len(beside.shape), number, np.float32))

    def add(self, a: Value, b: Value) -> Value:
        return self._elementwise("Add", (a, b), lambda g: g, lambda g: g)

    def subtract(self, a: Value, b: Value) -> Value:
        return self._elementwise("Sub", (a, b), lambda g: g, lambda g: -g)

    def multiply(self, a: Value, b: Value) -> Value:
        return self._elementwise("Mul", (a, b), lambda g: g * b, lambda g: g * a)

    def divide(self, a: Value, b: Value) -> Value:
        y: Value = self._elementwise("Div", (a, b), lambda g: g / b, lambda g: g * y / -b)
        return y

    def exp(self, x: Value) -> Value:
        return self._unary("Exp", x, lambda g, y: g * y)

    def log(self, x: Value) -> Value:
        return self._unary("Log", x, lambda g, y: g / x)

    def sqrt(self, x: Value) -> Value:
        return self._unary("Sqrt", x, lambda g, y: g * 0.5 / y)

    def tanh(self, x: Value) -> Value:
        return self._unary("Tanh", x, lambda g, y: g * (1 - y * y))

    def sigmoid(self, x: Value) -> Value:
        return self._unary("Sigmoid", x, lambda g, y: g * y * (1 - y))

    def relu(self, x: Value) -> Value:
        return self._unary("Relu", x, lambda g, y: g * self.greater(y, 0))

    def elu(self, x: Value) -> Value:
        return self._unary("Elu", x, lambda g, y: g * (self.clip(y, -1, 0) + 1))

    def softmax(self, x: Value) -> Value:
        y = self._softmax(x, is_log=False)
        self._record([y], x, lambda g: y * (g - self.sum(g * y, -1)))
        return y

    def log_softmax(self, x: Value) -> Value:
        y = self._softmax(x, is_log=True)
        self._record_whole([y], x, lambda g: g - self.exp(y) * self.sum(g, -1))
        return y

    def minimum(self, a: Value, b: Value) -> Value:
        is_b = self._flags("Greater", a, b)
        return self._elementwise("Min", (a, b), lambda g: g - g * is_b, lambda g: g * is_b)

    def lerp(self, start: Value, end: Value, share: Value) -> Value:
        return start + share * (end - start)

    def clip(self, x: Value, low: float, high: float) -> Value:
        bounds = (self.constant(np.array(each, np.float32)) for each in (low, high))
        y: Value = self._elementwise("Clip", (x, *bounds), lambda g: g * self._flags("Equal", x, y))
        return y

    def greater(self, x: Value, limit: float) -> Value:
        return self._flags("Greater", x, self.number(limit, x))

    def one_hot(self, x: Value, size: int) -> Value:
        options = np.arange(size, dtype=np.float32).reshape(*[1] * len(x.shape[1:]), size)
        return self._flags("Equal", x, self.constant(options))

    def cast(self, x: Value, dtype: str = "float32") -> Value:
        return x if x.is_float else self._mapped("Cast", (x,), to=FLOAT)

    def sum(self, x: Value, axis: int) -> Value:
        y = self._sum(x, axis)
        self._record([y], x, lambda g: g)
        return y

    def matmul(self, a: Value, b: Value, bias: Value | None = None) -> Value:
        y = self._product(a, b, bias, by_column=a.is_by_column)

        def rule(g: Value) -> Value:
            return self._product(g, self._swapped(b), by_column=a.is_by_column)

        self._record_whole([y], a, rule)
        self._record_whole([y], b, lambda g: self._product(self._swapped(a), g))
        if bias:
            self._record_whole([y], bias, lambda g: self._sum(g, 1))
        return y

    def transpose(self, x: Value) -> Value:
        y = self._swapped(x)
        self._record_whole([y], x, self.transpose)
        return y

    def columns(self, x: Value, start: int, stop: int) -> Value:
        if stop - start == x.shape[-1]:
            return x
        bounds = (self._sizes([each]) for each in (start, stop, -1))
        return self._node("Slice", (x, *bounds), resized(x.shape, -1, stop - start))

    def pad(self, x: Value, before: int, after: int) -> Value:
        if not (before or after):
            return x
        stop = before + (x.shape[-1] or 0)
        sizes = self._sizes([0, 0, before, 0, 0, after])
        y = self._node("Pad", (x, sizes), resized(x.shape, -1, stop + after))
        self._record_whole([y], x, lambda g: self.columns(g, before, stop))
        return y

    def conv(self, layer: Conv, images: Value, kernel: Value, bias: Value) -> Value:
        inputs = self._permuted(images, [0, 3, 1, 2]), self._permuted(kernel, [3, 2, 0, 1]), bias
        options = {"strides": [layer.stride] * 2, "pads": [layer.padding] * 4}
        y = self._node("Conv", inputs, (None, layer.outputs, *layer.output_sides), **options)
        return self._permuted(y, [0, 2, 3, 1])

    def recurrent(
        self,
        layer: Lstm | Gru,
        weights: Sequence[Value],
        rows: Value,
        state: Sequence[Value],
        time_steps: int,
    ) -> tuple[Value, Sequence[Value]]:
        """By column, each gate is one block of memory, and no product reads across rows."""
        by_column = self._swapped(replace(self._swapped(rows), transpose=None))
        self._record([by_column], rows, lambda g: replace(g, transpose=None))
        return recurrent.unrolled(self, layer, weights, by_column, state, time_steps)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        y = self._reshaped(x, tuple(n if n > 0 else None for n in shape))
        self._record_whole([y], x, lambda g: self._reshaped(g, x.shape))
        return y

    def split(self, x: Value, sizes: Sequence[int] | int, axis: int) -> list[Value]:
        if (sizes if isinstance(sizes, int) else len(sizes)) == 1:
            return [x]
        parts = self._split(x, sizes, axis)
        self._record_whole(parts, x, lambda *gradients: self._concat(gradients, axis))
        return parts

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        """Where the sizes on that axis change between runs, they must be equal."""
        if len(parts) == 1:
            return parts[0]
        y, sizes = self._concat(parts, axis), [each.shape[axis] or 0 for each in parts]

        def rule(index: int, g: Value) -> Value:
            return self._split(g, sizes if all(sizes) else len(parts), axis)[index]

        for index, part in enumerate(parts):
            self._record_whole([y], part, partial(rule, index))
        return y

    def _unary(self, kind: str, x: Value, rule: Callable[[Value, Value], Value]) -> Value:
        y: Value = self._elementwise(kind, (x,), lambda g: rule(g, y))
        return y

    def _elementwise(self, kind: str, inputs: Sequence[Value], *rules: Rule) -> Value:
        y = self._mapped(kind, inputs)

        def summed_where_broadcast(source: Value, rule: Rule, g: Value) -> Value:
            g = rule(g)
            for axis, size in enumerate(source.shape):
                if size == 1 != y.shape[axis]:
                    g = self.sum(self._expanded(g, y) if g.shape[axis] == 1 else g, axis)
            return g

        for source, rule in zip(inputs, rules, strict=False):
            self._record([y], source, partial(summed_where_broadcast, source, rule))
        return y

    def _flags(self, comparison: str, a: Value, b: Value) -> Value:
        return self._mapped("Cast", (self._mapped(comparison, (a, b)),), to=FLOAT)

    def _record(self, outputs: Sequence[Value], source: Value, rule: Rule) -> None:
        if source in self._watched:
            self._watched.update(outputs)
            self._tape.append((outputs, source, rule))

    def _record_whole(self, outputs: Sequence[Value], source: Value, rule: Rule) -> None:
        """For a rule that needs gradients of the outputs' full shapes."""
        self._record(outputs, source, lambda *each: rule(*map(self._expanded, each, outputs)))
