"""Finds the Python state that one copy of an environment can reach, and sees when it is written.

That is its own attributes, and the classes, closures and module globals that its code names.
"""

import gc
import io
import logging
import random
import sys
import threading
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from numbers import Number, Real
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from harness.envs.batched.arrays import is_tensor

MAX_OBJECTS = 100_000
_GENERAL = sys.stdlib_module_names | {
    *("harness", "gymnasium", "gym", "pettingzoo", "ray", "vmas", "numpy", "scipy", "pandas"),
    *("networkx", "torch", "tensorflow", "matplotlib", "PIL", "pygame", "cv2", "yaml"),
}
"""Packages whose globals hold no simulation."""
_WAYS_OUT = {
    *("ctypes", "_ctypes", "socket", "_socket", "subprocess", "multiprocessing", "mmap"),
    *("sqlite3", "shelve", "http", "urllib", "xmlrpc"),
}
"""Modules that lead to state outside Python's objects."""
_OPAQUE_NAMES = {"open", "environ", "getenv", "read_text", "read_bytes", "globals", "modules"}
_ATOMS = (type(None), Number, str, bytes, np.generic, np.dtype, CodeType, FrameType)
_NOT_STATE = (logging.Logger, threading.Thread, random.SystemRandom, io.IOBase)
_CACHED_FUNCTION = type(cache(len))
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)

Contents = list[dict[Any, Any]]


class Write(NamedTuple):
    where: str
    only_adds: bool
    """Whether entries were only added and numbers raised, as in a cache, a log or a counter."""


class _Global(NamedTuple):
    namespace: dict[str, Any]
    name: str


class ReachableState:
    def __init__(self, env: Any) -> None:
        self.generators: list[Any] = []
        self.modules: set[str] = set()
        """Those whose code was followed."""
        self.is_complete = True
        """Whether no native code, file or connection may hold more."""
        self._holders: list[tuple[str, Any]] = []
        seen: dict[int, Any] = {}
        self._globals, waiting = set[tuple[int, str]](), deque([("", env)])
        while waiting and len(seen) < MAX_OBJECTS:
            where, value = waiting.popleft()
            if id(value) not in seen and not isinstance(value, _ATOMS + _NOT_STATE):
                seen[id(value)] = value
                waiting.extend(self._visit(where, value))
        self.is_complete &= not waiting

    def contents(self) -> Contents:
        return [_contents(holder) for _, holder in self._holders]

    def writes(self, before: Contents, after: Contents) -> Iterator[Write]:
        for (where, holder), old, new in zip(self._holders, before, after, strict=True):
            changed = [key for key in old if key not in new or not _is_same(old[key], new[key])]
            lost = [key for key in changed if not _has_risen(old[key], new.get(key))]
            if changed or len(new) > len(old):
                if isinstance(holder, type) and changed:
                    where = f"{where}.{(lost or changed)[0]}"
                yield Write(where or "the same object", not lost)

    def _visit(self, where: str, value: Any) -> Iterable[tuple[str, Any]]:
        """Returns what it leads to, each with a name that the user will know."""
        if isinstance(value, GENERATORS):
            self.generators.append(value)
            return ()
        if isinstance(value, _Global):
            self._holders.append((where, value))
            return [(where, value.namespace.get(value.name))]
        if isinstance(value, ModuleType):
            if not self._is_followed(value.__name__):
                return ()
            return self._named(vars(value), [n for n in vars(value) if not n.startswith("__")])
        if isinstance(value, FunctionType | BuiltinFunctionType | type):
            self.is_complete &= hasattr(value, "__module__")  # SWIG's native classes have none.
            if not self._is_followed(getattr(value, "__module__", None) or "builtins"):
                return [(where, getattr(value, "__dict__", {}).get("__wrapped__"))]
            return self._code(value)
        if isinstance(value, _CACHED_FUNCTION):
            return [(where, value.__wrapped__)]
        self._holders.append((where, value))
        if isinstance(value, np.ndarray) or is_tensor(type(value)):
            is_of_objects = isinstance(value, np.ndarray) and value.dtype == object
            return [(where, each) for each in value.flat] if is_of_objects else ()
        with suppress(Exception):
            vars(value)  # Python makes an object's dict only when it is asked for.
        return [(where, each) for each in (*gc.get_referents(value), type(value))]

    def _code(self, value: Any) -> Iterator[tuple[str, Any]]:
        name = value.__qualname__
        if isinstance(value, type):
            self._holders.append((name, value))
            yield from ((f"{name}.{key}", each) for key, each in list(vars(value).items()))
            yield from ((name, base) for base in value.__bases__)
        elif isinstance(value, FunctionType):
            names = list(dict.fromkeys(_names_in(value.__code__)))
            self.is_complete &= _OPAQUE_NAMES.isdisjoint(names)
            yield from self._named(value.__globals__, [n for n in names if n in value.__globals__])
            yield from ((each, sys.modules.get(each)) for each in names)  # It may import one.
            held = value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
            yield from ((f"what {name}() holds", each) for each in held)

    def _named(self, namespace: dict[str, Any], names: list[str]) -> Iterator[tuple[str, Any]]:
        for name in names:
            if (id(namespace), name) not in self._globals:
                self._globals.add((id(namespace), name))
                yield f"the global {name}", _Global(namespace, name)

    def _is_followed(self, module: str) -> bool:
        package = str(module).partition(".")[0]
        is_general = package in _GENERAL
        file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
        is_native = not is_general and str(file).endswith(tuple(EXTENSION_SUFFIXES))
        self.is_complete &= not (is_native or package in _WAYS_OUT)
        if is_general or is_native:
            return False
        self.modules.add(module)
        return True


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names_in(constant) if isinstance(constant, CodeType) else ()


def _contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, _Global):
        return {holder.name: holder.namespace.get(holder.name)}
    if isinstance(holder, np.ndarray | bytearray):
        is_fixed = isinstance(holder, np.ndarray) and not holder.flags.writeable
        data = b"" if is_fixed else np.asarray(holder).tobytes()
        return {"checksum": str(zlib.crc32(data))}
    if isinstance(holder, type):
        return dict(vars(holder))
    if is_tensor(type(holder)):
        return {"checksum": str(zlib.crc32(holder.detach().double().cpu().numpy().tobytes()))}
    if isinstance(holder, dict):
        return dict(dict.items(holder))
    if isinstance(holder, set):
        return dict.fromkeys(holder)
    return dict(enumerate(holder if type(holder) in (list, deque) else gc.get_referents(holder)))


def _is_same(old: Any, new: Any) -> bool:
    with suppress(Exception):
        return old is new or (type(old) is type(new) and bool(np.all(old == new)))
    return False


def _has_risen(old: Any, new: Any) -> bool:
    are_numbers = all(isinstance(each, Real) and not isinstance(each, bool) for each in (old, new))
    return are_numbers and new > old
