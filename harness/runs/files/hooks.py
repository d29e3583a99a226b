"""Puts a `Watch` between the user's code and Python's functions for files and imports.

An audit hook could not open a copy in a file's place, and would slow every `copy.deepcopy`.
"""

import importlib
import importlib.machinery
import io
import os
import pkgutil
import re
import stat
import sys
from abc import ABCMeta
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, update_wrapper
from types import FrameType, ModuleType
from typing import Any
from urllib.parse import unquote, urlsplit

from harness import usercode
from harness.errors import ConfigError
from harness.runs.files.kept import digest
from harness.runs.files.watch import Watch, absolute

_HARNESS, _PYTHON = (os.path.dirname(each) + "/" for each in (usercode.__file__, os.__file__))
_HOLDERS_OF_OPEN = "numpy.lib._datasource:open", "tarfile:bltn_open", "bz2:_builtin_open"
"""These took `open` as they were imported. `np.loadtxt` uses the first."""
_WORD = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s'";|&<>()=,]+)""")
_STOCK_FILE_IO = io.FileIO
watches: list[Watch] = []
"""The last one is in force."""


@contextmanager
def watching(watch: Watch) -> Iterator[None]:
    usercode.install_finder(_Finder)
    for wrapper in _wrappers():
        setattr(wrapper.module, wrapper.name, wrapper)
    io.FileIO = _FileIO  # type: ignore[misc]
    watches.append(watch)
    try:
        yield
    finally:
        watches.remove(watch)
        if not watches:
            io.FileIO = _STOCK_FILE_IO  # type: ignore[misc]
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
        stored = (each for origin in watch.kept.origins.values() for each in origin.import_path)
        entries = [*sys.path, *stored] if path is None else list(path)
        folders = [each for each in map(os.path.abspath, entries) if not usercode.is_library(each)]
        twins = [twin for each in folders for twin in watch.twins(each)]
        spec = super().find_spec(fullname, entries + twins, target)
        if spec and spec.origin and not usercode.is_library(spec.origin):
            file = watch.read(os.path.abspath(spec.origin))
            if file.endswith(".py"):
                spec.loader = _Loader(fullname, file)
            elif file.endswith(".so"):
                original = watch.module_path(file)  # It may be linked to libraries beside it.
                spec.origin = original if digest(original) == digest(file) else file
                watch.start_native()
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
        if not args and self._handler is _list:
            args = (options.pop("path", "."),)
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
        if watches and args and _is_users_call() is not False:
            for name in self._handler(*args):
                if path := _users_path(name):
                    watches[-1].hand_over(path)
            if self._handler is not _database and _is_users_call():
                watches[-1].start_native()
        return self.__wrapped__(*args, **options)


class _AnyFileIO(ABCMeta):
    def __instancecheck__(cls, each: Any) -> bool:
        return issubclass(type(each), _STOCK_FILE_IO if cls is _FileIO else cls)


class _FileIO(io.FileIO, metaclass=_AnyFileIO):
    def __init__(self, file: Any, *args: Any, **options: Any) -> None:
        if watches and (path := _users_path(file)):
            _open(super().__init__, path, file, *args, **options)
        else:
            super().__init__(file, *args, **options)


@cache
def _wrappers() -> list[_Wrapper]:
    handlers: dict[Callable[..., Any], list[str]] = {
        _open: ["builtins:open", "io:open", "io:open_code", "os:open", *_HOLDERS_OF_OPEN],
        _spec: ["importlib.util:spec_from_file_location"],
        _stat: ["os:stat", "os:lstat"],
        _list: ["os:listdir", "os:scandir"],
        _change: ["os:rename", "os:replace", "os:remove", "os:unlink", "os:rmdir"],
        _access: ["os:access"],
        _mkdir: ["os:mkdir"],
    }
    native: dict[Callable[..., Any], list[str]] = {
        _program: ["subprocess:_fork_exec", "_posixsubprocess:fork_exec"],
        _command: ["os:system", "os:posix_spawn", "os:posix_spawnp", "ctypes:_dlopen"],
        _database: ["sqlite3:connect"],
    }
    return [
        wrapper(each, handler)
        for wrapper, table in ((_Wrapper, handlers), (_NativeWrapper, native))
        for handler, names in table.items()
        for each in names
    ]


def _program(arguments: Any, *others: Any) -> list[str]:
    """What may be a file among a program's arguments, which may be a shell's command."""
    texts = [os.fsdecode(each) for each in arguments or ()]
    words = texts + ["".join(found) for text in texts for found in _WORD.findall(text)]
    cwd = os.fsdecode(others[3] or "") if others else ""
    return [os.path.join(cwd, each) for each in dict.fromkeys(words)]


def _command(text: Any, arguments: Any = None, *_: Any) -> list[str]:
    return _program(arguments if isinstance(arguments, list | tuple) else [text or ""])


def _database(name: Any, *_: Any) -> list[str]:
    text = os.fsdecode(name)
    return [unquote(urlsplit(text).path) if text.startswith("file:") else text]


