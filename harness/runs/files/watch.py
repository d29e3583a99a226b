"""The rule for a run's files: a file is kept when the user's code first uses it, and every later
use gets what was kept, or is refused."""

import itertools
import os
import re
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harness import redaction
from harness.errors import ConfigError
from harness.runs.directory import is_run
from harness.runs.files.kept import CODE, MAX_FILES, RECORD, Entry, KeptFiles, Kind

_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/lib/", "/lib64/", "/bin/", "/run/")
_OF_TOOLS = re.compile(
    r"/(\.config|\.git|\.venv|__pycache__"
    r"|\.cache/(fontconfig|huggingface|jax|matplotlib|numba|pip|torch\w*|triton|uv|warp))/"
)
_MAX_ENTRIES = 4 * MAX_FILES
"""Beyond this, no more is recorded of files that are only looked for or written."""
_CLOCK_OF_FILES = 5
"""Linux's CLOCK_REALTIME_COARSE, which lags the usual clock by some milliseconds."""
_RANKS = {"read": 1, "handed": 2}
_MAX_FOLDER_BYTES = 2 << 30


class Watch:
    """What changes after `since_ns` and before its first reading is the simulator's own output."""

    def __init__(self, kept: KeptFiles, project: str, since_ns: int) -> None:
        self.kept, self.project, self.since_ns = kept, project, since_ns
        self.is_training = False
        self.waiting: dict[str, Kind] = {}
        """What has been used while there was no run to keep it in."""
        self.native_since_ns: int | None = None
        """When this process first started a program or loaded the user's native code."""
        self.announced: set[str] = set()
        self._blanked: set[str] = set()
        self._missing = {path for path in kept.entries if not os.path.exists(path)}
        self._are_originals_intact = all(
            os.path.exists(each.path) and not each.differs_from(each.path)
            for each in kept.entries.values()
            if kept.may_be_native(each) and kept.copy_of(each)
        )

    def read(self, path: str) -> str:
        """The file to read in place of that one."""
        entry = self.settled(path)
        if not (entry and entry.is_copied):
            self._blank_credentials(path, entry)
        if not entry:
            self.note(found := self.locate(path))
            return found
        if entry.kind in ("unread", "named"):
            self.record(replace(entry, kind="read"))
        return self.version_of(path, entry)

    def version_of(self, path: str, entry: Entry) -> str:
        """The original while it is as it was kept, and otherwise the copy. Code is the copy."""
        if path.endswith(CODE) and entry.is_copied and (copy := self.kept.copy_of(entry)):
            return copy
        found = self.locate(path, entry)
        if not (entry.sha256 and entry.differs_from(found)):
            return found
        if entry.is_copied and (copy := self.kept.copy_of(entry)) and not entry.differs_from(copy):
            return copy
        raise self.refusal(entry, found)

    def write(self, path: str) -> None:
        """Treat the file as an output, and likewise such names in the list of its folder."""
        folder = os.path.dirname(path)
        if not os.path.exists(folder) and os.path.exists(self.locate(folder)):
            os.makedirs(folder, exist_ok=True)  # The code may have been told that it exists.
        if (entry := self.entry_for(path)) and entry.kind != "free":
            self.record(Entry(entry.path, "free"))
        if (listed := self.kept.find(folder)) and listed.names is not None:
            self._free_name(listed.path, os.path.basename(path))

    def remove(self, path: str) -> None:
        """As `write`, for all that a folder holds too."""
        inner = list(self.kept.entries) if os.path.isdir(path) else []
        for each in [path, *(each for each in inner if each.startswith(f"{path}/"))]:
            self.write(each)

    def hand_over(self, path: str) -> None:
        """Code that may read or write it unseen is about to get this path, which may be no file."""
        if not os.path.isfile(path):
            return
        if not (entry := self.settled(path)):
            self.note(path, "handed")
        elif entry.sha256 and entry.differs_from(path):
            raise self.refusal(entry, path)
        elif entry.kind in ("read", "named", "unread"):
            is_module = entry.kind == "read" and path.endswith(CODE)
            if path == entry.path and not is_module:
                self.record(replace(entry, kind="handed"))

    def start_native(self) -> None:
        """From now on, this process can change any file or folder unseen."""
        if self.native_since_ns is None:
            self.native_since_ns = time.clock_gettime_ns(_CLOCK_OF_FILES)
            for entry in list(self.kept.entries.values()):
                if entry.kind == "read" and entry.names is not None:
                    self.record(replace(entry, kind="handed"))

    def settled(self, path: str) -> Entry | None:
        """A path's entry. A file that native code may have changed becomes an output first."""
        entry = self.entry_for(path)
        if not entry or entry.kind in ("free", "included", "link"):
            return entry
        is_unread = entry.kind in ("named", "unread") and not self.kept.is_like_read(entry)
        if is_unread or entry.kind in ("handed", "absent"):
            since_ns = self.since_ns
        elif self.native_since_ns and not path.endswith(CODE):
            since_ns = self.native_since_ns
        else:
            return entry
        if entry.names is not None:
            self._free_new_names(entry.path, since_ns, entry.names)
            return entry
        if os.path.exists(entry.path):
            is_output = is_newer(entry.path, since_ns) and entry.differs_from(entry.path)
        else:
            was_there = bool(entry.sha256) and entry.path not in self._missing
            is_output = was_there and is_newer(os.path.dirname(entry.path), since_ns)
        return self.free(entry.path) if is_output else entry

    def free(self, path: str) -> Entry:
        """Treat a file as the simulator's output, which the user is then warned of."""
        self.record(entry := Entry(path, "free", changed_ns=time.time_ns()))
        return entry

    def is_free(self, folder: str, name: str) -> bool:
        """Whether the simulator writes that name in the folder, or ones like it."""
        entries = (self.kept.entries.get(f"{folder}/{each}") for each in (name, _pattern(name)))
        return any(each and each.kind == "free" and not each.place for each in entries)

    def module_path(self, file: str) -> str:
        """A module's `__file__`. Native code finds more beside the original than in the copy."""
        original = self.kept.original_of(file)
        return original if self._are_originals_intact and os.path.exists(original) else file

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
        if entry and entry.kind == "free":
            return next(filter(os.path.exists, places), path)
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
            kinds = self.waiting.get(path, kind), kind
            self.waiting[path] = max(kinds, key=lambda each: _RANKS.get(each, 0))
        elif (self.kept.run / RECORD).exists():
            with suppress(OSError):  # The recorder reports a full disk.
                self.keep(path, kind)

    def keep(self, path: str, kind: Kind) -> None:
        """Keep a file, or a folder's files. A folder that is `read` keeps its names too."""
        if path.startswith(f"{self.kept.run}/") or not self._is_users(path):
            return
        if kind == "link":
            return self.record(Entry(path, kind, names=[os.path.realpath(path)]))
        if kind in ("read", "absent") and not os.path.exists(path):
            is_new = not self.kept.find(path) and len(self.kept.entries) < _MAX_ENTRIES
            if is_new and self.is_in_project(path) and not self.is_free(*os.path.split(path)):
                self.record(Entry(path, "absent"))
            return
        is_listing = kind == "read" and os.path.isdir(path)
        if kind == "absent" or not (self.is_input(path) or (is_listing and self._has_inputs(path))):
            return
        if os.path.isdir(path) and (kind != "read" or self.is_in_project(path)):
            for each in self._files_in(path):
                self.keep(each, "unread")
        if (is_listing or os.path.isfile(path)) and not self.kept.find(path):
            with suppress(PermissionError, FileNotFoundError):  # The code cannot read it either.
                entry = self.kept.keep(path, kind)
                if entry.names is not None:
                    self._free_new_names(path, self.since_ns)
                    if self.native_since_ns or not entry.names:  # An empty one awaits output.
                        entry = replace(entry, kind="handed")
                self.record(entry)

    def record(self, entry: Entry) -> None:
        self.kept.add(entry)
        if self.is_training:
            with suppress(OSError):  # The recorder reports a full disk or a deleted run.
                self.kept.append(entry)

    def is_input(self, path: str) -> bool:
        """Whether it is the user's, and was there before the command began."""
        if not (os.path.isfile(path) or os.path.isdir(path)):
            return False
        return self._is_users(path) and (path.endswith(CODE) or not is_newer(path, self.since_ns))

    def is_in_project(self, path: str) -> bool:
        return f"{path}/".startswith((f"{self.project}/", f"{self.kept.cwd}/"))

    def refusal(self, entry: Entry, path: str) -> ConfigError:
        if entry.kind == "link":
            why = f"it led to {''.join(entry.names or ())}. Point it back"
        elif entry.kind == "absent":
            why = "it did not exist then. Remove it"
        elif not entry.is_copied:
            why = "the run has only its hash, as it is large, hidden or holds a secret. Put it back"
        elif path.startswith(f"{self.kept.run}/"):
            why = "it is the run's own copy. Put it back"
        else:
            why = f"native code may read it. Put it back from {self.kept.run / entry.place}"
        return ConfigError(
            f"{path} has changed since the run first used it, and {why}, or take it as it is now: "
            f"--set {shlex.quote(f'include={self.kept.original_of(path)}')}"
        )

    def _blank_credentials(self, path: str, entry: Entry | None) -> None:
        is_output = entry and not entry.place
        if not is_output and path not in self._blanked and os.path.isfile(path):
            is_private = self.is_input(path) and self.kept.is_private(path)
            if is_private or redaction.is_credentials_file(path):
                self._blanked.add(path)
                redaction.remember_file(path)

    def _is_users(self, path: str) -> bool:
        if path.startswith((*_SYSTEM, f"{sys.prefix}/")) and not self.is_in_project(path):
            return False
        inner = path.removeprefix(os.path.commonpath([path, self.project]).rstrip("/"))
        return not _OF_TOOLS.search(f"{inner}/")

    def _has_inputs(self, folder: str) -> bool:
        paths = (f"{folder}/{name}" for name in os.listdir(folder))
        return self.is_in_project(folder) and any(map(self.is_input, paths))

    def _free_new_names(self, folder: str, since_ns: int, known: list[str] | None = None) -> None:
        """Treat the names written since then as outputs. Warn of those beyond the `known` ones."""
        if is_newer(folder, since_ns):
            for name in set(os.listdir(folder)).difference(known or ()):
                path = f"{folder}/{name}"
                if self.is_free(folder, name) or not is_newer(path, since_ns):
                    continue
                if known is not None:
                    self._free_name(folder, name, time.time_ns())
                elif not (os.path.isdir(path) and self._has_inputs(path)):
                    self._free_name(folder, name)

    def _free_name(self, folder: str, name: str, changed_ns: int = 0) -> None:
        path = f"{folder}/{_pattern(name)}" if len(self.kept.entries) < _MAX_ENTRIES else folder
        if path == folder or path not in self.kept.entries:
            self.record(Entry(path, "free", changed_ns=changed_ns))

    def _files_in(self, folder: str) -> list[str]:
        """The folder's files, unless it is the project, is very large or is written to."""
        if any(Path(each).is_relative_to(folder) for each in (self.project, self.kept.cwd)):
            return []
        found = list(itertools.islice(files_in(folder), MAX_FILES + 1))
        is_small = len(found) <= MAX_FILES and sum(map(os.path.getsize, found)) <= _MAX_FOLDER_BYTES
        return found if is_small and all(map(self.is_input, found)) else []


def absolute(path: str) -> str:
    """As `os.path.abspath`, but `link/..` is the folder above the link's target."""
    head, dots, tail = f"{path}/".rpartition("/../")
    return os.path.abspath(f"{os.path.realpath(head + dots)}/./{tail}" if dots else path)


def is_newer(path: str, since_ns: int) -> bool:
    with suppress(OSError):
        return os.stat(path).st_ctime_ns >= since_ns
    return False


def _pattern(name: str) -> str:
    """`run_12.csv` becomes `run_*.csv`, as does a name with a hexadecimal id."""
    return re.sub(r"[a-f]*\d[\da-f]*", "*", name)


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
