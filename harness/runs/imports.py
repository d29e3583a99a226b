"""Finds the imports and the string literals in the user's code, without running it."""

import ast
import importlib.machinery
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from harness import usercode

_FINDS_ITSELF = re.compile(
    rb"__file__|__path__|__spec__|__import__|importlib|pkgutil|pkg_resources|inspect\.get"
)


@dataclass
class Code:
    files: set[Path] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    other_imports: set[str] = field(default_factory=set)
    """The dotted names that it imports from outside its own folders."""


def finds_its_folder(code: Iterable[Path]) -> bool:
    """Whether the code may reach nearby files other than by importing them. Compiled code may."""
    return any(file.suffix != ".py" or _FINDS_ITSELF.search(file.read_bytes()) for file in code)


def follow(files: Iterable[Path], roots: list[Path], names: Iterable[str] = ()) -> Code:
    """Collect the files, the named modules, and all that they may import from the roots."""
    code, queue = Code(), [*files, *(file for name in names for file in _modules(name, roots))]
    while queue:
        file = queue.pop()
        if (
            file in code.files
            or usercode.is_library(file)
            or not any(map(file.is_relative_to, roots))
        ):
            continue
        code.files.add(file)
        for node in _nodes(file):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level, module = getattr(node, "level", 0), getattr(node, "module", None)
                for name in (".".join(filter(None, (module, each.name))) for each in node.names):
                    found = _modules(
                        name, list(file.parents)[level - 1 : level] if level else roots
                    )
                    code.other_imports.update([] if found or level else [name])
                    queue += found
            elif text := _string(node):
                code.strings.add(text)
                queue += _modules(text, roots) if ":" in text else []
    return code


def from_other_folders(names: set[str], path: list[str]) -> tuple[dict[Path, Path], set[Path]]:
    """Find the user's modules of those names on the import path, as in the working directory.

    Returns each file that would work from a copy, with the path that it is imported by, and the
    modules and packages that would not, as they look for files beside them.
    """
    roots = [
        each for each in map(Path, map(os.path.abspath, path)) if not usercode.is_library(each)
    ]
    movable: dict[Path, Path] = {}
    fixed, queue, seen = set(), sorted(names), set(names)
    while queue:
        name = queue.pop()
        if not (root := next((each for each in roots if _modules(name, [each])), None)):
            continue
        code = follow([], [root], [name])
        if finds_its_folder(code.files):
            first = _modules(name, [root])[0]
            fixed.add(first.parent if first.stem == "__init__" else first)
        else:
            movable |= {file: file.relative_to(root) for file in with_packages(code.files)}
            queue += code.other_imports - seen
            seen |= code.other_imports
    # Copying only a part of a package would hide the rest of it.
    kept = {file: name for file, name in movable.items() if fixed.isdisjoint(file.parents)}
    return kept, fixed


def with_packages(files: set[Path]) -> set[Path]:
    """Add the other modules of the files' packages, which a library or a pickle may import."""
    packages = {file.parent for file in files if (file.parent / "__init__.py").is_file()}
    found = set(files)
    while packages:
        entries = list(packages.pop().iterdir())
        found |= {each for each in entries if each.suffix == ".py" and each.is_file()}
        packages |= {e for e in entries if os.path.isfile(e / "__init__.py") and not e.is_symlink()}
    return found


def _nodes(file: Path) -> Iterable[ast.AST]:
    with suppress(SyntaxError, ValueError):  # A module that is never imported may be broken.
        return ast.walk(ast.parse(file.read_bytes())) if file.suffix == ".py" else ()
    return ()


def _string(node: ast.AST) -> str | None:
    if isinstance(node, ast.JoinedStr):
        return "".join(_string(part) or "{}" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _modules(name: str, roots: list[Path]) -> list[Path]:
    """The files that importing `a.b.c`, or loading `a.b:C`, would run."""
    parts = name.partition(":")[0].removesuffix(".*").split(".")
    if not all(part.isidentifier() for part in parts):
        return []
    stems = (root.joinpath(*parts[: n + 1]) for root in roots for n in range(len(parts)))
    endings = ["/__init__.py", *importlib.machinery.all_suffixes()]
    files = (Path(f"{stem}{ending}") for stem in stems for ending in endings)
    return [file for file in files if os.path.isfile(file) and not usercode.is_library(file)]
