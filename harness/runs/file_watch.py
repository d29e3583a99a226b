"""Sees which files the user's code uses, and gives it the run's copies of those that it has kept.

An audit hook sees every file that Python opens, but cannot open another in its place. So the usual
functions are wrapped too, and the hook refuses a changed file that is opened in some other way.
"""

import builtins
import importlib.util
import io
import itertools
import os
import pkgutil
import shlex
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, update_wrapper
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from harness import usercode
from harness.errors import ConfigError
from harness.runs.kept_files import MAX_FILES, RECORD, Entry, KeptFiles, Kind, contents

_HARNESS = os.path.dirname(usercode.__file__) + "/"
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/lib/", "/lib64/", "/bin/", "/run/")
_PYTHONS = tuple(
    f"{prefix}/{name}/"
    for prefix in (sys.prefix, sys.base_prefix)
    for name in ("bin", "lib", "share")
)
_OF_TOOLS = {".cache", ".config", ".git", "__pycache__"}
_MAX_FOLDER_BYTES = 2 << 30
_NATIVE = {"ctypes.dlopen", "sqlite3.connect", "subprocess.Popen"}
_EVENTS = {"open", "exec", "import", "os.listdir", "os.scandir", "os.rename", "os.remove", *_NATIVE}


@dataclass
class Watch:
    project: Path
    since_ns: int
    """A file that is newer when it is first read has been written by the user's code."""
    kept: KeptFiles | None = None
    seen: dict[Path, Kind] = field(default_factory=dict)
    """What has been used, by its original path, while there was no run to write to."""
    writes_to: list[KeptFiles] = field(default_factory=list)
    has_new_code: bool = False
    """Whether the settings name code outside the run, which may be a newer version of its own."""
    cwd: Path = field(default_factory=Path.cwd)

    def original_of(self, path: Path) -> Path:
        return self.kept.original_of(path) if self.kept else path

    def entry_for(self, path: Path) -> Entry | None:
        """A path that is relative, or made from `__file__`, means the same file after a move."""
        if not self.kept:
            return None
        if self.writes_to:
            self.kept.refresh()
        return next(filter(None, map(self.kept.entries.get, self._names_of(path))), None)

    def _names_of(self, path: Path) -> Iterator[str]:
        assert self.kept
        yield str(self.kept.original_of(path))
        for name, origin in reversed(self.kept.origins.items()):
            for now, then in ((self.cwd, origin.cwd), (f"{self.kept.run}/{name}", origin.folder)):
                if then and then != str(now):
                    yield os.path.normpath(os.path.join(then, os.path.relpath(path, now)))

    def stand_in(self, path: Path) -> Path:
        """The file to read in place of that one."""
        if not self.kept:
            return path
        entry = self.entry_for(path)
        copy = entry and self.kept.copy_of(entry)
        if entry and copy and (entry.is_copied or not os.path.exists(path)):
            if self.kept.original_of(path) != path and os.path.exists(path):
                return path
            # A folder's copy lacks its hidden files.
            return path if copy.is_dir() and entry.matches(path) else copy
        original = Path(entry.path) if entry and entry.place else self.kept.original_of(path)
        if self.cwd == self.kept.run and not entry:  # A cluster's worker starts in another folder.
            original = Path(next(filter(os.path.exists, self._names_of(path)), path))
        return original if not os.path.exists(path) and os.path.exists(original) else path

    def note(self, path: Path, kind: Kind) -> None:
        entry = self.entry_for(path)
        original = Path(entry.path) if entry else self.original_of(path)
        if kind == "output":
            return self._note_output(path, original, entry)
        if entry and self.kept and entry.sha256 and os.path.exists(path):
            is_own = (
                entry.is_copied and self.kept.original_of(path) != path and os.path.isfile(path)
            )
            if not (is_own or (kind == "module" and self.has_new_code) or entry.matches(path)):
                raise refusal(self.kept.run, entry, path)
        if not self.writes_to:
            if self.seen.get(original) in (None, "listed") and os.path.exists(path):
                self.seen[original] = kind
        elif kind == "listed" and not entry and original not in self.seen:
            self.seen[original] = kind
            for each in self.whole(path) if self.is_in_project(path) else ():
                self._keep(each, kind)
        elif (
            kind in ("read", "module")
            and not entry
            and os.path.isfile(path)
            and self.is_input(path)
        ):
            self._keep(path, kind)

    def whole(self, path: Path) -> list[Path]:
        """A file, or all of a folder, unless that is a project, is written to, or is very large."""
        if not os.path.exists(path) or any(
            f.is_relative_to(path) for f in (self.project, self.cwd)
        ):
            return []
        found = list(itertools.islice(contents(path), MAX_FILES + 1))
        is_small = sum(
            each.stat().st_size for each in found
        ) <= _MAX_FOLDER_BYTES or os.path.isfile(path)
        return (
            found if is_small and len(found) <= MAX_FILES and all(map(self.is_input, found)) else []
        )

    def is_in_project(self, path: Path) -> bool:
        return any(path.is_relative_to(each) for each in (self.project, self.cwd) if each.parts[1:])

    def is_input(self, path: Path) -> bool:
        """Whether it was there before the command began, and is none of the system's."""
        name, is_in_project = f"{path}/", self.is_in_project(path)
        if name.startswith(_PYTHONS) or (name.startswith(_SYSTEM) and not is_in_project):
            return False
        inner = path.relative_to(os.path.commonpath([path, self.project]))
        if not _OF_TOOLS.isdisjoint(inner.parts) and not (is_in_project and ".git" not in name):
            return False
        return os.path.isdir(path) or (
            os.path.isfile(path) and path.stat().st_ctime_ns < self.since_ns
        )

    def _keep(self, path: Path, kind: Kind) -> None:
        if self.kept and not self.entry_for(path):
            original = self.kept.original_of(path)
            for kept in (each for each in self.writes_to if (each.run / RECORD).exists()):
                with suppress(OSError):  # The recorder reports a full disk or a deleted run.
                    kept.append(kept.keep(original, kind, path))

    def _note_output(self, path: Path, original: Path, entry: Entry | None) -> None:
        folder = self.entry_for(path.parent)
        if folder or original != path:
            with suppress(OSError):  # The code may have been told that it exists.
                path.parent.mkdir(parents=True, exist_ok=True)
        for each in (each for each in (entry, folder) if each and each.kind != "output"):
            assert self.kept
            self.kept.add(output := Entry(each.path, "output"))
            for kept in self.writes_to:
                with suppress(OSError):
                    kept.append(output)


