"""A batched environment's values: NumPy's arrays or PyTorch's tensors, nested as a space is."""

from collections.abc import Callable, Iterator, Mapping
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
