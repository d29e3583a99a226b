"""How an environment gets its arguments: in a config dict, and without a new copy by `set_task`.

Those parameters of `set_task` that are named as arguments get them as keywords. Any other lone one
may stand for a dict of the arguments, for one of them, or for something else. A trial tells which.
"""

import copy
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from inspect import Parameter
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np

from harness.envs.adapters import ALL, ArrayEnv, EnvAdapter, layers_of
from harness.runs.files import sources
from harness.seeding import seeded_globally

TRIAL_STEPS = 200
_Form = Literal["dict", "value", "other"]
_forms: WeakKeyDictionary[type, dict[frozenset[str], _Form]] = WeakKeyDictionary()
"""What a class's lone parameter stands for, by the arguments that vary."""


class EnvConfig(dict[str, Any]):
    """The config dict, with the attributes of RLlib's EnvContext. It tracks which keys are read."""

    has_given_index = False
    """Whether any environment in this process has read its `worker_index`."""

    def __init__(self, args: dict[str, Any], runner: int = 0, index: int = 0, runners: int = 0):
        super().__init__(sources.arguments(args))
        self._runner, self.vector_index, self.num_workers = runner, index, runners
        self.remote = self.recreated_worker = False
        self.unread = set(args)
        self.copied: set[str] = set()
        """The keys that were taken with all the others, so that their use cannot be seen."""
        self.taken: set[str] = set()
        """The keys whose values it has given, in whatever way."""

    @cached_property
    def worker_index(self) -> int:
        EnvConfig.has_given_index = True
        return self._runner

    def __deepcopy__(self, memo: dict[int, Any]) -> "EnvConfig":
        twin = self.__copy__()
        dict.update(twin, copy.deepcopy(dict(dict.items(self)), memo))
        return twin

    def __copy__(self) -> "EnvConfig":
        """What is read from a copy counts too."""
        twin = EnvConfig({})
        dict.update(twin, dict.items(self))
        vars(twin).update(vars(self))
        return twin

    def note_copied(self, keys: Iterable[str]) -> None:
        self.copied |= self.unread.intersection(keys)
        self.unread -= self.copied

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        self.unread.discard(key)
        self.taken.add(key)
        return value

    def __contains__(self, key: Any) -> bool:
        self.unread.discard(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: str, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        self.get(key)
        return super().setdefault(key, default)

    # With its own __iter__, Python copies a dict through keys() and __getitem__.
    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def keys(self) -> Any:
        self.note_copied(self.unread)
        return super().keys()

    def values(self) -> Any:
        return dict(self).values()

    def items(self) -> Any:
        return dict(self).items()


def keys_of_class(kind: Any, keys: Collection[str]) -> set[str]:
    """Those of the arguments that a class's `set_task` may take."""
    method = getattr(kind, "set_task", None)
    parameters = list(inspect.signature(method).parameters.values())[1:] if method else []
    keywords, lone = _calling_form(parameters, keys)
    return set(keys) if lone else keywords


class SetTask:
    """One copy's `set_task`, if it has one."""

    def __init__(self, adapter: EnvAdapter, args: dict[str, Any], varying: Collection[str]) -> None:
        env = adapter.env
        layers = (*layers_of(env), env, getattr(env, "unwrapped", env))
        self._owner: Any = next((each for each in layers if hasattr(each, "set_task")), None)
        self._adapter, self._args, self._varying = adapter, args, frozenset(varying)
        self._keys = args.keys() & varying
        self._method: Any = getattr(self._owner, "set_task", None)
        parameters = (
            inspect.signature(self._method).parameters if self._method and self._keys else {}
        )
        self._keywords, self._lone = _calling_form(list(parameters.values()), self._keys)
        # A wrapper may only pass the method on.
        self._forms = _forms.setdefault(type(getattr(self._method, "__self__", self._owner)), {})
        self._form = self._forms.get(self._varying) if self._lone else None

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
        self._form = self._forms[self._varying] = form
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

    def _task(self) -> Any:
        with suppress(Exception):  # It may have no get_task, or no task yet.
            return self._owner.get_task()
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


def _calling_form(
    parameters: Sequence[Parameter], keys: Collection[str]
) -> tuple[set[str], str | None]:
    """The keys that a method takes as keywords, or else its first parameter if it needs no more."""
    named = [
        each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    names, required = [p.name for p in named], {p.name for p in named if p.default is p.empty}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    if required <= set(keys) and (keywords := {k for k in keys if takes_any or k in names}):
        return keywords, None
    return set(), names[0] if names and required <= {names[0]} else None
