"""Converts action masks, in the forms that environments give them, to a flag for each logit."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import NoneType
from typing import Any

import numpy as np

from harness.errors import EnvError
from harness.spaces.actions import ActionCodec

MASK = "action_mask"
"""The usual key in an observation or an info, and the name of the column."""
USUAL_KEYS = (
    *(MASK, "action_masks", "avail_actions", "available_actions"),
    *("legal_actions", "legal_moves", "valid_actions"),
)
"""What `env.action_mask: auto` takes for a mask."""
MASKED_LOGIT = -1e9
"""The logit of a masked option. Infinity would make the entropy NaN."""


class MaskShapeError(EnvError):
    """A value under the mask's key does not fit the action space."""

    policy = ""


class MaskValueError(MaskShapeError):
    """It has a number for each option, and they are not all flags."""


def mask_in(observation: Any, info: Any, key: str = MASK) -> Any:
    if type(observation) is dict is type(info) and "." not in key:
        mask = observation.get(key)
        return info.get(key) if mask is None else mask
    mask = None if type(observation) is np.ndarray else _at(observation, key)
    return _at(info, key) if mask is None else mask


def may_be_indices(name: str, value: Any) -> bool:
    """Whether what has that name could as well list the allowed options, as `[0, 1]` could."""
    if "mask" in name or not isinstance(value, Collection) or len(value) > 2:
        return False
    return all(type(each) in (int, np.int32, np.int64) for each in value)


def refuse_other_masks(info: Any, key: str, who: str) -> None:
    """Raise if an info that has nothing under `key` has a mask under another usual name."""
    for other in (each for each in USUAL_KEYS if isinstance(_at(info, each), Collection)):
        raise EnvError(
            f"{who}: its info has {other}, and no {key}. Rename it, or write env.action_mask: "
            f"{other}, or false if it is no mask."
        )


def _at(holder: Any, key: str) -> Any:
    """What a dotted key names, or None. A number is a place in a tuple."""
    first, dot, rest = key.partition(".")
    if isinstance(holder, Mapping):
        if key in holder or not dot:
            return holder.get(key)
        return _at(holder.get(first), rest)
    if isinstance(holder, tuple | list) and first.isdecimal() and int(first) < len(holder):
        return _at(holder[int(first)], rest) if dot else holder[int(first)]
    return None


def with_same_columns(
    parts: Sequence[Mapping[str, np.ndarray]], lengths: Iterable[int]
) -> Sequence[Mapping[str, np.ndarray]]:
    """The parts of a table. If some have masks, the others get one that allows everything."""
    example = next((part[MASK] for part in parts if MASK in part), None)
    if example is None:
        return parts
    return [
        part if MASK in part else {**part, MASK: np.ones((length, example.shape[1]), bool)}
        for part, length in zip(parts, lengths, strict=True)
    ]


def read_masks(
    given: Sequence[Any] | np.ndarray,
    acting: np.ndarray,
    codec: ActionCodec,
    who: Callable[[int], str],
) -> np.ndarray:
    """Which logits each row may use. A row with no mask, or no action to take, may use all."""
    options, encoding = sum(codec.discrete_sizes), codec.encoding
    allowed = np.ones((len(given), codec.logits), bool)
    if (flat := _stacked(given, options)) is not None:
        values = _in_logits_order(flat, encoding.mask_fields)
    else:
        values = np.ones((len(given), options))
        for row in np.flatnonzero(acting).tolist():
            if given[row] is not None:
                values[row] = _row_of(given[row], codec, who, row)
    allowed[:, :options] = values
    if encoding.masks_are_flags and values.dtype != bool:
        is_odd = (values != allowed[:, :options]).any(axis=1) & acting
        if is_odd.any():
            row = int(is_odd.argmax())
            raise MaskValueError(
                f"{who(row)}: action_mask is {given[row]!r:.60}. It must have 1 or True for each "
                "allowed option, and 0 or False for the others."
            )
    if np.count_nonzero(acting) < len(acting):
        allowed[~acting] = True
    if options:
        is_possible = np.logical_or.reduceat(allowed[:, :options], codec.offsets, axis=1)
        if np.count_nonzero(is_possible) < is_possible.size:
            row, choice = np.argwhere(~is_possible)[0].tolist()
            part = f" for part {choice} of the action" if len(codec.discrete_sizes) > 1 else ""
            raise EnvError(
                f"{who(row)}: action_mask allows nothing{part}. Allow an action that does "
                "nothing, give the agent no observation on that step, or write "
                "env.action_mask: false."
            )
    return allowed


