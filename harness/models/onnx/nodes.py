"""The nodes of an ONNX graph, each in the form that ONNX Runtime runs fastest.

It pays for each row of a broadcast or a sum, and pads a product's columns to 16. So a matrix with
many short rows is computed as its transpose, and so is what follows from it. A `Transpose` that no
other node reads is left out of the model.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partialmethod
from itertools import zip_longest
from typing import Any

import numpy as np

from harness.models.onnx.protos import CONTRIB, Message, attribute, tensor

Shape = tuple[int | None, ...]
"""None is a size that changes between runs."""
_ANY_SIZE = 2**31 - 1
_SHORT_ROW, _NARROW_PRODUCT = 32, 16


@dataclass(eq=False)
class Value:
    graph: Any
    name: str
    shape: Shape
    is_float: bool = True
    transpose: "Value | None" = None
    """What was computed, if this is only that with its last two axes swapped."""

    @property
    def is_by_column(self) -> bool:
        """Whether it has many rows, and is computed as its transpose."""
        return bool(self.transpose) and self.shape[1] is None and self.shape[2] != 1

    def __getitem__(self, index: tuple[Any, slice]) -> "Value":
        """`x[..., start:stop]`, which has no gradient."""
        result: Value = self.graph.columns(self, *index[1].indices(self.shape[-1] or 0)[:2])
        return result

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


class Nodes:
    def __init__(self, *, has_many_rows: bool = False) -> None:
        """Without many rows, it makes the fewest nodes, and only of standard operators."""
        self._has_many_rows = has_many_rows
        self._nodes: dict[tuple[Any, ...], Message] = {}
        self._constants: dict[Any, Message] = {}
        self._before_reshape: dict[str, Value] = {}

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

    def constant(self, array: np.ndarray) -> Value:
        key = array.tobytes(), array.dtype, array.shape
        if key not in self._constants:
            self._constants[key] = tensor(array, f"constant {len(self._constants)}")
        return Value(self, self._constants[key]["name"], array.shape)

    def _mapped(self, kind: str, inputs: Sequence[Value], **options: Any) -> Value:
        """An operation on each number, which broadcasts."""
        axes = zip_longest(*(each.shape[::-1] for each in inputs), fillvalue=1)
        shape = tuple(next((size for size in sizes if size != 1), 1) for sizes in axes)[::-1]
        is_broadcast = any(each.shape[1:].count(1) == 1 for each in inputs)
        if any(x.is_by_column for x in inputs) or (is_broadcast and self._has_short_rows(shape)):
            swapped = list(map(self._swapped, inputs))
            return self._swapped(self._node(kind, swapped, _swap(shape), **options))
        return self._node(kind, inputs, shape, **options)

    def _softmax(self, x: Value, *, is_log: bool) -> Value:
        if not self._has_short_rows(x.shape):
            return self._node("LogSoftmax" if is_log else "Softmax", (x,), x.shape)
        x = self._swapped(x)
        largest = self._node("ReduceMax", (x,), resized(x.shape, 1, 1), axes=[1])
        powers = self._mapped("Exp", (x := self._mapped("Sub", (x, largest)),))
        total = self._sum(powers, 1)
        if is_log:
            return self._swapped(self._mapped("Sub", (x, self._mapped("Log", (total,)))))
        return self._swapped(self._mapped("Div", (powers, total)))

    def _sum(self, x: Value, axis: int) -> Value:
        axis %= len(x.shape)
        if x.shape[axis] == 1:
            return replace(x)
        if x.is_by_column:
            return self._swapped(self._sum(self._swapped(x), _swap((0, 1, 2))[axis]))
        shape = resized(x.shape, axis, 1)
        # A product with ones is several times as fast.
        if self._has_many_rows and len(shape) == 3 and shape[0]:
            if axis == 1 and shape[2] != 1:
                return self._node("MatMul", (self._row_of_ones(x), x), shape)
            if axis == 2 and (size := x.shape[2]) and shape[1] != 1:
                ones = self.constant(np.ones((size, 1), np.float32))
                return self._node("MatMul", (x, ones), shape)
        return self._node("ReduceSum", (x, self._sizes([axis])), shape)

    def _row_of_ones(self, x: Value) -> Value:
        """With a number for each row of the matrices in `x`."""
        if size := x.shape[1]:
            return self.constant(np.ones((1, size), np.float32))
        sizes = self._node("Shape", (x,), (), end=2)
        sizes = self._node("Min", (sizes, self._sizes([1, _ANY_SIZE])), ())
        return self._node("ConstantOfShape", (sizes,), (1, None), value=np.ones(1, np.float32))

    def _product(
        self, a: Value, b: Value, bias: Value | None = None, *, by_column: bool = False
    ) -> Value:
        (count, rows, inner), columns = a.shape, b.shape[2] or _ANY_SIZE
        # Where a product sums over the rows, one side must be read across them: the narrower.
        is_narrow = columns < (rows or _ANY_SIZE) and (columns < _NARROW_PRODUCT or inner is None)
        if self._has_many_rows and (by_column or is_narrow):
            y = self._swapped(self._multiplied(self._swapped(b), self._swapped(a)))
        elif self._has_many_rows and bias and count == 1:
            matrices = [self._reshaped(each, each.shape[1:]) for each in (a, b, bias)]
            return self._reshaped(self._node("Gemm", matrices, (rows, columns)), (1, rows, columns))
        else:
            y = self._multiplied(a, b)
        return self._mapped("Add", (y, bias)) if bias else y

    def _multiplied(self, a: Value, b: Value) -> Value:
        shape = a.shape[0], a.shape[1], b.shape[2]
        # `transA` is slow. It pays only in place of a large Transpose, or of many small ones.
        left = a.transpose if None in (a.shape[0], a.shape[2]) and a.shape[1] != 1 else None
        right = b.transpose if 1 not in b.shape[1:] else None
        if not (left or right):
            return self._node("MatMul", (a, b), shape)
        options = {"transA": int(bool(left)), "transB": int(bool(right)), "domain": CONTRIB}
        return self._node("FusedMatMul", (left or a, right or b), shape, **options)

    def _split(self, x: Value, sizes: Sequence[int] | int, axis: int) -> list[Value]:
        if x.is_by_column:
            parts = self._split(self._swapped(x), sizes, _swap((0, 1, 2))[axis])
            return list(map(self._swapped, parts))
        if isinstance(sizes, int):
            size = x.shape[axis]
            lengths, inputs = [size and size // sizes] * sizes, [x]
        else:
            lengths, inputs = list(sizes), [x, self._sizes(sizes)]
        shapes = [resized(x.shape, axis, n) for n in lengths]
        return self._add_node("Split", inputs, shapes, axis=axis)

    def _concat(self, parts: Sequence[Value], axis: int) -> Value:
        if any(each.is_by_column for each in parts):
            swapped = list(map(self._swapped, parts))
            return self._swapped(self._concat(swapped, _swap((0, 1, 2))[axis]))
        size = sum(each.shape[axis] or 0 for each in parts) or None
        return self._node("Concat", parts, resized(parts[0].shape, axis, size), axis=axis)

    def _expanded(self, x: Value, like: Value) -> Value:
        if not any(ours == 1 != theirs for ours, theirs in zip(x.shape, like.shape, strict=True)):
            return x
        if like.is_by_column:
            return self._swapped(self._expanded(self._swapped(x), self._swapped(like)))
        return self._node("Expand", (x, self._node("Shape", (like,), ())), like.shape)

    def _reshaped(self, x: Value, shape: Shape) -> Value:
        x = self._before_reshape.get(x.name, x)
        if x.shape == shape:
            return replace(x)
        y = self._node("Reshape", (x, self._sizes([n or -1 for n in shape])), shape)
        self._before_reshape[y.name] = x
        return y

    def _swapped(self, x: Value) -> Value:
        """With its last two axes swapped."""
        if x.transpose:
            return replace(x.transpose)
        if set(x.shape[1:]) <= {1}:
            return replace(x)
        is_vector = 1 in x.shape[1:] and x.shape.count(None) < 2
        y = self._reshaped(x, _swap(x.shape)) if is_vector else self._permuted(x, [0, 2, 1])
        return replace(y, is_float=x.is_float, transpose=x if self._has_many_rows else None)

    def _permuted(self, x: Value, axes: list[int]) -> Value:
        return self._node("Transpose", (x,), tuple(x.shape[axis] for axis in axes), perm=axes)

    def _has_short_rows(self, shape: Shape) -> bool:
        is_tall = self._has_many_rows and len(shape) == 3 and shape[1] is None
        return is_tall and 1 < (shape[2] or 0) < _SHORT_ROW

    def _sizes(self, sizes: Sequence[int]) -> Value:
        return self.constant(np.array(sizes, np.int64))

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


def resized(shape: Shape, axis: int, size: int | None) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def _swap(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    return sizes[0], sizes[2], sizes[1]
