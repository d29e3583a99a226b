"""Records a computation and its gradient as an ONNX graph.

ONNX Runtime has no gradients of its own, so each operation here gives the rule for its own. A
convolution has none: networks with those learn in a framework.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial, partialmethod
from itertools import zip_longest
from typing import Any

import numpy as np

from harness.models import recurrent
from harness.models.layers import Conv
from harness.models.onnx.protos import CONTRIB, FLOAT, Message, attribute, tensor

Shape = tuple[int | None, ...]
"""None is a size that changes between runs."""
_ANY_SIZE = 2**31 - 1


@dataclass(eq=False)
class Value:
    graph: "Graph"
    name: str
    shape: Shape
    is_float: bool = True

    def __getitem__(self, index: tuple[Any, slice]) -> "Value":
        """`x[..., start:stop]`, which has no gradient."""
        return self.graph.columns(self, *index[1].indices(self.shape[-1] or 0)[:2])

    def _arithmetic(self, method: str, other: "Value | float", *, flip: bool = False) -> "Value":
        pair = self, other if isinstance(other, Value) else self.graph.number(other, self)
        result: Value = getattr(self.graph, method)(*(pair[::-1] if flip else pair))
        return result

    __add__ = __radd__ = partialmethod(_arithmetic, "add")
    __mul__ = __rmul__ = partialmethod(_arithmetic, "multiply")
    __sub__ = partialmethod(_arithmetic, "subtract")
    __rsub__ = partialmethod(_arithmetic, "subtract", flip=True)
    __truediv__ = partialmethod(_arithmetic, "divide")
    __rtruediv__ = partialmethod(_arithmetic, "divide", flip=True)

    def __neg__(self) -> "Value":
        return self * -1.0


Rule = Callable[..., Value]
"""From the gradients of an operation's outputs to that of one input.

