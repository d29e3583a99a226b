"""Puts a `Watch` between the user's code and Python's functions for files and imports.

An audit hook could not open a copy in a file's place, and would slow every `copy.deepcopy`.
"""

import importlib
import importlib.machinery
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, update_wrapper
from types import FrameType, ModuleType
from typing import Any

from harness import usercode
from harness.errors import ConfigError
from harness.runs.file_watch import Watch

_HARNESS, _PYTHON = (os.path.dirname(each) + "/" for each in (usercode.__file__, os.__file__))
_HOLDERS_OF_OPEN = "numpy.lib._datasource:open", "tarfile:bltn_open", "bz2:_builtin_open"
"""These took `open` as they were imported. `np.loadtxt` uses the first."""
watches: list[Watch] = []
"""The last one is in force."""


@contextmanager
def watching(watch: Watch) -> Iterator[None]:
    usercode.install_finder(_Finder)
    for wrapper in _wrappers():
        setattr(wrapper.module, wrapper.name, wrapper)
    watches.append(watch)
    try:
        yield
    finally:
        watches.remove(watch)
        if not watches:
            for wrapper in _wrappers():
                setattr(wrapper.module, wrapper.name, wrapper.__wrapped__)


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if watches:
            module.__file__ = watches[-1].module_path(self.path)
        super().exec_module(module)

    def get_data(self, path: str) -> bytes:
        """`pkgutil.get_data` reads through this."""
        is_data = watches and not path.endswith((".py", ".pyc"))
        return super().get_data(watches[-1].read(path) if is_data else path)

    def set_data(self, *_: Any, **__: Any) -> None:
        """A run holds no bytecode."""


class _Finder(usercode.PathFinder):
    loader = _Loader

    @classmethod
    def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> Any:
        if not watches:
            return super().find_spec(fullname, path, target)
        watch = watches[-1]
        entries = [*sys.path, *watch.import_path()] if path is None else list(path)
        folders = [each for each in map(os.path.abspath, entries) if not usercode.is_library(each)]
        twins = [twin for each in folders for twin in watch.twins(each)]
        spec = super().find_spec(fullname, entries + twins, target)
        if spec and spec.origin and not usercode.is_library(spec.origin):
            file = watch.read(os.path.abspath(spec.origin))
            if file.endswith(".py"):
                spec.loader = _Loader(fullname, file)
            elif file.endswith(".so"):
                spec.origin = watch.library_path(file)
            if watch.kept.origins:
                usercode.imported_for[fullname] = watch.kept.run
        return spec


class _Wrapper:
    """A function that takes a path. Like a built-in one, it does not become a method."""

    __wrapped__: Callable[..., Any]

    def __init__(self, reference: str, handler: Callable[..., Any]) -> None:
        module, _, self.name = reference.partition(":")
        self.module, self._handler = importlib.import_module(module), handler
        update_wrapper(self, getattr(self.module, self.name))

    def __call__(self, *args: Any, **options: Any) -> Any:
        if not args and "file" in options:
            args = (options.pop("file"),)
        given = args[1:2] if self._handler is _spec else args[:1]
        if watches and given and options.get("dir_fd") is None and (path := _users_path(*given)):
            return self._handler(self.__wrapped__, path, *args, **options)
        return self.__wrapped__(*args, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self.module.__name__}:{self.name}",)

    # `shutil` looks functions up in sets, such as `os.supports_follow_symlinks`.
    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