def refusal(run: Path, entry: Entry, path: Path) -> ConfigError:
    why = (
        f"the run cannot give its copy to the code that reads it. Put it back from "
        f"{run / entry.place}"
        if entry.is_copied
        else "the run has only its hash, as it is large, hidden or holds a secret. Put it back"
    )
    return ConfigError(
        f"{path} has changed since the run first used it, and {why}, or take it as it is now: "
        f"--set {shlex.quote(f'include={path}')}"
    )


class _Thread(threading.local):
    is_busy = False
    """Whether it is within a hook or a wrapper, whose own use of files is not watched."""


_watches: list[Watch] = []
_thread = _Thread()


@contextmanager
def _unwatched() -> Iterator[None]:
    _thread.is_busy = True
    try:
        yield
    finally:
        _thread.is_busy = False


def current() -> Watch | None:
    return _watches[-1] if _watches else None


def start(watch: Watch) -> None:
    """It takes the place of any other until it is stopped."""
    for wrapper in () if _watches else _wrappers():
        setattr(wrapper.module, wrapper.name, wrapper)
    _watches.append(watch)


def stop() -> None:
    _watches.pop()
    for wrapper in () if _watches else _wrappers():
        setattr(wrapper.module, wrapper.name, wrapper.__wrapped__)


class _Redirected:
    """A function that is given a path. Like a built-in one, it does not become a method."""

    __wrapped__: Callable[..., Any]

    def __init__(self, module: ModuleType, name: str, at: int = 0) -> None:
        update_wrapper(self, getattr(module, name))
        self.module, self.name, self._at = module, name, at

    def __call__(self, *args: Any, **options: Any) -> Any:
        mode = [*args[1:2], options.get("mode", "r")][0] if self.name == "open" else "r"
        is_read = len(args) > self._at and set(str(mode)).isdisjoint("wax+")
        if is_read and _watches and not (_thread.is_busy or options.get("dir_fd")):
            with _unwatched():
                path = _users_path(args[self._at])
                if path and (other := _watches[-1].stand_in(path)) != path:
                    args = (*args[: self._at], str(other), *args[self._at + 1 :])
        return self.__wrapped__(*args, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self.module.__name__}:{self.name}",)


