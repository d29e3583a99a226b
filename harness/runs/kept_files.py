"""The files that a run has read: their record, their copies, and whether one has changed."""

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
from pathlib import Path
from typing import Literal

from harness import redaction
from harness.runs import atomic, migrate
from harness.runs.directory import is_run

SOURCE, ORIGINS, RECORD = "source", "source.json", "files.jsonl"
ELSEWHERE = "_elsewhere"
"""The folder in a copy that stands for `/`."""
MAX_BYTES, MAX_FILES = 100 << 20, 5000
_CREDENTIALS = re.compile(
    r"(?i)/(\.env[^/]*|[^/]*\.(env|pem|key|p12|pfx|ppk|jks|keystore)|id_(rsa|dsa|ecdsa|ed25519)[^/]*"
    r"|[^/]*(credential|secrets|password|api_?key|service.?account)[^/]*|kaggle\.json"
    r"|([^/]*[-_.])?(token|creds)(\.[^/.]*)?|\.(netrc|pypirc|npmrc|pgpass|htpasswd|s3cfg)"
    r"|(\.(ssh|aws|gnupg|kube|docker)|secrets|credentials)/.*)$"
)
_MAY_BE_SECRET = re.compile(r"key|pass|pw|token|secret|auth|cred|bearer|://|sk-|ghp_|akia|hf_")
_ASSIGNMENT = re.compile(
    r"(?<![\w.-])([\w.-]{2,60}+)[\"']?[ \t]*+[=:][ \t]*+([\"']?)([^\s\"',]{6,}+)"
)

Kind = Literal[
    "code", "module", "read", "listed", "named", "unseen", "included", "private", "output"
]
"""`code` is what the settings name and what that imports, and a `module` any other Python file.
Python has opened what is `read`, and a `listed` file lies in a folder that it has used. Native code
may read what is `named` by an argument, which the run can replace, or what is `unseen` or
`included`, which it cannot. An `output` was written by the user's code. A `private` file holds
credentials."""


@dataclass(frozen=True)
class Entry:
    path: str
    """Where the original was."""
    kind: Kind
    place: str = ""
    """Where its copy is or would be, relative to the run."""
    is_copied: bool = False
    sha256: str | None = None
    """Of its content, or of the names in a folder."""
    size: int = 0
    changed_ns: int = 0

    def matches(self, path: Path) -> bool:
        """Whether that file is as this one was."""
        try:
            status = path.stat()
            is_untouched = (status.st_size, status.st_ctime_ns) == (self.size, self.changed_ns)
            return (is_untouched and str(path) == self.path) or digest(path) == self.sha256
        except OSError:
            return False


@dataclass
class Origin:
    """Where one folder of the copy came from."""

    folder: str
    cwd: str | None = None
    import_path: list[str] = field(default_factory=list)


class KeptFiles:
    """Each process that trains appends to the record, and a path's last line holds."""

    def __init__(self, run: Path) -> None:
        self.run, self.origins = run, _origins(run)
        self.entries: dict[str, Entry] = {}
        self._position = self._bytes = self._files = 0
        self.refresh()
        if not (run / RECORD).exists():
            self.entries = {each.path: each for each in self._entries_of_copies()}

    def refresh(self) -> None:
        """Read the lines that have been added. One that a kill has cut short is passed over."""
        record, text = f"{self.run}/{RECORD}", b""
        with suppress(OSError):
            if os.path.getsize(record) > self._position:
                with open(record, "rb") as stream:
                    stream.seek(self._position)
                    text = stream.read()
        self._position += (end := text.rfind(b"\n") + 1)
        for line in text[:end].splitlines():
            with suppress(ValueError):
                self.add(atomic.checked(json.loads(line), Entry, record))

    def add(self, entry: Entry) -> None:
        if entry.is_copied and entry.path not in self.entries:
            self._bytes, self._files = self._bytes + entry.size, self._files + 1
        self.entries[entry.path] = entry

    def append(self, entry: Entry) -> None:
        """Raises OSError if the run is not there."""
        with open(os.open(self.run / RECORD, os.O_WRONLY | os.O_APPEND), "wb", 0) as stream:
            stream.write(b"\n" + atomic.as_json(asdict(entry), None))
        self.add(entry)

    def write(self) -> None:
        origins = {name: asdict(origin) for name, origin in self.origins.items()}
        atomic.replace(self.run / ORIGINS, atomic.as_json(origins))
        lines = (atomic.as_json(asdict(entry), None) for entry in self.entries.values())
        atomic.replace(self.run / RECORD, b"".join(lines))

    def folders(self) -> dict[Path, Path]:
        """Each folder of the copy with its original, the inner and the newer ones first."""
        found: dict[Path, Path] = {}
        for name, origin in reversed(self.origins.items()):
            found |= {self.run / name / ELSEWHERE: Path("/"), self.run / name: Path(origin.folder)}
        return found

    def original_of(self, path: Path) -> Path:
        """The path itself, unless it is in the copy."""
        if not str(path).startswith(f"{self.run}/{SOURCE}"):
            return path
        pairs = (pair for pair in self.folders().items() if path.is_relative_to(pair[0]))
        return next((original / path.relative_to(copy) for copy, original in pairs), path)

    def place_of(self, original: Path) -> Path:
        """Its place in the newest copy."""
        name, origin = list(self.origins.items())[-1]
        if original.is_relative_to(origin.folder):
            return self.run / name / original.relative_to(origin.folder)
        return self.run / name / ELSEWHERE / original.relative_to("/")

    def copy_of(self, entry: Entry) -> Path | None:
        """The run's own copy, or a file that the user has put in its place."""
        is_there = entry.place and ".." not in Path(entry.place).parts
        return self.run / entry.place if is_there and (self.run / entry.place).exists() else None

    def keep(self, original: Path, kind: Kind, content: Path) -> Entry:
        """Copy a file if it may be copied and there is room. Otherwise only its hash is kept."""
        place = content if content.is_relative_to(self.run / SOURCE) else self.place_of(original)
        status = content.stat()
        name, is_code = str(place.relative_to(self.run)), kind in ("code", "module")
        origin = self.origins[next(reversed(self.origins))]
        inner = original.relative_to(os.path.commonpath([original, origin.folder]))
        names = f"/{inner}", f"/{content.resolve().name}"
        if kind == "private" or (not is_code and any(map(_CREDENTIALS.search, names))):
            return Entry(str(original), "private", name)
        has_room = self._bytes + status.st_size <= MAX_BYTES and self._files < MAX_FILES
        is_copied = "/." not in "".join(names) and (
            is_code or (has_room and not _has_secret(content))
        )
        if is_copied and content != place:
            _copy(content, place)
        sha256 = digest(place if is_copied and content.is_file() else content)
        changed_ns = status.st_ctime_ns if content == original else 0
        return Entry(str(original), kind, name, is_copied, sha256, status.st_size, changed_ns)

    def _entries_of_copies(self) -> Iterator[Entry]:
        """For a run with no record. Its links to the originals are no copies."""
        for name in self.origins:
            for path in (each for each in contents(self.run / name) if not each.is_symlink()):
                if path.is_file():
                    kind: Kind = "code" if path.suffix in (".py", ".so") else "listed"
                    place, size = str(path.relative_to(self.run)), path.stat().st_size
                    yield Entry(str(self.original_of(path)), kind, place, True, digest(path), size)


