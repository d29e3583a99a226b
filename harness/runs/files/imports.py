"""Follows the import statements in the user's code, also those that have yet to run."""

import ast
import importlib.machinery
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from harness import usercode


def follow(file: Path, roots: Sequence[Path]) -> set[Path]:
    """The file, and all that it may import from those folders of the import path."""
    found, queue = {file}, [file]
    while queue:
        for name, level in _statements(importer := queue.pop()):
            folders = importer.parents[level - 1 : level] if level else roots
            queue += (new := _modules(name, folders) - found)
            found |= new
    return found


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
