"""Resets many of `vmas`'s worlds in one go, as its `reset_at` takes only one world a call.

All worlds are reset, and those that go on are then given their rows of every tensor back.
"""

from collections import deque
from collections.abc import Iterator
from copy import copy
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any

import numpy as np

from harness.envs.batched.arrays import copied, differ, is_tensor, with_rows


def reset_together(env: Any, ended: Any, example: int) -> bool:
    """Returns False, and changes nothing, if that would not do what `reset_at` does.

    `example` is a world that `reset_at` has just reset.
    """
    reachable = list(_reachable(env.scenario, {}))
    holders: list[Any] = [
        (x, copy(x)) for x in reachable if isinstance(x, dict | list | deque | set)
    ]
    arrays = [x for x in reachable if is_tensor(x) or isinstance(x, np.ndarray)]
    saved, steps = {id(each): copied(each) for each in arrays}, env.steps
    env.reset(return_observations=False)

    replaced = [(holder, *change) for holder, old in holders for change in _changes(old, holder)]
    by_world = {id(each): each for each in arrays if _has_a_row_for_each(each, ended)}
    changed = [x for x in arrays if id(x) not in by_world and differ(x, saved[id(x)])]
    is_by_world = not changed and all(
        id(old) in by_world and is_tensor(new) and (new.shape, new.dtype) == (old.shape, old.dtype)
        for _, _, old, new in replaced
    )
    pairs = [*by_world.items(), *((id(old), new) for _, _, old, new in replaced)]
    if not is_by_world or _differs_from_reset_at([(saved[k][example], x) for k, x in pairs], steps):
        for array in (*changed, *by_world.values()):
            array[...] = saved[id(array)]
        for holder, old in holders:
            holder.clear()
            holder.update(old) if isinstance(holder, dict | set) else holder.extend(old)
        env.steps = steps
        return False

    # Names that shared a tensor before the reset, and share one after it, go on doing so.
    merged = {(id(a), id(b)): with_rows(saved[id(a)], b, ended) for _, _, a, b in replaced}
    for holder, key, old, new in replaced:
        holder[key] = merged[id(old), id(new)]
    for key, array in by_world.items():  # In place, for the sake of its views.
        array[...] = with_rows(saved[key], array, ended)
    env.steps = steps * ~ended
    return True


def _differs_from_reset_at(pairs: list[tuple[Any, Any]], like: Any) -> bool:
    """Whether all worlds now have the same value somewhere, and `reset_at` gave another.

    Such a value is a count or a level that outlasts an episode, or is drawn once for all worlds.
    Each pair has a world's row after `reset_at`, and the whole tensor now.
    """
    edges = [0, *accumulate(row.numel() for row, _ in pairs)]
    table = like.new_empty((1 + len(like), edges[-1]))  # One table makes few calls to a GPU.
    for (start, stop), (row, now) in zip(pairwise(edges), pairs, strict=True):
        table[0, start:stop], table[1:, start:stop] = row.flatten(), now.reshape(len(now), -1)
    is_common = (table[1:] == table[1]).all(0)
    return bool((is_common & ~table[0].isclose(table[1], atol=1e-6)).any())


def _reachable(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    if id(value) in seen or isinstance(value, type | ModuleType):
        return
    seen[id(value)] = value
    yield value
    if isinstance(value, dict | list | tuple | deque | set):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _reachable(part, seen)
    elif hasattr(value, "__dict__") and not is_tensor(value):
        yield from _reachable(vars(value), seen)


def _changes(before: Any, after: Any) -> Iterator[tuple[Any, Any, Any]]:
    """The key, the old value and the new one, for each entry of a container that differs."""
    old, new = (x if isinstance(x, dict) else dict(enumerate(x)) for x in (before, after))
    for key in old.keys() | new.keys():
        first, second = old.get(key), new.get(key)
        are_plain = isinstance(first, int | float | str) and isinstance(second, int | float | str)
        if first is not second and not (are_plain and first == second):
            yield key, first, second


def _has_a_row_for_each(array: Any, ended: Any) -> bool:
    """False where two axes could be the worlds', or where the rows share their memory."""
    is_alone = array.shape[:1] == ended.shape and len(ended) not in array.shape[1:]
    is_alike = is_tensor(array) and array.device == ended.device
    return is_alone and is_alike and 0 not in array.stride()
