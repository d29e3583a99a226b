"""The record of the files that a run has used, and their copies in `source/`."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from os.path import realpath
from pathlib import Path
from typing import Literal

from harness import redaction
from harness.runs import atomic, migrate

SOURCE, ORIGINS, RECORD = "source", "source.json", "files.jsonl"
ELSEWHERE = "_elsewhere"
"""The folder in a copy that stands for `/`."""
CODE = (".py", ".so")
MAX_BYTES, MAX_FILES = 100 << 20, 5000

_DATA = (".csv", ".tsv", ".npy", ".npz", ".parquet")

Kind = Literal["read", "named", "unread", "handed", "included", "absent", "link", "free"]
"""How the code has used a path, which decides what a change of it means:

read, named   Python has read it, or an argument names it. The copy can take its place.
unread        It was looked for, or lies in a folder that is used. Native code may read it.
handed        It was given to native code, which may read or write it.
included      It is in `include`, and must not change.
absent, link  It did not exist, or was a link to a folder, and must stay so.
free          It holds credentials or the simulator's output, and may change.
"""


@dataclass(frozen=True)
class Entry:
    path: str
    """Where the original was."""
    kind: Kind
    place: str = ""
    """Where its copy is or would be, relative to the run."""
    is_copied: bool = False
    sha256: str | None = None
    size: int = 0
    changed_ns: int = 0
    names: list[str] | None = None
    """What a folder held, or where a link led."""

    @property
    def is_data(self) -> bool:
        return bool(self.sha256) and not self.path.endswith(CODE)

    def differs_from(self, path: str) -> bool:
        """Whether there is a file at that path, with other content."""
        if self.kind == "absent":
            return path == self.path and os.path.exists(path)
        if self.kind == "link":
            return path == self.path and os.path.isdir(path) and self.names != [realpath(path)]
        if not (self.sha256 and os.path.isfile(path)):
            return False
        is_untouched = path == self.path and os.stat(path).st_ctime_ns == self.changed_ns
        return not is_untouched and digest(path) != self.sha256


@dataclass
class Origin:
    """Where one folder of the copy came from. Each start with new code adds such a folder."""

    folder: str
    cwd: str | None = None
    import_path: list[str] = field(default_factory=list)
    whole_folders: list[str] = field(default_factory=list)


class KeptFiles:
    """Each process that trains appends to the record, and a path's last line holds."""

    def __init__(self, run: Path) -> None:
        self.run, self.cwd, self.origins = run, os.getcwd(), _origins(run)
        self.entries: dict[str, Entry] = {}
        self._read: set[tuple[str, str]] = set()
        self._position = self._bytes = self._files = 0
        self.refresh()
        if not (run / RECORD).exists():
            self.entries = {each.path: each for each in self._entries_of_copies()}

    def refresh(self) -> None:
        """Read the lines that have been added. One that a kill has cut short is passed over."""
        record = f"{self.run}/{RECORD}"
        with suppress(OSError):
            if os.path.getsize(record) > self._position:
                with open(record, "rb") as stream:
                    stream.seek(self._position)
                    *lines, unfinished = stream.read().split(b"\n")
                    self._position = stream.tell() - len(unfinished)
                for line in lines:
                    with suppress(ValueError):
                        self.add(atomic.checked(json.loads(line), Entry, record))

    def add(self, entry: Entry) -> None:
        if entry.is_copied and entry.path not in self.entries:
            self._bytes += entry.size
            self._files += 1
        if entry.kind == "read" and entry.sha256:
            self._read.add(_type(entry))
        self.entries[entry.path] = entry

    def append(self, entry: Entry) -> None:
        self.add(entry)
        with open(self.run / RECORD, "ab", buffering=0) as stream:
            stream.write(b"\n" + atomic.as_json(asdict(entry), None))

    def write(self) -> None:
        origins = {name: asdict(origin) for name, origin in self.origins.items()}
        atomic.replace(self.run / ORIGINS, atomic.as_json(origins))
        lines = (atomic.as_json(asdict(entry), None) for entry in self.entries.values())
        atomic.replace(self.run / RECORD, b"".join(lines))

    def find(self, path: str) -> Entry | None:
        return next(filter(None, map(self.entries.get, self.names_of(path))), None)

    def names_of(self, path: str) -> Iterator[str]:
        """What a path may have been in training, if it is relative or made from `__file__`."""
        yield self.original_of(path)
        for name, origin in reversed(self.origins.items()):
            if origin.cwd and origin.cwd != self.cwd:
                yield _moved(path, self.cwd, origin.cwd)
            yield _moved(path, f"{self.run}/{name}", origin.folder)

    def original_of(self, path: str | Path) -> str:
        """The path itself, unless it is in the copy."""
        for name, origin in reversed(self.origins.items()):
            for copy, original in ((f"{name}/{ELSEWHERE}", "/"), (name, origin.folder)):
                if f"{path}/".startswith(f"{self.run}/{copy}/"):
                    return _moved(str(path), f"{self.run}/{copy}", original)
        return str(path)

    def places_of(self, original: str) -> Iterator[str]:
        """Where each folder of the copy would have it, the newest first."""
        for name, origin in reversed(self.origins.items()):
            if Path(original).is_relative_to(origin.folder):
                yield _moved(original, origin.folder, f"{self.run}/{name}")
            else:
                yield f"{self.run}/{name}/{ELSEWHERE}{original}"

    def place_of(self, original: str) -> str:
        return next(self.places_of(original))

    def copy_of(self, entry: Entry) -> str | None:
        """The run's own copy, or a file that the user has put in its place."""
        copy = f"{self.run}/{entry.place}"
        return copy if entry.place and "../" not in entry.place and os.path.exists(copy) else None

    def changed(self) -> list[tuple[Entry, str]]:
        """Each file that is otherwise than it was kept, with the path at which it is now."""
        cwd = self.origins[SOURCE].cwd if self.origins else None
        found = []
        for entry in self.entries.values():
            places = entry.path, _moved(entry.path, cwd or self.cwd, self.cwd), self.copy_of(entry)
            path = next((each for each in places if each and os.path.exists(each)), entry.path)
            if entry.differs_from(path):
                found.append((entry, path))
        return found

    def may_be_native(self, entry: Entry) -> bool:
        """Whether native code may read the original, for which Python cannot give it the copy."""
        if entry.kind == "unread":
            return not (os.path.dirname(entry.path) in self.entries and self.is_like_read(entry))
        return entry.kind in ("handed", "included")

    def is_like_read(self, entry: Entry) -> bool:
        return _type(entry) in self._read

    def can_stand_in(self, entry: Entry) -> bool:
        """Whether all that read the file will get its copy."""
        is_beside_code = not self.origins[SOURCE].cwd  # An older run copied no other files.
        has_copy = entry.is_copied and bool(self.copy_of(entry))
        return has_copy and (is_beside_code or not self.may_be_native(entry))

    def keep(self, path: str, kind: Kind) -> Entry:
        """Copy a file if it may be copied and there is room. Otherwise only its hash is kept."""
        place, status = self.place_of(path), os.stat(path)
        inner, is_code = os.path.relpath(place, self.run), path.endswith(CODE)
        shared = os.path.commonpath([path, list(self.origins.values())[-1].folder])
        names = path.removeprefix(shared.rstrip("/")), f"/{Path(path).resolve().name}"
        is_named_secret = any(map(redaction.is_credentials_file, names))
        if kind == "free" or (is_named_secret and not _is_data(path)):
            return Entry(path, "free", inner)
        if os.path.isdir(path):
            os.makedirs(place, exist_ok=True)
            return Entry(path, "read", inner, names=os.listdir(path))
        has_room = self._bytes + status.st_size <= MAX_BYTES and self._files < MAX_FILES
        is_hidden = any("/." in name for name in names)
        may_copy = has_room and not (is_code or is_named_secret or self.is_private(path))
        is_copied = not is_hidden and (is_code or (may_copy and not redaction.is_in_file(path)))
        if is_copied:
            copy_file(path, place)
        sha256 = digest(place if is_copied else path)
        return Entry(path, kind, inner, is_copied, sha256, status.st_size, status.st_ctime_ns)

    def is_private(self, path: str) -> bool:
        """Whether only its owner may read it. That means nothing if the code is so too."""
        code = (each for each in self.entries if each.endswith(CODE) and os.path.exists(each))
        return not os.stat(path).st_mode & 0o44 and bool(
            os.stat(next(code, self.run)).st_mode & 0o44
        )

    def _entries_of_copies(self) -> Iterator[Entry]:
        """For a run with no record. Its links to the originals are no copies."""
        for name, origin in self.origins.items():
            whole = [self.run / name / each for each in origin.whole_folders]
            for path in (self.run / name).rglob("*"):
                original, place = self.original_of(path), str(path.relative_to(self.run))
                if path.is_dir() and any(map(path.is_relative_to, whole)):
                    yield Entry(original, "read", place, names=os.listdir(path))
                elif path.is_file() and not path.is_symlink() and path.suffix != ".pyc":
                    kind: Kind = "read" if path.suffix in CODE else "unread"
                    yield Entry(original, kind, place, True, digest(path), path.stat().st_size)


