"""Finds wrappers that learn statistics as they run, such as `NormalizeObservation`.

No checkpoint holds those, so every new copy would give the policy other numbers than it learned on.
"""

import copy
import re
from collections import deque
from collections.abc import Iterator
from numbers import Number
from typing import Any

import numpy as np

from harness.envs.batched.arrays import is_tensor, on_host
from harness.probing.random_play import Player, differences

STEPS, SECONDS, _MAX_DEPTH = 20, 0.1, 4
_MOMENTS = re.compile("mean"), re.compile("var|std|m2", re.IGNORECASE)
_MOMENT = re.compile("mean|var|std|m2|count|^_?n$", re.IGNORECASE)


def refuse_running_statistics(player: Player) -> None:
    layers = list(_layers(player.adapter.env))
    saved = [copy.deepcopy(_memory(layer, is_wrapper)) for layer, is_wrapper in layers]
    if not any(_floats(saved)):
        return
    steps = len(player.trace(1, STEPS, SECONDS))
    for (layer, is_wrapper), old in zip(layers, saved, strict=True):
        now = _memory(layer, is_wrapper)
        changed = {k: v for k, v in now.items() if list(_floats(v)) != list(_floats(old.get(k)))}
        if not changed:
            continue
        has_moments = is_wrapper and any(map(_is_moments, changed.values()))
        counts = {k: v for k, v in now.items() if isinstance(v, Number)}
        memory, traces = copy.deepcopy(changed | counts), []
        # Does an episode depend, through that memory, on what came two episodes before?
        for earlier in (2, 3, 2):
            vars(layer).update(copy.deepcopy(memory))
            traces.append([player.trace(seed, steps) for seed in (earlier, 4, 5)][-1])
        repeats = not differences(traces[0], traces[2])
        # Sparse rewards show no scaling in so few steps, so a wrapper's name counts too.
        is_suspect = has_moments and (not repeats or "norm" in type(layer).__name__.lower())
        if is_suspect or (repeats and differences(traces[0], traces[1])):
            player.layout.refusals.append(
                f"{type(layer).__name__} learns statistics as it runs. No checkpoint holds them, "
                "so evaluation and deployment would see other numbers than training. Remove that, "
                "and write env.normalize: true for observations, or training.normalize_rewards: "
                "true."
            )
            return


def _layers(env: Any) -> Iterator[tuple[Any, bool]]:
    """Each layer, with a vector environment's first world, and whether it is a wrapper."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        fields = getattr(env, "__dict__", {})
        worlds = fields.get("envs") if isinstance(fields.get("envs"), list) else []
        held = (*map(fields.get, ("env", "venv", "aec_env")), *(worlds or [])[:1])
        inner = next((each for each in held if hasattr(each, "reset")), None)
        yield env, inner is not None and not worlds
        env = inner


def _memory(layer: Any, is_wrapper: bool) -> dict[str, Any]:
    """A wrapper's attributes that hold only numbers. Of an environment, only means and spreads."""
    fields = getattr(layer, "__dict__", {}).items()
    own = {k for k, _ in fields if _is_moments(layer) and _MOMENT.search(k)}
    return {
        k: v for k, v in fields if (is_wrapper or k in own or _is_moments(v)) and _is_numbers(v)
    }


def _is_moments(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_is_moments, dict.values(value)))
    names = " ".join(getattr(value, "__dict__", ()))
    return all(each.search(names) for each in _MOMENTS)


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, dict):
        return list(dict.values(value))
    kind: Any = type(value)
    is_plain = kind.__new__ is object.__new__ and not (
        hasattr(kind, "step") or hasattr(kind, "__del__")
    )
    return list(vars(value).values()) if is_plain and hasattr(value, "__dict__") else None


def _is_numbers(value: Any, depth: int = 0) -> bool:
    if (parts := _parts(value)) is None:
        kinds = Number | np.ndarray | np.generic | str | None
        return isinstance(value, kinds) or is_tensor(type(value))
    return depth < _MAX_DEPTH and all(_is_numbers(each, depth + 1) for each in parts)


def _floats(value: Any) -> Iterator[bytes]:
    if (parts := _parts(value)) is not None:
        for each in parts:
            yield from _floats(each)
    elif (array := on_host(value)).dtype.kind == "f":
        yield array.tobytes()