A gradient that is the same along an axis may have size 1 there.
"""


class Graph:
    """An implementation of Ops."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Message] = {}
        self._constants: dict[Any, Message] = {}
        self._tape: list[tuple[Sequence[Value], Value, Rule]] = []
        self._watched: set[Value] = set()
        """What depends on the argument of `gradient`."""

    def model(self, outputs: Sequence[str], inputs: Collection[str]) -> tuple[Message, list[str]]:
        """The nodes and constants that those outputs need, and which of the inputs."""
        needed, nodes = set(outputs), []
        for node in reversed(self._nodes.values()):
            if needed.intersection(node["output"]):
                needed.update(node["input"])
                nodes.append(node)
        constants = [each for each in self._constants.values() if each["name"] in needed]
        model = {"name": "policy", "node": nodes[::-1], "initializer": constants}
        return model, [name for name in inputs if name in needed]

    def name(self, x: Value, name: str) -> None:
        node = {"op_type": "Identity", "domain": "", "input": [x.name], "output": [name]}
        self._nodes[("Identity", name)] = node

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
        return self._unary("Tanh", x, lambda g, y: g - g * y * y)

    def sigmoid(self, x: Value) -> Value:
        return self._unary("Sigmoid", x, lambda g, y: g * y * (1 - y))

    def relu(self, x: Value) -> Value:
        return self._unary("Relu", x, lambda g, y: g * self.greater(y, 0))

    def elu(self, x: Value) -> Value:
        return self._unary("Elu", x, lambda g, y: g * (self.clip(y, -1, 0) + 1))

    def softmax(self, x: Value) -> Value:
        return self._unary("Softmax", x, lambda g, y: y * (g - self.sum(g * y, -1)))

    def log_softmax(self, x: Value) -> Value:
        def rule(g: Value, y: Value) -> Value:
            return g - self.exp(y) * self.sum(self._expanded(g, y), -1)

        return self._unary("LogSoftmax", x, rule)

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
        return self._flags("Equal", x, self.constant(np.arange(size, dtype=np.float32)))

    def cast(self, x: Value, dtype: str = "float32") -> Value:
        return x if x.is_float else self._node("Cast", (x,), x.shape, to=FLOAT)

    def sum(self, x: Value, axis: int) -> Value:
        if len(x.shape) == 3 and axis == 1 and x.shape[1] is None and x.shape[2] != 1:
            y = self._product(self._row_of_ones(x), x)  # It is several times as fast.
        else:
            y = self._node("ReduceSum", (x, self._sizes([axis])), _resized(x.shape, axis, 1))
        self._record([y], x, lambda g: g)
        return y

    def matmul(self, a: Value, b: Value, bias: Value | None = None) -> Value:
        y = self._product(a, b)
        self._record_whole([y], a, lambda g: self._product(g, b, transpose_b=True))
        self._record_whole([y], b, lambda g: self._product(a, g, transpose_a=True))
        return y + bias if bias else y

    def transpose(self, x: Value) -> Value:
        y = self._permuted(x, [0, 2, 1])
        self._record_whole([y], x, self.transpose)
        return y

    def columns(self, x: Value, start: int, stop: int) -> Value:
        if stop - start == x.shape[-1]:
            return x
        bounds = (self._sizes([each]) for each in (start, stop, -1))
        return self._node("Slice", (x, *bounds), _resized(x.shape, -1, stop - start))

    def pad(self, x: Value, before: int, after: int) -> Value:
        if not (before or after):
            return x
        stop = before + (x.shape[-1] or 0)
        sizes = self._sizes([0, 0, before, 0, 0, after])
        y = self._node("Pad", (x, sizes), _resized(x.shape, -1, stop + after))
        self._record_whole([y], x, lambda g: self.columns(g, before, stop))
        return y

    def conv(self, layer: Conv, images: Value, kernel: Value, bias: Value) -> Value:
        inputs = self._permuted(images, [0, 3, 1, 2]), self._permuted(kernel, [3, 2, 0, 1]), bias
        options = {"strides": [layer.stride] * 2, "pads": [layer.padding] * 4}
        y = self._node("Conv", inputs, (None, layer.outputs, *layer.output_sides), **options)
        return self._permuted(y, [0, 2, 3, 1])

    recurrent = recurrent.unrolled

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        y = self._node(
            "Reshape", (x, self._sizes(shape)), tuple(n if n > 0 else None for n in shape)
        )
        self._record_whole([y], x, lambda g: self.reshape(g, [n or -1 for n in x.shape]))
        return y

    def split(self, x: Value, sizes: Sequence[int] | int, axis: int) -> list[Value]:
        if isinstance(sizes, int):
            size = x.shape[axis]
            lengths, inputs = [size and size // sizes] * sizes, [x]
        else:
            lengths, inputs = list(sizes), [x, self._sizes(sizes)]
        if len(lengths) == 1:
            return [x]
        parts = self._add_node(
            "Split", inputs, [_resized(x.shape, axis, n) for n in lengths], axis=axis
        )
        self._record_whole(parts, x, lambda *gradients: self.concat(gradients, axis))
        return parts

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        """Where the sizes on that axis change between runs, they must be equal."""
        if len(parts) == 1:
            return parts[0]
        sizes = [each.shape[axis] or 0 for each in parts]
        y = self._node(
            "Concat", parts, _resized(parts[0].shape, axis, sum(sizes) or None), axis=axis
        )

        def rule(index: int, g: Value) -> Value:
            return self.split(g, sizes if all(sizes) else len(parts), axis)[index]

        for index, part in enumerate(parts):
            self._record_whole([y], part, partial(rule, index))
        return y

    def _unary(self, kind: str, x: Value, rule: Callable[[Value, Value], Value]) -> Value:
        y: Value = self._elementwise(kind, (x,), lambda g: rule(g, y))
        return y

    def _elementwise(self, kind: str, inputs: Sequence[Value], *rules: Rule) -> Value:
        axes = zip_longest(*(each.shape[::-1] for each in inputs), fillvalue=1)
        shape = [next((size for size in sizes if size != 1), 1) for sizes in axes]
        y = self._node(kind, inputs, tuple(shape[::-1]))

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
        flags = self._elementwise(comparison, (a, b))
        return self._node("Cast", (flags,), flags.shape, to=FLOAT)

    def _expanded(self, x: Value, like: Value) -> Value:
        if not any(ours == 1 != theirs for ours, theirs in zip(x.shape, like.shape, strict=True)):
            return x
        return self._node("Expand", (x, self._node("Shape", (like,), ())), like.shape)

    def _row_of_ones(self, x: Value) -> Value:
        """For each matrix in `x`, with a number for each of its rows."""
        sizes = self._node("Gather", (self._node("Shape", (x,), ()), self._sizes([0, 0, 1])), ())
        sizes = self._node("Min", (sizes, self._sizes([_ANY_SIZE, 1, _ANY_SIZE])), ())
        one = np.ones(1, np.float32)
        return self._node("ConstantOfShape", (sizes,), (x.shape[0], 1, x.shape[1]), value=one)

    def _product(
        self, a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False
    ) -> Value:
        shape = a.shape[0], a.shape[1 + transpose_a], b.shape[2 - transpose_b]
        if not (transpose_a or transpose_b):  # An export has only these.
            return self._node("MatMul", (a, b), shape)
        options = {"transA": int(transpose_a), "transB": int(transpose_b), "domain": CONTRIB}
        return self._node("FusedMatMul", (a, b), shape, **options)

    def _permuted(self, x: Value, axes: list[int]) -> Value:
        return self._node("Transpose", (x,), tuple(x.shape[axis] for axis in axes), perm=axes)

    def _record(self, outputs: Sequence[Value], source: Value, rule: Rule) -> None:
        if source in self._watched:
            self._watched.update(outputs)
            self._tape.append((outputs, source, rule))

    def _record_whole(self, outputs: Sequence[Value], source: Value, rule: Rule) -> None:
        """For a rule that needs gradients of the outputs' full shapes."""
        self._record(outputs, source, lambda *each: rule(*map(self._expanded, each, outputs)))

    def _sizes(self, sizes: Sequence[int]) -> Value:
        return self.constant(np.array(sizes, np.int64))

    def constant(self, array: np.ndarray) -> Value:
        key = array.tobytes(), array.dtype, array.shape
        if key not in self._constants:
            self._constants[key] = tensor(array, f"constant {len(self._constants)}")
        return Value(self, self._constants[key]["name"], array.shape)

    def _node(self, kind: str, inputs: Sequence[Value], shape: Shape, **options: Any) -> Value:
        return self._add_node(kind, inputs, [shape], **options)[0]

    def _add_node(
        self, kind: str, inputs: Sequence[Value], shapes: Sequence[Shape], **options: Any
    ) -> list[Value]:
        """The same operation on the same inputs is done once."""
        sources = [each.name for each in inputs]
        if (key := (kind, len(shapes), str(options), *sources)) not in self._nodes:
            names = [f"{len(self._nodes)}:{index}" for index in range(len(shapes))]
            domain = options.pop("domain", "")
            self._nodes[key] = {
                "op_type": kind,
                "domain": domain,
                "input": sources,
                "output": names,
            }
            self._nodes[key]["attribute"] = [attribute(*each) for each in options.items()]
        return [Value(self, *each) for each in zip(self._nodes[key]["output"], shapes, strict=True)]


def _resized(shape: Shape, axis: int, size: int | None) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)