def _open(stock: Callable[..., Any], path: str, given: Any, *args: Any, **options: Any) -> Any:
    watch, mode = watches[-1], args[0] if args else options.get("mode", options.get("flags", "r"))
    is_flags = isinstance(mode, int)
    if mode & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC) if is_flags else set(mode) & set("wax"):
        watch.write(path)
    elif mode & os.O_RDWR if is_flags else "+" in mode:
        watch.hand_over(other := watch.locate(path, watch.settled(path)))
        given = given if other == path else other
    elif not os.path.isdir(path) and (other := watch.read(path)) != path:
        given = other
    return stock(given, *args, **options)


def _spec(stock: Callable[..., Any], path: str, name: str, given: Any, **options: Any) -> Any:
    file = watches[-1].read(path)
    if file.endswith(".py"):
        options.setdefault("loader", _Loader(name, file))
    return stock(name, file, **options)


def _stat(stock: Callable[..., Any], path: str, given: Any, **options: Any) -> Any:
    """A file that is looked for is an input, as native code may be about to read it."""
    watch = watches[-1]
    entry = watch.settled(path)
    if entry and entry.is_data and entry.differs_from(path):
        return stock(watch.version_of(path, entry), **options)
    try:
        status = stock(given, **options)
    except FileNotFoundError:
        if (other := watch.locate(path, entry)) != path:
            return stock(other, **options)
        if not entry:
            watch.note(path, "absent")
        raise
    if stat.S_ISLNK(status.st_mode) and os.path.isdir(path):
        if not watch.kept.entries.get(f"{path}/"):
            watch.note(f"{path}/", "link")
    elif not (entry or stat.S_ISDIR(status.st_mode)) and watch.is_in_project(path):
        folder = os.path.dirname(path)
        if folder not in watch.waiting and folder not in watch.kept.entries:
            watch.note(path, "unread")
    return status


def _access(stock: Callable[..., Any], path: str, given: Any, *args: Any, **options: Any) -> Any:
    with suppress(OSError):
        _stat(os.stat, path, given)
    other = watches[-1].locate(path, watches[-1].entry_for(path))
    return stock(given if other == path else other, *args, **options)


def _change(stock: Callable[..., Any], path: str, *args: Any, **options: Any) -> Any:
    for each in filter(lambda each: isinstance(each, str | os.PathLike), args):
        watches[-1].remove(absolute(os.fsdecode(each)))
    return stock(*args, **options)


def _mkdir(stock: Callable[..., Any], path: str, *args: Any, **options: Any) -> Any:
    if not os.path.exists(watches[-1].locate(path)):
        watches[-1].write(path)
    elif not os.path.exists(path):  # Only the copy has it.
        os.makedirs(os.path.dirname(path), exist_ok=True)
    return stock(*args, **options)


def _list(stock: Callable[..., Any], path: str, given: Any) -> Any:
    """A folder has the names that it had when it was first listed, and those of the simulator's
    output."""
    watch = watches[-1]
    entry = watch.settled(path)
    found = watch.locate(path, entry)
    if not entry:
        watch.note(found)
    first = given if found == path else found
    if not entry or entry.names is None:
        return stock(first)
    folders = filter(os.path.isdir, [*watch.twins(path), first])
    there = {each.name: each for folder in folders for each in os.scandir(folder)}
    known = set(entry.names)
    for name in known - there.keys():
        if (lost := watch.settled(f"{entry.path}/{name}")) and lost.sha256:
            raise ConfigError(f"{given} no longer has {name}.")
    now = set(os.listdir(found))
    for name in known - now:
        if (gone := watch.settled(f"{entry.path}/{name}")) and gone.kind == "free":
            known.remove(name)
    names = [name for name in entry.names if name in known and name in there]
    names += [
        name for name in sorted(now - known) if name in there and watch.is_free(entry.path, name)
    ]
    return names if stock.__name__ == "listdir" else _Listing(there.get, names)


class _Listing(map, AbstractContextManager[Any]):  # type: ignore[type-arg]
    """What `os.scandir` returns."""

    def close(self, *_: Any) -> None:
        pass

    __exit__ = close


def _users_path(name: Any) -> str | None:
    """The absolute path, if it is outside the libraries and the user's code is asking for it."""
    if not isinstance(name, str | os.PathLike) or (is_users := _is_users_call(3)) is False:
        return None
    path = absolute(os.fsdecode(name)) if "\0" not in os.fsdecode(name) else None
    # A thread of a pool has no frame but the libraries'.
    if not path or not (is_users or path.startswith(f"{watches[-1].project}/")):
        return None
    return None if usercode.is_library(path) else path


def _is_users_call(depth: int = 2) -> bool | None:
    """Whether the user's code has called the wrapper. None if only libraries are on the stack."""
    frame: FrameType | None = sys._getframe(depth - 1).f_back
    while frame and (is_users := _is_users(frame.f_code.co_filename)) is None:
        frame = frame.f_back
    return is_users if frame else None


@cache
def _is_users(file: str) -> bool | None:
    """Whether code in that file acts for the user. None if that depends on its caller."""
    if file.startswith(_HARNESS):
        return file.startswith(f"{_HARNESS}envs/")
    if file == "<frozen importlib._bootstrap>" or file.endswith("/linecache.py"):
        return False
    is_library = "-packages/" in file or file.startswith(_PYTHON) or not os.path.isabs(file)
    return None if is_library else True
