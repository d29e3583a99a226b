"""The rule for a run's files: a file is kept when the user's code first uses it, and every later
use gets what was kept, or is refused."""

import itertools
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harness.errors import ConfigError
from harness.runs.directory import is_run
from harness.runs.kept_files import CODE, MAX_FILES, RECORD, Entry, KeptFiles, Kind, digest

_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/lib/", "/lib64/", "/bin/", "/run/")
_OF_TOOLS = {".cache", ".config", ".git", ".venv", "__pycache__"}
_MAX_FOLDER_BYTES = 2 << 30


class Watch:
    """What changes after `since_ns` and before its first reading is the simulator's own output."""

    def __init__(self, kept: KeptFiles, project: str, since_ns: int) -> None:
        self.kept, self.project, self.since_ns = kept, project, since_ns
        self.is_training = False
        self.waiting: dict[str, Kind] = {}
        """What has been used while there was no run to keep it in."""
        self._are_originals_intact = all(
            os.path.exists(each.path) and not each.differs_from(each.path)
            for each in kept.entries.values()
            if kept.may_be_native(each) and kept.copy_of(each)
        )

    def read(self, path: str) -> str:
        """The file to read in place of that one."""
        entry = self.entry_for(path)
        found = self.locate(path, entry)
        if not entry:
            self.note(found)
        elif entry.kind == "unread":
            self.record(replace(entry, kind="read"))
        if entry and entry.is_copied and (copy := self.kept.copy_of(entry)):
            return copy
        if entry and entry.differs_from(found):
            raise self.refusal(entry, found)
        return found

    def write(self, path: str) -> None:
        """What the code writes is no input, and nor is the list of its folder."""
        folder = os.path.dirname(path)
        if not os.path.exists(folder) and os.path.exists(self.locate(folder)):
            os.makedirs(folder, exist_ok=True)  # The code may have been told that it exists.
        for entry in map(self.entry_for, (path, folder)):
            if entry and entry.kind != "free":
                self.record(Entry(entry.path, "free"))

    def hand_over(self, path: str) -> None:
        """Native code is about to be given this path, which may be no file at all."""
        if os.path.isfile(path) and not self.entry_for(path):
            self.note(path, "unread")

    def module_path(self, file: str) -> str:
        """A module's `__file__`. Native code finds more beside the original than in the copy."""
        original = self.kept.original_of(file)
        return original if self._are_originals_intact and os.path.exists(original) else file

    def library_path(self, file: str) -> str:
        """Where to load a compiled module from, which may be linked to libraries beside it."""
        original = self.module_path(file)
        return original if digest(original) == digest(file) else file

    def import_path(self) -> list[str]:
        return [each for origin in self.kept.origins.values() for each in origin.import_path]

    def entry_for(self, path: str) -> Entry | None:
        if self.is_training:
            self.kept.refresh()
        return self.kept.find(path)

    def locate(self, path: str, entry: Entry | None = None) -> str:
        """The first place that has the file."""
        original = entry.path if entry else self.kept.original_of(path)
        # The code may have written into the copy, which otherwise has only older versions.
        is_stale = not entry and original != path and self.is_input(path)
        places = [original, path] if is_stale else [path, original]
        if entry and (copy := self.kept.copy_of(entry)):
            places.append(copy)
        return next(filter(os.path.exists, itertools.chain(places, self.twins(path))), path)

    def twins(self, path: str) -> Iterator[str]:
        """The other places that stand for a path: its original, and a folder's copies."""
        names = list(self.kept.names_of(path))
        # A cluster's worker starts in another folder than the command did.
        yield from names if self.kept.cwd == str(self.kept.run) else names[:1]
        for name in names:
            yield from filter(os.path.isdir, self.kept.places_of(name))

    def note(self, path: str, kind: Kind = "read") -> None:
        """Keep what the code uses for the first time, or remember it until there is a run."""
        if not self.is_training:
            self.waiting.setdefault(path, kind)
        elif (self.kept.run / RECORD).exists():
            with suppress(OSError):  # The recorder reports a full disk.
                self.keep(path, kind)

    def keep(self, path: str, kind: Kind) -> None:
        """Keep a file, or a folder's files. A folder that is `read` keeps its names too."""
        if not self.is_input(path) or path.startswith(f"{self.kept.run}/"):
            return
        if os.path.isdir(path) and (kind != "read" or self.is_in_project(path)):
            for each in self._files_in(path):
                self.keep(each, "unread")
        if (kind == "read" or os.path.isfile(path)) and not self.kept.find(path):
            with suppress(PermissionError, FileNotFoundError):  # The code cannot read it either.
                self.record(self.kept.keep(path, kind))

    def record(self, entry: Entry) -> None:
        self.kept.add(entry)
        if self.is_training:
            with suppress(OSError):  # The recorder reports a full disk or a deleted run.
                self.kept.append(entry)

    def is_input(self, path: str) -> bool:
        """Whether it is the user's, and was there before the command began."""
        if not (os.path.isfile(path) or os.path.isdir(path)):
            return False
        if os.stat(path).st_ctime_ns >= self.since_ns and not path.endswith(CODE):
            return False
        if path.startswith((*_SYSTEM, f"{sys.prefix}/")) and not self.is_in_project(path):
            return False
        inner = path.removeprefix(os.path.commonpath([path, self.project]))
        return _OF_TOOLS.isdisjoint(inner.split("/"))

    def is_in_project(self, path: str) -> bool:
        return f"{path}/".startswith((f"{self.project}/", f"{self.kept.cwd}/"))

    def refusal(self, entry: Entry, path: str) -> ConfigError:
        why = "the run has only its hash, as it is large, hidden or holds a secret. Put it back"
        if entry.is_copied:
            why = f"native code may read it. Put it back from {self.kept.run / entry.place}"
        return ConfigError(
            f"{path} has changed since the run first used it, and {why}, or take it as it is now: "
            f"--set {shlex.quote(f'include={path}')}"
        )

    def _files_in(self, folder: str) -> list[str]:
        """None of them if the folder is the project, is very large or is written to."""
        if any(Path(each).is_relative_to(folder) for each in (self.project, self.kept.cwd)):
            return []
        found = list(itertools.islice(files_in(folder), MAX_FILES + 1))
        is_small = len(found) <= MAX_FILES and sum(map(os.path.getsize, found)) <= _MAX_FOLDER_BYTES
        return found if is_small and all(map(self.is_input, found)) else []


def files_in(path: str) -> Iterator[str]:
    """A file, or all below a folder but hidden files, runs and installed packages."""
    if os.path.isfile(path):
        yield path
    for parent, folders, names in os.walk(path):
        if is_run(folders + names) or "pyvenv.cfg" in names:
            folders.clear()
            continue
        folders[:] = sorted(each for each in folders if not each.startswith((".", "__pycache__")))
        files = (f"{parent}/{name}" for name in sorted(names) if not name.startswith("."))
        yield from filter(os.path.isfile, files)
