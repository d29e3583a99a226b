"""Finds a batched environment's optional methods, which may be its own or each world's."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from harness.envs.adapters import MASK_METHODS, Agent, required_parameters


def is_gymnasiums_own(env: Any) -> bool:
    return type(getattr(env, "unwrapped", env)) in (SyncVectorEnv, AsyncVectorEnv)


def method_of_worlds(env: Any, name: str) -> Callable[..., Any] | None:
    """The environment's method, or else one that calls each of its worlds'."""
    inner = getattr(env, "unwrapped", env)
    for holder in (env, inner):
        if callable(method := getattr(holder, name, None)):
            return method
    if is_gymnasiums_own(env):
        has_it = all(inner.call("has_wrapper_attr", name))
        if has_it and callable(inner.call("get_wrapper_attr", name)[0]):
            return lambda: list(inner.call(name))
    elif hasattr(env, "env_method") and name == "action_masks" and _has_method(env, name):
        return partial(env.env_method, name)
    return None


def mask_method(env: Any, worlds: int, agents: Sequence[Agent] | None) -> Callable[[], Any] | None:
    """What gives each world's mask: a method, which may take one of the `agents`, or an array."""
    if method := next(filter(None, map(partial(method_of_worlds, env), MASK_METHODS)), None):
        if not required_parameters(method):
            return method
        return (lambda: list(map(method, agents))) if agents else None
    inner = getattr(env, "unwrapped", env)
    for name in MASK_METHODS:
        shape: Any = getattr(getattr(inner, name, None), "shape", ())
        if shape[1:] and shape[0] == worlds:
            return partial(getattr, inner, name)
    return None


def _has_method(vec_env: Any, name: str) -> bool:
    with suppress(AttributeError, NotImplementedError):
        if hasattr(vec_env, "remotes"):  # A call that fails would end their processes.
            return bool(vec_env.has_attr(name))
        return vec_env.env_method(name) is not None
    return False
