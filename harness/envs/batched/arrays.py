"""A batched environment's values: NumPy's arrays or PyTorch's tensors, nested as a space is."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np


def is_tensor(value: Any) -> bool:
    return hasattr(value, "new_tensor")


def mapped(function: Callable[..., Any], nested: Any, *others: Any) -> Any:
    if isinstance(nested, Mapping):
        return {k: mapped(function, v, *(each[k] for each in others)) for k, v in nested.items()}
    if isinstance(nested, tuple):
        return tuple(mapped(function, *each) for each in zip(nested, *others, strict=True))
    return function(nested, *others)


def leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, Mapping | tuple):
        for each in nested.values() if isinstance(nested, Mapping) else nested:
            yield from leaves(each)
    else:
        yield nested


def on_host(nested: Any) -> Any:
    """As NumPy's arrays, which may share the environment's memory."""
    return mapped(lambda x: x.detach().cpu().numpy() if is_tensor(x) else np.asarray(x), nested)


def copied(nested: Any) -> Any:
    return mapped(lambda x: x.clone() if is_tensor(x) else np.array(x), nested)


def differ(first: Any, second: Any) -> bool:
    pairs = zip(leaves(on_host(first)), leaves(on_host(second)), strict=True)
    return not all(np.array_equal(*pair) for pair in pairs)


def with_rows(nested: Any, final: Any, ended: Any) -> Any:
    """A copy in which the worlds that have `ended` have their rows of `final`.

    That has arrays as `nested` has, or a value for each world, or either for only those worlds.
    """

    def like(rows: Any, given: Any) -> Any:
        if is_tensor(rows):
            return given if is_tensor(given) else rows.new_tensor(given)
        return on_host(given)

    def merged(rows: Any, given: Any) -> Any:
        given, flags = like(rows, given), like(rows, ended) != 0
        if len(given) != len(rows):
            rows = copied(rows)
            rows[flags] = given
            return rows
        flags = flags.reshape(-1, *[1] * (rows.ndim - 1))  # Indexing would wait for a GPU.
        return given.where(flags, rows) if is_tensor(rows) else np.where(flags, given, rows)

    def put(world: int, rows: Any, row: Any) -> None:
        rows[world] = like(rows, row)

    if not (isinstance(final, list) or getattr(final, "dtype", None) == np.object_):
        return mapped(merged, mapped(lambda x: like(x, x), nested), final)
    result = copied(nested)
    for number, world in enumerate(np.flatnonzero(on_host(ended)).tolist()):
        mapped(partial(put, world), result, final[world if len(final) == len(ended) else number])
    return result
