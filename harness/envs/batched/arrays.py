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


def with_rows(nested: Any, final: Any, worlds: np.ndarray, count: int) -> Any:
    """A copy in which those of the `count` worlds have their rows of `final`.

    That has arrays as `nested` has, or a value for each world, or either for only those worlds.
    """
    result = copied(nested)

    def put(where: Any, rows: Any, given: Any) -> None:
        rows[where] = rows.new_tensor(given) if is_tensor(rows) and not is_tensor(given) else given

    def own(given: Any) -> Any:
        return given[worlds.tolist()] if len(given) == count else given

    if isinstance(final, list) or getattr(final, "dtype", None) == np.object_:
        for number, world in enumerate(worlds.tolist()):
            mapped(partial(put, world), result, final[world if len(final) == count else number])
    else:
        mapped(lambda rows, given: put(worlds.tolist(), rows, own(given)), result, final)
    return result