class _NativeWrapper(_Wrapper):
    """A function that passes a path, or a program's arguments, to native code."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        for name in args[0] if args and isinstance(args[0], list) else args[:1]:
            if watches and (path := _users_path(name)):
                self._handler(watches[-1], path)
        return self.__wrapped__(*args, **options)


@cache
def _wrappers() -> list[_Wrapper]:
    handlers: dict[Callable[..., Any], list[str]] = {
        _open: ["builtins:open", "io:open", "io:open_code", "os:open", *_HOLDERS_OF_OPEN],
        _spec: ["importlib.util:spec_from_file_location"],
        _stat: ["os:stat", "os:lstat"],
        _list: ["os:listdir", "os:scandir"],
        _change: ["os:rename", "os:replace", "os:remove", "os:unlink", "os:mkdir"],
    }
    native = "subprocess:_fork_exec", "sqlite3:connect", "ctypes:_dlopen"
    wrappers = [_Wrapper(each, handler) for handler, names in handlers.items() for each in names]
    return wrappers + [_NativeWrapper(each, Watch.hand_over) for each in native]


def _open(stock: Callable[..., Any], path: str, given: Any, *args: Any, **options: Any) -> Any:
    mode = args[0] if args else options.get("mode", "r")
    if mode & os.O_ACCMODE if isinstance(mode, int) else set(mode) & set("wax+"):
        watches[-1].write(path)
    elif not os.path.isdir(path) and (other := watches[-1].read(path)) != path:
        given = other
    return stock(given, *args, **options)


def _spec(stock: Callable[..., Any], path: str, name: str, given: Any, **options: Any) -> Any:
    file = watches[-1].read(path)
    if file.endswith(".py"):
        options.setdefault("loader", _Loader(name, file))
    return stock(name, file, **options)


def _stat(stock: Callable[..., Any], path: str, given: Any, **options: Any) -> Any:
    with suppress(FileNotFoundError):
        return stock(given, **options)
    other = watches[-1].locate(path, watches[-1].entry_for(path))
    return stock(given if other == path else other, **options)


def _change(stock: Callable[..., Any], path: str, *args: Any, **options: Any) -> Any:
    for each in filter(lambda each: isinstance(each, str | os.PathLike), args):
        watches[-1].write(os.path.abspath(each))
    return stock(*args, **options)


def _list(stock: Callable[..., Any], path: str, given: Any) -> Any:
    """A folder has the names that it had when it was first listed."""
    watch = watches[-1]
    entry = watch.entry_for(path)
    found = watch.locate(path, entry)
    if not entry:
        watch.note(found)
    first = given if found == path else found
    if not entry or entry.names is None:
        return stock(first)
    folders = filter(os.path.isdir, [*watch.twins(path), first])
    there = {each.name: each for folder in folders for each in os.scandir(folder)}
    for name in set(entry.names) - there.keys():
        if (lost := watch.kept.entries.get(f"{entry.path}/{name}")) and lost.sha256:
            raise ConfigError(f"{given} no longer has {name}.")
    names = [name for name in entry.names if name in there]
    return names if stock.__name__ == "listdir" else _Listing(there[name] for name in names)


class _Listing(AbstractContextManager[Any], Iterator[Any]):
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterator[Any]) -> None:
        self._entries = entries

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self, *_: Any) -> None:
        pass

    __exit__ = close


def _users_path(name: Any) -> str | None:
    """The absolute path, if it is outside the libraries and the user's code is asking for it."""
    if not isinstance(name, str | os.PathLike):
        return None
    frame: FrameType | None = sys._getframe(2)
    while frame and (is_users := _is_users(frame.f_code.co_filename)) is None:
        frame = frame.f_back
    if frame and not is_users:
        return None
    path = os.path.abspath(os.fsdecode(name))
    # A thread of a pool has no frame but the libraries'.
    is_users = bool(frame) or path.startswith(f"{watches[-1].project}/")
    return path if is_users and "\0" not in path and not usercode.is_library(path) else None


@cache
def _is_users(file: str) -> bool | None:
    """Whether code in that file acts for the user. None if that depends on its caller."""
    if file.startswith(_HARNESS):
        return file.startswith(f"{_HARNESS}envs/")
    if file == "<frozen importlib._bootstrap>" or file.endswith("/linecache.py"):
        return False
    is_library = "-packages/" in file or file.startswith(_PYTHON) or not os.path.isabs(file)
    return None if is_library else True
