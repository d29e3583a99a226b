"""Finds the user's modules by their import statements, also those that have yet to run."""

import ast
import hashlib
import importlib.machinery
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from harness import usercode


def files_of(references: Iterable[str]) -> set[str]:
    """The user's files that those references name, and all that they may import."""
    named = (usercode.file_of(each) or usercode.file_of_module(each) for each in references)
    files = (file for file in named if file and file.is_file())
    return {each for file in files for each in follow(file, import_path())}


def import_path() -> list[str]:
    return [each for each in map(os.path.abspath, sys.path) if not usercode.is_library(each)]


def identity(reference: str) -> str:
    """Identify code by a hash of all that it imports, so that moving it changes nothing."""
    file = usercode.file_of(reference := usercode.as_file(reference))
    if not (file and file.is_file()):
        return reference
    # Git may change the line endings.
    contents = sorted(b"\n".join(Path(each).read_bytes().splitlines()) for each in follow(file))
    return f"{hashlib.sha256(b''.join(contents)).hexdigest()[:16]}:{reference.rpartition(':')[2]}"


def follow(file: Path, path: Sequence[str] = ()) -> set[str]:
    """The file, and all that it may import from its own root and from the folders in `path`."""
    found, queue, roots = {file}, [file], [usercode.import_root(file), *map(Path, path)]
    while queue:
        for name, level in _statements(importer := queue.pop()):
            folders = importer.parents[level - 1 : level] if level else roots
            queue += (new := _modules(name, folders) - found)
            found |= new
    return set(map(str, found))


def _statements(file: Path) -> Iterator[tuple[list[str], int]]:
    """The parts of each dotted name, and the number of dots before it."""
    if file.with_name("__init__.py").is_file():
        yield from ((["__init__"], level) for level in (1, 2))
    with suppress(SyntaxError, ValueError):  # A module that is never imported may be broken.
        for node in ast.walk(ast.parse(file.read_bytes())) if file.suffix == ".py" else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                level, module = getattr(node, "level", 0), getattr(node, "module", None)
                for each in node.names:
                    yield ".".join(filter(None, (module, each.name))).split("."), level


def _modules(name: list[str], folders: Sequence[Path]) -> set[Path]:
    """The files that importing `a.b.c` would run, from the first folder that has any."""
    endings = ["/__init__.py", *importlib.machinery.all_suffixes()]
    for folder in folders:
        stems = (os.path.join(folder, *name[: count + 1]) for count in range(len(name)))
        if files := [stem + e for stem in stems for e in endings if os.path.isfile(stem + e)]:
            return {Path(file) for file in files if not usercode.is_library(file)}
    return set()