def in_own_order(allowed: np.ndarray, codec: ActionCodec) -> np.ndarray:
    """What `read_masks` gave, with the options in the environment's order again."""
    order = _in_logits_order(np.arange(sum(codec.discrete_sizes)), codec.encoding.mask_fields)
    own = allowed.copy()
    own[:, order] = allowed[:, : len(order)]
    return own


def masked(logits: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
    return logits if allowed is None else np.where(allowed, logits, np.float32(MASKED_LOGIT))


def _stacked(given: Sequence[Any] | np.ndarray, options: int) -> np.ndarray | None:
    """A row for each mask, if they are arrays or lists of one shape that fits, or are missing."""
    if not isinstance(given, np.ndarray):
        kinds = set(map(type, given))
        if not kinds <= {np.ndarray, list, NoneType}:
            return None
        if NoneType in kinds:
            given = [np.ones(options, bool) if each is None else each for each in given]
        try:
            given = np.array(given)
        except ValueError:
            return None
        if given.dtype.kind not in "biuf":
            return None
    return given.reshape(len(given), options) if given.size == len(given) * options else None


def _row_of(mask: Any, codec: ActionCodec, who: Callable[[int], str], row: int) -> np.ndarray:
    try:
        return _values(mask, codec.encoding.mask_fields, codec.encoding.masks_are_flags)
    except ValueError as error:
        problem = str(error) if isinstance(error, _OrderError) else ""
        raise MaskShapeError(
            f"{who(row)}: action_mask is {mask!r:.60}, but {codec.space} needs "
            f"{sum(codec.discrete_sizes)} flags, one for each option.{problem}"
        ) from None


class _OrderError(ValueError):
    """Nothing says which part of the action each key of a mask is for."""


def _values(mask: Any, fields: Any, is_strict: bool) -> np.ndarray:
    """A mask of one agent, flat and in the order of the logits. Raises ValueError on a misfit."""
    if mask is None:
        return np.ones(_size(fields))
    if isinstance(mask, Mapping):
        parts = {str(key): part for key, part in mask.items()}
        if isinstance(fields, dict) and is_strict and not parts.keys() <= fields.keys():
            parts = {key.removesuffix("_mask").removeprefix("mask_"): p for key, p in parts.items()}
        if isinstance(fields, dict) and parts.keys() <= fields.keys():
            return _joined(map(parts.get, sorted(fields)), _sorted_fields(fields), is_strict)
        if is_strict and (isinstance(fields, dict) or list(parts) != sorted(parts)):
            raise _OrderError(" Its keys name no parts of that space: give a tuple, in its order.")
        mask = [parts[key] for key in sorted(parts)]
    if isinstance(mask, list | tuple) and not all(map(np.isscalar, mask)):
        if _follows_the_space(mask):
            if isinstance(fields, dict):
                return _values(dict(zip(fields, mask, strict=True)), fields, is_strict)
            if isinstance(fields, list):
                return _joined(mask, fields, is_strict)
        mask = _flat(mask)
    flat = np.ravel(mask)
    if flat.size != _size(fields) or flat.dtype.kind not in "biuf":
        raise ValueError
    return _in_logits_order(flat, fields)


def _joined(parts: Iterable[Any], fields: list[Any], is_strict: bool) -> np.ndarray:
    return np.concatenate([_values(*each, is_strict) for each in zip(parts, fields, strict=True)])


def _follows_the_space(mask: Any) -> bool:
    """Whether it has a dict or a None in it, which only a mask that is nested as its space has."""
    if isinstance(mask, list | tuple):
        return any(map(_follows_the_space, mask))
    return mask is None or isinstance(mask, Mapping)


def _flat(mask: Any) -> np.ndarray:
    is_nested = isinstance(mask, list | tuple) and not all(map(np.isscalar, mask))
    return np.concatenate(list(map(_flat, mask))) if is_nested else np.ravel(mask)


def _in_logits_order(flat: np.ndarray, fields: Any) -> np.ndarray:
    """The last axis has the options in the order of `fields`. A network has a Dict's by name."""
    if isinstance(fields, int):
        return flat
    own = dict(fields if isinstance(fields, dict) else enumerate(fields))
    parts, start = {}, 0
    for key, field in own.items():
        stop = start + _size(field)
        parts[key], start = _in_logits_order(flat[..., start:stop], field), stop
    return np.concatenate([parts[key] for key in sorted(own)], axis=-1)


def _sorted_fields(fields: dict[str, Any]) -> list[Any]:
    return [fields[key] for key in sorted(fields)]


def _size(fields: Any) -> int:
    if isinstance(fields, int):
        return fields
    return sum(map(_size, fields.values() if isinstance(fields, dict) else fields))