class _RedirectedIfMissing(_Redirected):
    def __call__(self, *args: Any, **options: Any) -> Any:
        try:
            return self.__wrapped__(*args, **options)
        except FileNotFoundError:
            pass
        return super().__call__(*args, **options)


@cache
def _wrappers() -> list[_Redirected]:
    sys.addaudithook(_hook)  # Python cannot remove one.
    return [
        _Redirected(builtins, "open"),
        _Redirected(io, "open"),
        # `loadtxt` and `genfromtxt` use this private module, which holds on to the first `open`.
        _Redirected(importlib.import_module("numpy.lib._datasource"), "open"),
        _Redirected(os, "listdir"),
        _Redirected(os, "scandir"),
        _RedirectedIfMissing(os, "stat"),
        _Redirected(importlib.util, "spec_from_file_location", at=1),
    ]


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and _watches and not _thread.is_busy:
        with _unwatched():
            for path, kind in _uses(event, arguments):
                if path:
                    _watches[-1].note(path, kind)


def _uses(event: str, arguments: tuple[Any, ...]) -> Iterator[tuple[Path | None, Kind]]:
    if event in ("exec", "import"):  # Only the import of a compiled module names its file.
        file = getattr(arguments[0], "co_filename", None) if event == "exec" else arguments[1]
        if file and os.path.isabs(file) and not usercode.is_library(file):
            yield Path(os.path.normpath(file)), "module"
    elif event == "open":
        yield _users_path(arguments[0]), "output" if arguments[2] & os.O_ACCMODE else "read"
    elif event in _NATIVE:
        names = arguments[1] if event == "subprocess.Popen" else arguments[:1]
        yield from ((p, "unseen") for p in map(_users_path, names) if p and os.path.isfile(p))
    elif event in ("os.rename", "os.remove"):
        if arguments[-1] in (None, -1):  # Else the name is relative to an open folder.
            yield from ((_users_path(each), "output") for each in arguments[:2])
    else:
        yield _users_path(arguments[0]), "listed"


def _users_path(name: Any) -> Path | None:
    """The absolute path, if it is outside the libraries and the user's code is asking for it."""
    if not isinstance(name, str | bytes | os.PathLike):
        return None
    frame: FrameType | None = sys._getframe()
    while frame and (is_theirs := _is_asking(frame.f_code.co_filename)) is None:
        frame = frame.f_back
    if frame and not is_theirs:
        return None
    path = os.path.abspath(os.fsdecode(name))
    # A thread of a pool has no frame but the libraries'.
    is_theirs = bool(frame) or path.startswith(f"{_watches[-1].project}/")
    return Path(path) if is_theirs and "\0" not in path and not usercode.is_library(path) else None


@cache
def _is_asking(file: str) -> bool | None:
    """Whether code in that file reads for the user. None if that depends on its caller."""
    if file.startswith(_HARNESS):
        return None if file == __file__ else file.startswith(f"{_HARNESS}envs/")
    if file == "<frozen importlib._bootstrap>" or file.endswith("/linecache.py"):
        return False
    return None if not os.path.isabs(file) or usercode.is_library(file) else True
