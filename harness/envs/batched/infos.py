"""Reads a batched environment's infos: its numbers, its action masks, and how episodes ended.

They are read as a dict of arrays. Beside a field `name`, Gymnasium marks the worlds that have it
under `_name`.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from harness.envs.batched.arrays import is_tensor, mapped, on_host
from harness.spaces.masks import mask_in

FINAL_OBSERVATIONS = ("final_obs", "final_observation", "terminal_observation")
"""The names of Gymnasium 1, of its earlier versions, and of `gym` and Stable-Baselines3."""
FINAL_STATE = "final_state"
_FINALS = (*FINAL_OBSERVATIONS, FINAL_STATE)
_TIME_LIMITS = ("TimeLimit.truncated", "time_outs")


def as_columns(info: Any, worlds: int) -> Any:
    """An info as a dict of arrays, though it is a list by world or has fields that are."""
    if _is_by_world(info, worlds):
        return _column(info)
    if not isinstance(info, Mapping):
        return info
    lists = (name for name in info if name not in _FINALS and _is_by_world(info[name], worlds))
    return {**info, **_columns({name: info[name] for name in lists}, marked=info)}


def _is_by_world(value: Any, worlds: int) -> bool:
    is_list = isinstance(value, list) or getattr(value, "dtype", None) == np.object_
    return is_list and len(value) == worlds


def _columns(fields: Mapping[Any, Sequence[Any]], marked: Container[Any] = ()) -> dict[Any, Any]:
    """Each field has a value for each world, or None."""
    columns = {}
    for name, values in fields.items():
        columns[name] = _objects(values) if name in _FINALS else _column(values)
        if f"_{name}" not in marked:
            columns[f"_{name}"] = np.array([each is not None for each in values])
    return columns


def _column(values: Sequence[Any]) -> Any:
    given = [each for each in values if each is not None]
    if all(isinstance(each, Mapping) for each in given):
        names = dict.fromkeys(name for each in given for name in each)
        return _columns({name: [(each or {}).get(name) for each in values] for name in names})
    are_numbers = all(isinstance(each, Real | np.bool_ | np.ndarray) for each in given)
    if are_numbers and len({np.shape(each) for each in given}) == 1:
        return np.array([given[0] if each is None else each for each in values])
    return _objects(values)


def _objects(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def of_world(value: Any, world: int) -> Any:
    """One world's part of an info, or of a field. A last step's info replaces the reset's."""
    if isinstance(value, Mapping):
        own = {
            name: of_world(each, world)
            for name, each in value.items()
            if not (str(name).startswith("_") or name in _FINALS)
            and value.get(f"_{name}", {world: True})[world]
        }
        final = own.pop("final_info", None) or {}
        return {name: each for name, each in (own | final).items() if each is not None}
    if isinstance(value, tuple):
        return tuple(of_world(each, world) for each in value)
    if not ((is_tensor(value) or isinstance(value, np.ndarray)) and value.ndim):
        return None
    row = on_host(value)[world]
    return row.copy() if isinstance(row, np.ndarray) else row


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
        if str(name).startswith("_") or name in _FINALS:
            continue
        has = counted
        if _is_number_for_each(marks := info.get(f"_{name}"), worlds):
            has = has & (convert(marks).reshape(worlds) != 0)
        if name == "final_info":
            yield from info_numbers(value, has & ended, ended, convert, prefix)
            continue
        if isinstance(final, Mapping) and name in final:
            has = has & ~ended  # For a world that has ended, this value is from its reset.
        if _is_number_for_each(value, worlds):
            yield f"{prefix}{name}", convert(value).reshape(worlds), has
        else:
            yield from info_numbers(value, has, ended, convert, f"{prefix}{name}/")


def timed_out(info: Any, ended: Any) -> Any:
    """Which of the worlds that a four-value step has ended met a time limit."""

    def convert(flags: Any) -> Any:
        if not is_tensor(ended):
            return on_host(flags)
        return flags if is_tensor(flags) else ended.new_tensor(flags)

    result = ended & False
    for name, flags, has in info_numbers(info, ended, ended, convert):
        if name in _TIME_LIMITS:
            result = result | (has & (flags != 0))
    return result


def marked_masks(observations: Any, info: Any, key: str) -> tuple[Any, Any]:
    """One agent's masks as they were given, and the marks of the worlds that have one, or None."""
    if (masks := mask_in(observations, None, key)) is not None:
        return masks, None
    parents, dot, name = key.rpartition(".")
    return mask_in(None, info, key), mask_in(None, info, f"{parents}{dot}_{name}")


def masks_in(
    observations: Any, info: Any, key: str, worlds: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """One agent's masks on the host, and which worlds have one."""
    masks, marks = marked_masks(observations, info, key)
    if masks is None:
        return None
    if isinstance(masks, Mapping | tuple):
        masks = _objects([of_world(masks, world) for world in range(worlds)])
    return on_host(masks), np.ones(worlds, bool) if marks is None else on_host(marks) != 0


def with_arrays_copied(infos: Any) -> Any:
    def copied(x: Any) -> Any:
        return x.clone() if is_tensor(x) else x.copy() if isinstance(x, np.ndarray) else x

    return mapped(copied, infos)


def _is_number_for_each(value: Any, worlds: int) -> bool:
    is_array = is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")
    return is_array and tuple(value.shape) in ((worlds,), (worlds, 1))