def contents(folder: Path) -> Iterator[Path]:
    """A file, or a folder and what is in it, without hidden files, runs and installed packages."""
    yield from [folder] if folder.is_file() else ()
    for parent, folders, names in os.walk(folder):
        if is_run(folders + names) or "pyvenv.cfg" in names:
            folders.clear()
            continue
        folders[:] = _visible(folders)
        yield Path(parent)
        yield from filter(os.path.isfile, (Path(parent, name) for name in _visible(names)))


def digest(path: Path) -> str:
    status = path.stat()
    return _digest(path, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=20_000)
def _digest(path: Path, _size: int, _changed_ns: int) -> str:
    if path.is_dir():
        return hashlib.sha256(os.fsencode("/".join(_visible(os.listdir(path))))).hexdigest()
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith(".") and name != "__pycache__")


def may_hold_secrets(file: Path) -> bool:
    is_named_so = file.suffix != ".py" and _CREDENTIALS.search(f"/{file.name}")
    return bool(is_named_so) or _has_secret(file)


def _has_secret(file: Path) -> bool:
    """Only a small file is searched, as one of settings would be."""
    if file.is_dir() or file.stat().st_size > 1 << 17:
        return False
    text = file.read_bytes().decode(errors="replace")
    if not _MAY_BE_SECRET.search(text.lower()):  # This is ten times as fast as the rest.
        return redaction.blanked(text) != text
    is_code = file.suffix == ".py"  # There only a value in quotes is a literal.
    for name, quote, value in _ASSIGNMENT.findall(text):
        is_plain = re.fullmatch(r"[a-z_]+|\$\{.*", value) and not redaction.is_secret([name], "x")
        if (quote or not is_code) and not is_plain and redaction.is_secret([name], value):
            return True
    return (not is_code and any(redaction.spans_within(text))) or redaction.blanked(text) != text


def _copy(content: Path, place: Path) -> None:
    """With the original's mode. Another process may be copying or reading the same file."""
    (place if content.is_dir() else place.parent).mkdir(parents=True, exist_ok=True)
    if content.is_file():
        with tempfile.TemporaryDirectory(prefix=".", dir=place.parent) as folder:
            draft = Path(shutil.copyfile(content, Path(folder, place.name)))
            with suppress(PermissionError):  # A Windows drive has no modes.
                draft.chmod(content.stat().st_mode & 0o755)
            draft.replace(place)


def _origins(run: Path) -> dict[str, Origin]:
    if (run / ORIGINS).exists():
        stored = atomic.read_json(run / ORIGINS, dict[str, Origin])
        return {name: each for name, each in stored.items() if re.fullmatch(r"source(/\d+)?", name)}
    if not (run / SOURCE).exists():
        return {}
    return {SOURCE: Origin(str(migrate.original_folder(run) or run / SOURCE))}
