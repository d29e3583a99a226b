"""Walks nested spaces, and compares those that differ only in their bounds."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from harness.spaces.canonical import Repeated

Space = spaces.Space[Any]


def children(space: Space) -> dict[Any, Space]:
    """The fields of a Dict or Tuple. Any other space has none."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else {}


def leaf_spaces(space: Space, path: str = "") -> Iterator[tuple[str, Space]]:
    """Each space that holds no other, with its dotted path. A list's item is `name[]`."""
    if isinstance(space, Repeated):
        yield from leaf_spaces(space.child_space, f"{path}[]")
    elif fields := children(space):
        for key, child in fields.items():
            yield from leaf_spaces(child, _joined(path, key))
    else:
        yield path, space


def leaf_values(space: Space, value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The parts of a value by the paths of `leaf_spaces`. A list gives each item's."""
    if isinstance(space, Repeated):
        for item in value:
            yield from leaf_values(space.child_space, item, f"{path}[]")
    elif fields := children(space):
        for key, child in fields.items():
            yield from leaf_values(child, value[key], _joined(path, key))
    else:
        yield path, value


def enclosing(first: Space, second: Space) -> Space | None:
    """The space with the wider of each pair of bounds. None if they differ in more than bounds."""
    if isinstance(first, spaces.Box) and isinstance(second, spaces.Box):
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return None
        low, high = np.minimum(first.low, second.low), np.maximum(first.high, second.high)
        return spaces.Box(
            np.asarray(low), np.asarray(high), first.shape, np.asarray(low).dtype.type
        )
    if isinstance(first, Repeated) and isinstance(second, Repeated):
        item = enclosing(first.child_space, second.child_space)
        fits = first.max_len == second.max_len
        return Repeated(item, first.max_len) if item is not None and fits else None
    ours, theirs = children(first), children(second)
    is_same_kind = isinstance(first, spaces.Dict) == isinstance(second, spaces.Dict)
    if not (ours and is_same_kind and ours.keys() == theirs.keys()):
        return first if first == second else None
    fields = [
        (key, both) for key in ours if (both := enclosing(ours[key], theirs[key])) is not None
    ]
    return like(first, fields) if len(fields) == len(ours) else None


def like(container: Space, fields: list[tuple[Any, Space]]) -> Space:
    """A Dict or a Tuple, whichever `container` is, of other fields."""
    if isinstance(container, spaces.Dict):
        return spaces.Dict(fields)
    return spaces.Tuple(child for _, child in fields)


def _joined(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)
