"""Reads a batched environment's infos: its numbers, and its action masks.

Beside a field `name`, Gymnasium marks the worlds that have it under `_name`.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from harness.envs.batched.arrays import is_tensor, mapped, on_host
from harness.spaces.masks import mask_in


def info_numbers(
    info: Any, counted: Any, ended: Any, convert: Callable[[Any], Any], prefix: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    """For each field with a number for each world: its name, the numbers, and which ones count.

    `counted` and `ended` have a flag for each world, and `convert` makes arrays of their kind.
    """
    if not isinstance(info, Mapping):
        return
    worlds, final = len(counted), info.get("final_info")
    for name, value in info.items():
        if str(name).startswith("_") or name == "final_obs":
            continue
        has = counted
        if _is_number_for_each(marks := info.get(f"_{name}"), worlds):
            has = has & (convert(marks).reshape(worlds) != 0)
        if name == "final_info":
            yield from info_numbers(value, has & ended, ended, convert, prefix)
            continue
        if isinstance(final, Mapping) and name in final:
            has = has & ~ended  # Theirs is from the reset.
        if _is_number_for_each(value, worlds):
            yield f"{prefix}{name}", convert(value).reshape(worlds), has
        else:
            yield from info_numbers(value, has, ended, convert, f"{prefix}{name}/")


def masks_in(observations: Any, info: Any, key: str) -> tuple[Any, np.ndarray | bool] | None:
    """One agent's masks on the host, and which worlds have one."""
    if (masks := mask_in(observations, None, key)) is not None:
        return on_host(masks), True
    if (masks := mask_in(None, info, key)) is None:
        return None
    parents, dot, name = key.rpartition(".")
    marks = mask_in(None, info, f"{parents}{dot}_{name}")
    return on_host(masks), True if marks is None else on_host(marks) != 0


def with_arrays_copied(infos: Any) -> Any:
    def copied(x: Any) -> Any:
        return x.clone() if is_tensor(x) else x.copy() if isinstance(x, np.ndarray) else x

    return mapped(copied, infos)


def _is_number_for_each(value: Any, worlds: int) -> bool:
    is_array = is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")
    return is_array and tuple(value.shape) in ((worlds,), (worlds, 1))
