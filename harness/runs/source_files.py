"""Finds the user's files that a run needs: the code, and the data beside it.

It combines two sources. The checks before training show what is imported and opened early. The
code's own imports and strings show what may be read later, or by native code.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from harness import usercode
from harness.runs import imports

MAX_DATA_BYTES = 100 << 20
MAX_FILES_IN_A_FOLDER = 5000
_MAX_LEVELS_UP = 3
_LEVEL_UP = re.compile(rb"\.parent\b|dirname\(|pardir|(?<=[\"'/])\.\.(?=[\"'/])|parents\[(\d)")
_ANY_LEVEL_UP = re.compile(rb"\.parents\b(?!\[)")
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%\d*[sd]")
_NAMES_OTHER_FILES = {".xml", ".urdf", ".sdf", ".sumocfg", ".cfg", ".ini", ".toml", ".json"}
_NAMES_OTHER_FILES |= {".yaml", ".yml"}


class _Accesses:
    """The absolute paths that Python has opened or listed while the user's code was checked."""

    def __init__(self) -> None:
        self.read: set[str] = set()
        self.written: set[str] = set()
        self._is_on = self._is_hooked = False

    @contextmanager
    def recorded(self) -> Iterator[None]:
        if not self._is_hooked:
            sys.addaudithook(self._note)  # Python cannot remove one.
        self._is_on = self._is_hooked = True
        try:
            yield
        finally:
            self._is_on = False

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if self._is_on and event in ("open", "os.listdir", "os.scandir"):
            path = arguments[0]
            if isinstance(path, str | bytes | os.PathLike) and os.path.isabs(path):
                writes = event == "open" and arguments[2] & os.O_WRONLY
                (self.written if writes else self.read).add(os.path.normpath(os.fsdecode(path)))


accesses = _Accesses()


@dataclass
class Selection:
    top: Path
    """The folder that holds all the others."""
    root: Path
    """The folder that the code is imported from."""
    code: set[Path]
    borrowed: dict[Path, Path]
    """Modules from other folders of the import path, with the places that they get in `root`."""
    not_frozen: set[Path]
    """Modules from other folders that would not work from a copy, and so are not copied."""
    data: set[Path] = field(default_factory=set)
    whole_folders: set[Path] = field(default_factory=set)
    """The folders of which `data` has every file."""
    left_out: set[Path] = field(default_factory=set)
    """Files and folders that the code reads, but that are too large, or hidden."""


def select(root: Path, files: Iterable[Path], texts: Iterable[str], room: int) -> Selection:
    """Choose what to copy for `files`, which are imported from `root`.

    `texts` are the strings in the settings, and data may take up to `room` bytes.
    """
    texts, top = set(texts), root
    code = imports.follow({*files, *usercode.files_below(root)}, [root], texts)
    # Imports list the folders of the import path, and read the modules there.
    read = {each for each in accesses.read if not each.endswith((".py", ".pyc"))}
    opened = set(map(Path, read - set(map(os.path.abspath, sys.path))))
    if reads_data := imports.finds_its_folder(code.files):
        top = _top(root, code.files, _names(code.strings | texts), opened)
    if top != root:
        code = imports.follow(code.files | usercode.files_below(top), [root, top], texts)
    borrowed, not_frozen = imports.from_other_folders(code.other_imports, sys.path)
    selection = Selection(top, root, imports.with_packages(code.files), borrowed, not_frozen)
    if reads_data:
        folders = {each for file in code.files for each in file.parents if each.is_relative_to(top)}
        named = _named_in(folders, _names(code.strings | texts), _patterns(code.strings))
        candidates = (opened | named) - selection.code - folders
        wanted = {p for p in candidates if p.is_relative_to(top) and not _is_never_data(p, top)}
        _add_data(selection, wanted, opened, room)
    return selection


def _add_data(selection: Selection, wanted: set[Path], opened: set[Path], room: int) -> None:
    """Add data until `room` is used: opened files first, then the smallest. No folder is split."""
    outermost = [path for path in wanted if wanted.isdisjoint(path.parents)]
    listed = {path: _files_of(path) for path in outermost}
    contents = {path: files for path, (files, _) in listed.items()}
    sizes = {path: sum(file.stat().st_size for file in files) for path, files in contents.items()}
    for path in sorted(outermost, key=lambda path: (path not in opened, sizes[path], path)):
        # A hidden file such as .env may hold secrets, and a run gets passed around.
        is_hidden = any(part.startswith(".") for part in path.relative_to(selection.top).parts)
        if is_hidden or sizes[path] > room or len(contents[path]) > MAX_FILES_IN_A_FOLDER:
            selection.left_out.add(path)
            continue
        room -= sizes[path]
        selection.data.update(contents[path])
        if listed[path][1]:
            selection.whole_folders.add(path)