def digest(path: str | Path) -> str:
    status = os.stat(path)
    return _digest(path, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=20_000)
def _digest(path: str | Path, _size: int, _changed_ns: int) -> str:
    with open(path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def copy_file(path: str, place: str) -> None:
    """With the original's mode. Another process may be copying or reading the same file."""
    os.makedirs(os.path.dirname(place), exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=os.path.dirname(place)) as folder:
        draft = shutil.copyfile(path, f"{folder}/draft")
        with suppress(PermissionError):  # A Windows drive has no modes.
            os.chmod(draft, os.stat(path).st_mode & 0o755)
        os.replace(draft, place)


@lru_cache(maxsize=20_000)
def _moved(path: str, old_folder: str, new_folder: str) -> str:
    return os.path.normpath(os.path.join(new_folder, os.path.relpath(path, old_folder)))


def _is_data(path: str) -> bool:
    """Whether a file with a name such as `token.csv` or `maze.env` looks like no credentials."""
    if not os.path.isfile(path):
        return False
    return path.endswith(_DATA) or (
        Path(path).suffix == ".env" and b"=" not in Path(path).read_bytes()
    )


def _type(entry: Entry) -> tuple[str, str]:
    """Code that reads one of a listed folder's maps through Python will read the others so."""
    return os.path.dirname(entry.path), os.path.splitext(entry.path)[1]


def _origins(run: Path) -> dict[str, Origin]:
    if (run / ORIGINS).exists():
        stored = atomic.read_json(run / ORIGINS, dict[str, Origin])
        return {name: each for name, each in stored.items() if re.fullmatch(r"source(/\d+)?", name)}
    if not (run / SOURCE).exists():
        return {}
    return {SOURCE: Origin(str(migrate.original_folder(run) or run / SOURCE))}
