"""Converts action masks, in the forms that environments give them, to a flag for each logit."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from harness.errors import EnvError
from harness.spaces.actions import ActionCodec

MASK = "action_mask"
"""The usual key in an observation or an info, and the name of the column."""
MASKED_LOGIT = -1e9
"""The logit of a masked option. Infinity would make the entropy NaN."""


class MaskShapeError(EnvError):
    """A value under the key `action_mask` does not fit the action space."""

    policy = ""


def mask_in(observation: Any, info: Any, key: str = MASK) -> Any:
    mask = _at(observation, key)
    return _at(info, key) if mask is None else mask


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
    options = sum(codec.discrete_sizes)
    allowed = np.ones((len(given), codec.logits), bool)
    if isinstance(given, np.ndarray) and given.size == len(given) * options:
        allowed[:, :options] = given.reshape(len(given), options)
    else:
        for row in np.flatnonzero(acting).tolist():
            if given[row] is None:
                continue
            flat = _flat(given[row])
            if flat.size != options or flat.dtype.kind not in "biuf":
                raise MaskShapeError(
                    f"{who(row)}: action_mask is {given[row]!r:.60}, but {codec.space} needs "
                    f"{options} flags, one for each option."
                )
            allowed[row, :options] = flat
    allowed[~acting] = True
    if options:
        is_possible = np.logical_or.reduceat(allowed[:, :options], codec.offsets, axis=1)
        if not is_possible.all():
            row, choice = np.argwhere(~is_possible)[0]
            part = f" for part {choice} of the action" if len(codec.discrete_sizes) > 1 else ""
            raise EnvError(
                f"{who(row)}: action_mask allows nothing{part}. Allow an action that does "
                "nothing, give the agent no observation on that step, or write "
                "env.action_mask: false."
            )
    return allowed


def masked(logits: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
    return logits if allowed is None else np.where(allowed, logits, np.float32(MASKED_LOGIT))


def _flat(mask: Any) -> np.ndarray:
    if isinstance(mask, Mapping):
        mask = [mask[key] for key in sorted(mask, key=str)]
    if isinstance(mask, list | tuple) and not all(map(np.isscalar, mask)):
        return np.concatenate([_flat(part) for part in mask])
    return np.ravel(mask)
