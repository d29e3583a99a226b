"""Loads the classes and functions that an experiment names, as `file.py:name` or `module:name`."""

import gc
import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import pkgutil
import re
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from harness import invocation
from harness.errors import ConfigError, HarnessError, explain
from harness.wording import closest

_FRAMEWORKS = ("tensorflow", "torch")
_LIBRARY_ROOTS = f"{Path(os.__file__).parent}/", f"{Path(__file__).parent}/"
_added_roots: set[Path] = set()
imported_for: dict[str, Path] = {}
"""The run for which each of the user's modules was imported."""


def is_installed(package: str) -> bool:
    """Whether a package is installed. A plain folder, which Python imports too, does not count."""
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None


def unblock_signals() -> None:
    """A private Ray's workers start with these blocked, and simulators would inherit that."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM, signal.SIGHUP})


class PathFinder(importlib.machinery.PathFinder):
    loader = importlib.machinery.SourceFileLoader
    """Loads the files that settings name."""

    @classmethod
    def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> Any:
        spec = super().find_spec(fullname, path, target)
        return None if fullname in _FRAMEWORKS and spec and spec.origin is None else spec


def hide_shadowing_folders() -> None:
    """Keep a folder called `tensorflow` from passing for the framework: RLlib would not import."""
    specs = filter(None, map(importlib.machinery.PathFinder.find_spec, _FRAMEWORKS))
    if any(spec.origin is None for spec in specs):
        install_finder(_finder)


_finder = PathFinder


def install_finder(finder: type[PathFinder]) -> None:
    """Put it in the place of Python's own."""
    global _finder
    replaced, _finder = (importlib.machinery.PathFinder, _finder), finder
    sys.meta_path[:] = [finder if each in replaced else each for each in sys.meta_path]


@contextmanager
def importing_quickly() -> Iterator[None]:
    """Pause garbage collection, which wastes a quarter of the time of a framework's import."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def file_of(reference: str) -> Path | None:
    """The file in `file.py:name`, or None for any other kind of reference."""
    location = reference.rpartition(":")[0]
    return Path(location) if location.endswith(".py") else None


def import_root(file: Path) -> Path:
    """The folder that must be on the import path: the nearest parent that is not a package."""
    root = file.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root


def load(reference: str, setting: str) -> Any:
    """Import the object. `setting` is the YAML path that errors name."""
    location, _, name = reference.rpartition(":")
    if not location or not name:
        raise ConfigError(f"{setting}: write {reference!r} as file.py:name or module:name.")
    module = load_module(location, setting)
    if not hasattr(module, name):
        hint = f" Did you mean {close}?" if (close := closest(name, dir(module))) else ""
        raise ConfigError(f"{setting}: {location} has no {name}.{hint}")
    return getattr(module, name)


def load_module(location: str, setting: str) -> ModuleType:
    """Import `file.py`, or a module by its name."""
    with user_code_errors(f"{setting}: importing {location} failed."), importing_quickly():
        if location.endswith(".py"):
            return _import_file(Path(location), setting)
        return import_module(location, setting)


def import_module(name: str, setting: str) -> ModuleType:
    """Import by name, looking in the working directory last."""
    _add_root(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        install = invocation.choose("Add its package to user/requirements.txt", "Install it")
        fix = f"{install}, or give a file: --set {setting}=FILE.py:NAME"
        parent, _, last = str(error.name).rpartition(".")
        siblings = pkgutil.iter_modules(getattr(sys.modules.get(parent), "__path__", []))
        if close := closest(last, (each.name for each in siblings)):
            fix = f"Did you mean {parent}.{close}?"
        raise ConfigError(f"{setting}: there is no module {error.name}. {fix}") from None


def as_file(reference: str) -> str:
    """A loaded `module:name` as `file.py:name`, if the module is from the working directory."""
    location, _, name = reference.rpartition(":")
    modules = _modules_below(Path.cwd())
    if not location and name in modules:  # A PettingZoo module.
        location = name
        name = "parallel_env" if hasattr(sys.modules[location], "parallel_env") else "env"
    if not (file := modules.get(location)):
        return reference
    # In a folder with no __init__.py, a module that is loaded as a file has no package.
    loses_package = import_root(file) != Path.cwd() and b"from ." in file.read_bytes()
    return reference if loses_package else f"{file}:{name}"


def file_of_module(reference: str) -> Path | None:
    """The file of a loaded `module:name`, if that is the user's own."""
    file = _origin(sys.modules.get(reference.partition(":")[0]))
    return Path(file) if file and os.path.isfile(file) and not is_library(file) else None