def _files_of(path: Path) -> tuple[list[Path], bool]:
    """The input files in a folder, and whether it has nothing else. Stops early at too many."""
    if not path.is_dir():
        return [path], False
    found: list[Path] = []
    is_whole = True
    for parent, folders, names in os.walk(path, followlinks=True):
        entries = [Path(parent, name) for name in folders + names if name != "__pycache__"]
        inputs = [e for e in entries if not (e.name.startswith(".env") or _is_never_data(e, path))]
        is_whole &= bool(entries) and len(inputs) == len(entries)
        folders[:] = [each.name for each in inputs if each.is_dir()]
        found += [each for each in inputs if each.is_file()]
        if len(found) > MAX_FILES_IN_A_FOLDER:
            break
    return found, is_whole


def _is_never_data(path: Path, top: Path) -> bool:
    """Whether the path is an output, a pipe or socket, a cache, a run, or a library."""
    if str(path) in accesses.written or not (os.path.isfile(path) or os.path.isdir(path)):
        return True
    folders = [each for each in (path, *path.parents) if each != top and each.is_relative_to(top)]
    markers = ("pyvenv.cfg", "conda-meta", ".lock")
    return usercode.is_library(path) or any(
        each.name in ("__pycache__", ".git") or any(os.path.exists(each / m) for m in markers)
        for each in folders
    )


def _top(root: Path, code: set[Path], names: set[str], opened: set[Path]) -> Path:
    """The highest folder in which the code uses a file: the root, or one above it."""
    levels = max((_levels_up(f) - len(f.relative_to(root).parts) for f in code), default=0)
    top = inner = root
    for folder in list(root.parents)[:-1][: max(0, min(levels, _MAX_LEVELS_UP))]:
        beside = {name for name in names - {inner.name} if not os.path.exists(top / name)}
        used = (each for each in opened | usercode.files_below(folder) if folder in each.parents)
        used = (each for each in used if not each.is_relative_to(inner) and each.is_file())
        if any(os.path.exists(folder / name) for name in beside) or any(
            not _is_never_data(each, folder) for each in used
        ):
            top = folder
        inner = folder
    return top


def _levels_up(file: Path) -> int:
    """An upper bound on the number of folders that the code goes up from its own path."""
    text = file.read_bytes() if file.suffix == ".py" else b""
    unknown = bool(_ANY_LEVEL_UP.search(text)) * len(file.parts)
    return unknown + sum(int(n or 0) + 1 for n in _LEVEL_UP.findall(text))


def _names(strings: set[str]) -> set[str]:
    relative = (text for text in strings if "\n" not in text and "://" not in text)
    return {part for text in relative for part in text.split("/")} - {"", ".", ".."}


def _patterns(strings: set[str]) -> set[str]:
    """`level_{}.txt`, `*.csv` and `.npy`, as globs."""
    globs = {_PLACEHOLDER.sub("*", name) for name in _names(strings) if " " not in name}
    globs |= {f"*{name}" for name in globs if re.fullmatch(r"(\.\w+)+", name)}
    return {each for each in globs if "*" in each and len(re.findall(r"[^\W_]", each)) > 1}


def _named_in(folders: set[Path], names: set[str], patterns: set[str]) -> set[Path]:
    """The entries that the code names, and those named in them, such as a scene's meshes."""
    entries = {folder / name for folder in folders for name in _listed(folder)}
    visible = {each for each in entries if not each.name.startswith(".")}
    found = {each for each in entries if each.name in names}
    found |= {each for each in visible if any(fnmatchcase(each.name, p) for p in patterns)}
    queue = list(found)
    while queue:
        file = queue.pop()
        if file.suffix in _NAMES_OTHER_FILES and file.is_file() and file.stat().st_size < 1 << 20:
            words = set(re.findall(r"[\w.-]+", file.read_text(errors="replace")))
            queue += (more := {each for each in visible - found if each.name in words})
            found |= more
    return found


def _listed(folder: Path) -> list[str]:
    with suppress(PermissionError):
        return os.listdir(folder)
    return []
