"""Spaces as plain data: how YAML declares them, and how checkpoints store them."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from harness.errors import ConfigError
from harness.spaces.canonical import Repeated, SortedDict
from harness.spaces.structure import Space

MAX_NUMBERS = 10_000_000
_NONE = np.array(None)
_EXAMPLES = {
    "box": "{box: {shape: [4], low: -1, high: 1}}",
    "discrete": "{discrete: 3}",
    "multi_discrete": "{multi_discrete: [3, 2]}",
    "multi_binary": "{multi_binary: 4}",
    "dict": "{dict: {speed: {box: {shape: [1]}}}}",
    "tuple": "{tuple: [{discrete: 2}, {discrete: 3}]}",
    "repeated": "{repeated: {max_len: 8, item: {box: {shape: [2]}}}}",
}


def space_to_json(space: Space) -> dict[str, Any]:
    if isinstance(space, Repeated):
        return {"repeated": {"max_len": space.max_len, "item": space_to_json(space.child_space)}}
    if isinstance(space, spaces.Dict):
        pairs: list[Any] = [[key, space_to_json(child)] for key, child in space.spaces.items()]
        # JSON would turn a key such as 1 into text.
        return {"dict": dict(pairs) if all(isinstance(key, str) for key in space) else pairs}
    if isinstance(space, spaces.Tuple):
        return {"tuple": [space_to_json(child) for child in space.spaces]}
    if isinstance(space, spaces.Discrete):
        return {"discrete": {"n": int(space.n), "start": int(space.start)}}
    if isinstance(space, spaces.MultiDiscrete):
        counts = {"n": space.nvec.tolist(), "start": space.start.tolist()}
        return {"multi_discrete": counts | {"dtype": str(space.dtype)}}
    if isinstance(space, spaces.MultiBinary):
        return {"multi_binary": list(space.shape)}
    assert isinstance(space, spaces.Box), space
    bounds = {"low": _plain_bound(space.low), "high": _plain_bound(space.high)}
    return {"box": {"shape": list(space.shape), **bounds, "dtype": str(space.dtype)}}


class SpaceReader:
    """Stops at the part with which all that it has read holds too many numbers for memory."""

    def __init__(self, limit: int = MAX_NUMBERS) -> None:
        self._limit, self._numbers = limit, 0

    def read(self, spec: Any, setting: str, copies: int = 1) -> Space:
        """`setting` is the path that errors name. A row holds so many `copies` of the space."""
        if not isinstance(spec, dict) or len(spec) != 1 or not spec.keys() <= _EXAMPLES.keys():
            raise ConfigError(
                f"{setting} must hold one of {', '.join(_EXAMPLES)}, as in {_EXAMPLES['box']}."
            )
        ((kind, body),) = spec.items()
        try:
            return self._space_of(kind, body, f"{setting}.{kind}", copies)
        except (TypeError, ValueError, AssertionError, AttributeError, OverflowError) as error:
            detail = str(error).rpartition("() ")[2].replace("keyword argument", "key")
            raise ConfigError(
                f"{setting}.{kind}: {detail}. Write, for example: {_EXAMPLES[kind]}"
            ) from None

    def _space_of(self, kind: str, body: Any, setting: str, copies: int) -> Space:
        if kind == "dict":
            if not (fields := dict(body)):
                raise ValueError("it is empty")
            return SortedDict(
                {k: self.read(v, f"{setting}.{k}", copies) for k, v in fields.items()}
            )
        if kind == "tuple":
            if not isinstance(body, list) or not body:
                raise ValueError("it must be a list of spaces")
            return spaces.Tuple(self.read(v, f"{setting}.{i}", copies) for i, v in enumerate(body))
        if kind == "repeated":
            return self._repeated(setting, copies, **body)
        if kind == "box":
            space: Space = _box(**body)
        elif kind == "multi_binary":
            shape = _counts(body).ravel().tolist()
            space = spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
        else:
            choices = _discrete if kind == "discrete" else _multi_discrete
            space = choices(**body) if isinstance(body, dict) else choices(body)
        self._count(copies * int(spaces.flatdim(space)))
        return space

    def _repeated(self, setting: str, copies: int, /, max_len: Any, item: Any) -> Repeated:
        self._count(copies := copies * _counts(max_len).item())
        return Repeated(self.read(item, f"{setting}.item", copies), _counts(max_len).item())

    def _count(self, numbers: int) -> None:
        self._numbers += numbers
        if self._numbers > self._limit:
            raise ValueError(f"with it, the spaces hold over {self._limit:,} numbers")


def space_from_json(spec: Any, setting: str) -> Space:
    return SpaceReader().read(spec, setting)


def _counts(given: Any) -> np.ndarray:
    counts = np.array(given)
    if counts.dtype.kind != "i" or not counts.size or not (counts > 0).all():
        raise ValueError(f"{given!r:.40} is not made of whole numbers from 1 up")
    if counts.sum(dtype=np.float64) > MAX_NUMBERS:
        raise ValueError(f"it is larger than {MAX_NUMBERS:,}")
    return counts


def _discrete(n: Any, start: int = 0) -> Space:
    return spaces.Discrete(_counts(n).item(), start=start)


def _multi_discrete(n: Any, start: Any = None, dtype: Any = "int64") -> Space:
    return spaces.MultiDiscrete(np.atleast_1d(_counts(n)), dtype, start=start)


def _box(
    shape: Any = None, low: Any = None, high: Any = None, dtype: Any = "float32"
) -> spaces.Box:
    if shape is None:
        shape = np.shape(low) or np.shape(high) or None
    if shape is None:
        raise ValueError("it needs a shape")
    sides = tuple(_counts(shape).ravel().tolist()) if np.size(shape) else ()
    if math.prod(sides) > MAX_NUMBERS:
        raise ValueError(f"it holds over {MAX_NUMBERS:,} numbers")
    is_integer = np.dtype(dtype).kind in "iu"
    limits = (np.iinfo(dtype).min, np.iinfo(dtype).max) if is_integer else (-np.inf, np.inf)
    low, high = (
        np.broadcast_to(np.where(np.equal(bound, _NONE), limit, bound).astype(dtype), sides)
        for bound, limit in zip((low, high), limits, strict=True)
    )
    return spaces.Box(low, high, sides, dtype)


def _plain_bound(bound: np.ndarray) -> Any:
    """One number if all are the same, and None for infinity, which JSON lacks."""
    plain = np.where(np.isfinite(bound), bound.astype(object), _NONE)
    return plain.flat[0] if bound.size and (bound == bound.flat[0]).all() else plain.tolist()
