"""An environment's `set_task`, which changes its arguments without a new copy."""

import inspect
import re
from collections.abc import Collection, Sequence
from inspect import Parameter
from typing import Any

from harness.envs.adapters import EnvAdapter, layers_of
from harness.envs.env_config import EnvConfig

_TAKES_A_DICT = re.compile(r".*(task|arg|conf|cfg|param|setting|option|stage).*|.")
"""The names of a lone parameter that stands for all the arguments, and not for one of them."""


def keys_of_class(kind: Any, keys: Collection[str]) -> set[str]:
    """Those of the arguments that a class's `set_task` takes."""
    method = getattr(kind, "set_task", None)
    parameters = list(inspect.signature(method).parameters.values())[1:] if method else []
    return _taken(parameters, keys)[0]


def tell(adapter: EnvAdapter, args: dict[str, Any], varying: Collection[str]) -> set[str]:
    """Call `set_task` if it takes any of the arguments that vary, and return those that it read."""
    env = adapter.env
    layers = (*layers_of(env), env, getattr(env, "unwrapped", env))
    method = next((each.set_task for each in layers if hasattr(each, "set_task")), None)
    parameters = list(inspect.signature(method).parameters.values()) if method else []
    keys, as_dict = _taken(parameters, args.keys() & varying)
    if not (method and keys):
        return set()
    task = EnvConfig(args if as_dict else {key: args[key] for key in keys})
    adapter.takes_task_dict = as_dict
    try:
        method(task) if as_dict else method(**task)
    except NotImplementedError:
        return set()
    read, task.unread = keys - task.unread, adapter.config.unread  # It may read more later.
    task.unread -= read
    return read


def _taken(parameters: Sequence[Parameter], keys: Collection[str]) -> tuple[set[str], bool]:
    """The keys that such a method takes, and whether as one dict."""
    named = [
        each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    if all(each.name in keys for each in named if each.default is each.empty):
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        if taken := {key for key in keys if takes_any or key in (each.name for each in named)}:
            return taken, False
    if len(named) == 1 and _TAKES_A_DICT.fullmatch(named[0].name):
        return set(keys), True
    return set(), False