def _origin(module: Any) -> str | None:
    return getattr(getattr(module, "__dict__", {}).get("__spec__"), "origin", None)


def is_library(path: Path | str) -> bool:
    """Whether a path belongs to Python, to an installed package or to harness."""
    name = f"{path}/"
    installed = _installed_on(os.environ.get("PYTHONPATH", ""))
    return "-packages/" in name or name.startswith(_LIBRARY_ROOTS) or name.startswith(installed)


@cache
def _installed_on(python_path: str) -> tuple[str, ...]:
    """The packages and modules that `pip install --target` has put in those folders."""
    folders = [os.path.abspath(each) for each in python_path.split(os.pathsep) if each]
    return tuple(
        f"{folder}/{name}/"
        for folder in folders
        for record in Path(folder).glob("*.dist-info/RECORD")
        for name in set(re.findall(r"^\w[\w.-]*", record.read_text("utf-8"), re.MULTILINE))
    )


def forget_all_but(references: Iterable[str]) -> None:
    """Drop the code of other experiments, whose modules may have the same names as this one's."""
    kept = {import_root(file) for file in map(file_of, references) if file}
    for root in _added_roots - kept:
        _added_roots.remove(root)
        sys.path[:] = [entry for entry in sys.path if entry != str(root)]
        for name in _modules_below(root):
            _forget(name)
    for name, run in list(imported_for.items()):
        if not any(root.is_relative_to(run) for root in kept):
            _forget(name)
    importlib.invalidate_caches()


def _forget(name: str) -> None:
    imported_for.pop(name, None)
    if not str(_origin(sys.modules.get(name))).endswith(".so"):  # That cannot be loaded twice.
        sys.modules.pop(name, None)
        # A folder with no __init__.py stays, and would hand out the old module.
        parent, _, last = name.rpartition(".")
        getattr(sys.modules.get(parent), "__dict__", {}).pop(last, None)


def _modules_below(root: Path) -> dict[str, Path]:
    found = {}
    for name, module in list(sys.modules.items()):
        origin = _origin(module)
        stem = os.path.join(root, *name.split("."))
        if origin in (f"{stem}.py", f"{stem}/__init__.py") and name.split(".")[0] != "harness":
            found[name] = Path(str(origin))
    return found


def _add_root(root: Path, *, is_preferred: bool = False) -> None:
    if str(root) not in sys.path:
        sys.path.insert(_import_path_index(root) if is_preferred else len(sys.path), str(root))
        _added_roots.add(root)
        hide_shadowing_folders()


def _import_path_index(root: Path) -> int:
    """Where `root` goes in `sys.path`: last, or before a user folder with modules of its names.

    Ray puts the working directory first, which may hold the originals of a run's copied code.
    """
    contents = [each for each in root.glob("*") if not each.is_symlink()]
    for index, entry in enumerate(sys.path):
        clashes = (each for each in contents if os.path.exists(os.path.join(entry, each.name)))
        modules = (each for each in clashes if each.suffix == ".py" or any(each.glob("*.py")))
        if not is_library(Path(entry)) and any(modules):
            return index
    return len(sys.path)


@contextmanager
def user_code_errors(headline: str) -> Iterator[None]:
    """Turn an exception in the user's code into an error that shows their frames."""
    try:
        yield
    except HarnessError:
        raise
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{headline}\n{explain(error)}") from error


def _import_file(file: Path, setting: str) -> ModuleType:
    if not file.is_file():
        raise ConfigError(f"{setting}: there is no file {file}.")
    file = file.resolve()
    root = import_root(file)
    _add_root(root, is_preferred=True)
    if root != file.parent:
        parts = file.relative_to(root).with_suffix("").parts
        return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    name = file.stem
    if not name.isidentifier() or not _imports_as(name, file):
        # The file is called something like random.py, and must not replace that module.
        name = "user_" + hashlib.sha256(bytes(file)).hexdigest()[:12]
    if name not in sys.modules:
        loader = _finder.loader(name, str(file))
        spec = importlib.util.spec_from_file_location(name, file, loader=loader)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _imports_as(name: str, file: Path) -> bool:
    if name in sys.modules:
        return _origin(sys.modules[name]) == str(file)
    spec = importlib.util.find_spec(name)
    return spec is None or spec.origin == str(file)
