"""An environment's `set_task`, which changes its arguments without a new copy.

Parameters that are named as arguments get them as keywords. Any other lone parameter may stand for
a dict of the arguments, for one of them, or for something else, which is found out by trying.
"""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from inspect import Parameter
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np

from harness.envs.adapters import ALL, EnvAdapter, layers_of
from harness.envs.array_api import ArrayEnv
from harness.envs.env_config import EnvConfig
from harness.seeding import seeded_globally

TRIAL_STEPS = 200
_Form = Literal["dict", "value", "other"]
_forms: WeakKeyDictionary[type, dict[frozenset[str], _Form]] = WeakKeyDictionary()
"""What a class's lone parameter stands for, by the arguments that vary."""


def keys_of_class(kind: Any, keys: Collection[str]) -> set[str]:
    """Those of the arguments that a class's `set_task` may take."""
    method = getattr(kind, "set_task", None)
    parameters = list(inspect.signature(method).parameters.values())[1:] if method else []
    return _keywords(parameters, keys) or set(keys if _lone(parameters) else ())


class SetTask:
    """One copy's `set_task`, if it has one."""

    def __init__(self, adapter: EnvAdapter, args: dict[str, Any], varying: Collection[str]) -> None:
        env = adapter.env
        layers = (*layers_of(env), env, getattr(env, "unwrapped", env))
        self._owner = next((each for each in layers if hasattr(each, "set_task")), None)
        self._adapter, self._args, self._varying = adapter, args, frozenset(varying)
        self._keys = args.keys() & varying
        parameters = []
        if self._owner is not None and self._keys:
            parameters = list(inspect.signature(self._method).parameters.values())
        self._keywords = _keywords(parameters, self._keys)
        self._lone = None if self._keywords else _lone(parameters)

    def try_out(self) -> bool:
        """Find out what a lone parameter stands for. Returns whether that has spoiled the copy."""
        if not self._lone or self._form:
            return False
        key, config = min(self._keys), self._adapter.config
        value, before, is_spoiled = dict.__getitem__(config, key), self._task(), False
        is_alone = len(self._varying) == 1
        is_one_value = before is not None and not (
            isinstance(before, Mapping) and (not before or before.keys() & self._args)
        )
        form: _Form = "other"
        # An argument that the constructor reads may be no task, and a new copy is always right.
        if is_one_value and is_alone and key in config.unread and _are_alike(value, before):
            form, is_spoiled = ("value", False) if self._keeps(value) else ("other", True)
        if form == "other":
            may_be_copied = is_alone and isinstance(value, Mapping) and key not in config.unread
            form, has_played = self._tried_as_dict(by_name=is_one_value or may_be_copied)
            is_spoiled |= has_played
        _forms.setdefault(self._class, {})[self._varying] = form
        return is_spoiled

    def call(self) -> set[str]:
        """Returns the arguments that vary and that it has read."""
        if not self._keywords and self._form in (None, "other"):
            return set()
        keys = self._keywords or self._keys
        task = EnvConfig(self._args if self._form == "dict" else {k: self._args[k] for k in keys})
        config = self._adapter.config
        task.unread, task.copied = config.unread, config.copied  # It may read more later.
        try:
            if self._keywords:
                self._method(**{key: task[key] for key in keys})
            else:
                self._method(task if self._form == "dict" else task[min(keys)])
        except NotImplementedError:
            return set()
        return keys & task.taken

    def advice(self) -> str:
        """For an argument that has reached neither the constructor nor `set_task`."""
        if self._form != "other":
            return ""
        return (
            f" Its set_task({self._lone}) does not read a dict of the arguments. To give it one "
            f"value, name that argument {self._lone}."
        )

    @property
    def _method(self) -> Callable[..., Any]:
        return self._owner.set_task  # type: ignore[union-attr]

    @property
    def _class(self) -> type:
        """A wrapper may only pass the method on."""
        return type(getattr(self._method, "__self__", self._owner))

    @property
    def _form(self) -> _Form | None:
        return _forms.get(self._class, {}).get(self._varying) if self._lone else None

    def _task(self) -> Any:
        with suppress(Exception):  # It may have no get_task, or no task yet.
            return self._owner.get_task()  # type: ignore[union-attr]
        return None

    def _keeps(self, value: Any) -> bool:
        with suppress(Exception):
            self._method(copy.deepcopy(value))
            return bool(np.array_equal(self._task(), value))
        return False

    def _tried_as_dict(self, *, by_name: bool) -> tuple[_Form, bool]:
        """With `by_name`, copying the whole dict does not count as reading it."""
        task = EnvConfig(self._args)

        def is_read() -> bool:
            return bool(task.taken - task.copied if by_name else task.taken)

        with suppress(Exception), seeded_globally(0):
            self._method(task)
            if is_read():
                return "dict", False
            any(is_read() for _ in _random_steps(self._adapter))
        return "dict" if task.taken - task.copied else "other", True


def _are_alike(value: Any, task: Any) -> bool:
    return all(isinstance(value, kind) == isinstance(task, kind) for kind in (str, Mapping))


def _random_steps(adapter: EnvAdapter) -> Iterator[None]:
    """Through one episode, or its beginning."""
    if isinstance(adapter.env, ArrayEnv):
        adapter.skip_episode()
        return
    step = adapter.reset(0)
    for _ in range(TRIAL_STEPS):
        yield
        done = {a for flags in (step.terminated, step.truncated) for a in flags if flags[a]}
        if ALL in done:
            return
        acting = (agent for agent in step.observations if agent not in done)
        step = adapter.step({agent: adapter.space("action", agent).sample() for agent in acting})


def _named(parameters: Sequence[Parameter]) -> list[Parameter]:
    return [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]


def _keywords(parameters: Sequence[Parameter], keys: Collection[str]) -> set[str]:
    """The keys that such a method takes as keywords."""
    named = _named(parameters)
    if not all(each.name in keys for each in named if each.default is each.empty):
        return set()
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    return {key for key in keys if takes_any or key in (each.name for each in named)}


def _lone(parameters: Sequence[Parameter]) -> str | None:
    """The first parameter's name, if a call needs no other."""
    named = _named(parameters)
    is_lone = named and all(each.default is not each.empty for each in named[1:])
    return named[0].name if is_lone else None
