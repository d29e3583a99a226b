"""A run's own copy of the user's code and of the data beside it, from which everything loads.

What was not copied stays reachable: while the copy is in use, it has links to the originals.
"""

import fcntl
import itertools
import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from harness import usercode
from harness.config import Experiment, variables
from harness.config.document import map_references
from harness.errors import ConfigError
from harness.runs import atomic, imports, migrate, source_files
from harness.runs.data_paths import data_paths as data_paths
from harness.runs.directory import EXPERIMENT, PLAN

SOURCE, MANIFEST = "source", "source.json"


class Origin(BaseModel):
    """Where one folder of the copy came from. The other paths are relative to both."""

    folder: str
    whole_folders: list[str] = []
    not_copied: dict[str, tuple[int, int] | None] = {}
    """What the code reads from the original folder. A file has its size and modification time."""
    not_frozen: list[str] = []
    """The absolute paths of the user's modules that are imported from their original place."""


def copy(run: Path, references: Iterable[str], texts: Iterable[str]) -> dict[str, str]:
    """Copy what the loaded references need, and return what each is called within the run."""
    as_files = {given: usercode.as_file(given) for given in sorted(references)}
    places = {file: file for each in as_files.values() if (file := usercode.file_of(each))}
    by_root = defaultdict(list)
    for file in places:
        if not file.is_relative_to(run / SOURCE):
            by_root[usercode.import_root(file)].append(file)
    origins, room, texts = _origins(run), source_files.MAX_DATA_BYTES, list(texts)
    for root, named in by_root.items():
        selection = source_files.select(root, named, texts, room)
        room -= sum(file.stat().st_size for file in selection.data)
        folders = (run / SOURCE / str(number or "") for number in itertools.count())
        target = next(folder for folder in folders if not folder.exists())
        origins[str(target.relative_to(run))] = _copy(selection, target)
        places |= {file: target / file.relative_to(selection.top) for file in named}
    if by_root:
        stored = {name: origin.model_dump() for name, origin in origins.items()}
        atomic.replace(run / MANIFEST, atomic.as_json(stored))
    return {
        given: f"{places[file].relative_to(run)}:{reference.rpartition(':')[2]}"
        for given, reference in as_files.items()
        if (file := usercode.file_of(reference))
    }


def relocated(experiment: Experiment, moved: Mapping[str, str], run: Path) -> Experiment:
    """The experiment with its code in the run's copy."""
    tree = experiment.model_dump(by_alias=True, exclude_unset=True)
    return Experiment.model_validate(
        map_references(tree, lambda each: str(run / moved[each]) if each in moved else each)
    )


def arguments(tree: Any) -> Any:
    """Arguments as the user's code gets them: a copy with the variables filled in."""
    return variables.revealed(tree)


def inputs(experiment: Experiment, run: Path, home: Path | None = None) -> object:
    """For a process that trains or judges the run."""
    return variables.values_in(experiment.model_dump(exclude={"tracking", "search"}))


def ship(run: Path, folder: Path) -> None:
    """Put in the folder what a cluster's workers need. The user's own links are left out."""

    def links(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name).is_symlink()]

    if (run / SOURCE).exists():
        shutil.copytree(run / SOURCE, folder / SOURCE, ignore=links)


def runs_of(references: Iterable[str]) -> set[Path]:
    """The runs in whose copies those references lie."""
    found = (
        each for file in filter(None, map(usercode.file_of, references)) for each in file.parents
    )
    return {each.parent for each in found if each.name == SOURCE and _is_run(each.parent)}


def warnings(run: Path) -> list[str]:
    """A warning for each file that the run reads from outside its folder."""
    found: list[str] = []
    for name, origin in _origins(run).items():
        found += map(_not_frozen, origin.not_frozen)
        for entry, stamp in origin.not_copied.items():
            original, ours = Path(origin.folder, entry), run / name / entry
            if ours.exists() and not _leads_to(ours, original):
                continue
            if not original.exists():
                found.append(
                    f"{original} is missing, and the run has no copy. Copy or link it to {ours}"
                )
            elif stamp != _stamp(original):
                found.append(f"{original} has changed since the run started, and is read as it is.")
            else:
                found.append(
                    f"{original} is read from there, and does not travel with the run: it is "
                    f"hidden, or over the {source_files.MAX_DATA_BYTES >> 20} MiB or "
                    f"{source_files.MAX_FILES_IN_A_FOLDER:,} files that are copied."
                )
    return found


def modules_elsewhere(references: Iterable[str], moved: Mapping[str, str]) -> list[str]:
    """A warning for each `module:name` of the user's that the run has no copy of."""
    modules = (sys.modules.get(each.partition(":")[0]) for each in references if each not in moved)
    found = (getattr(module, "__file__", None) for module in modules)
    return [_not_frozen(file) for file in found if file and not usercode.is_library(Path(file))]


def _not_frozen(path: str) -> str:
    return (
        f"{path} is imported from there, as a package would be. Editing it changes this run, and "
        "it does not travel with it."
    )


@contextmanager
def in_use(references: Iterable[str]) -> Iterator[None]:
    """Link the original files into each run's copy that the references point into.

    A ConfigError in the block gets advice about any original that is missing.
    """
    runs = runs_of(references)
    with ExitStack() as stack:
        for run in runs:
            stack.enter_context(linked(run))
        try:
            yield
        except ConfigError as error:
            advice = [text for run in runs for text in warnings(run) if " is missing, " in text]
            if runs and not advice and "FileNotFoundError" in str(error):
                advice = [
                    f"  Fix: if the file lay beside the code, copy or link it into {run / SOURCE}, "
                    "or name the original: --set env.source=FILE.py:NAME"
                    for run in runs
                ]
            raise type(error)("\n".join([str(error), *advice])) from error.__cause__


@contextmanager
def linked(run: Path) -> Iterator[None]:
    """Link the original files into the run's copy for the block.

    The last process to leave removes the links, so that any tool can copy a run that is not in use.
    """
    origins = _origins(run)
    with ExitStack() as stack:
        with suppress(OSError):  # A run may have no code of its own, or be read-only.
            lock = os.open(run / SOURCE, os.O_RDONLY)
            stack.callback(os.close, lock)
            with suppress(OSError):  # Some network file systems lock no folders.
                fcntl.flock(lock, fcntl.LOCK_SH)
            stack.callback(_unlink_if_last_user, lock, origins)
            for name, origin in origins.items():
                _link(run / name, origin)
        yield


def _copy(selection: source_files.Selection, target: Path) -> Origin:
    top = selection.top
    for folder in selection.whole_folders:
        (target / folder.relative_to(top)).mkdir(parents=True, exist_ok=True)
    places = {file: file for file in selection.code | selection.data}
    # A file may be needed in two places, if it is also imported by another name.
    places |= {selection.root / name: file for file, name in selection.borrowed.items()}
    for place, file in places.items():
        (copied := target / place.relative_to(top)).parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copyfile(file, copied)
        except PermissionError as error:
            if error.filename == str(file):
                continue  # Then the code cannot read it either.
            raise
        if os.access(file, os.X_OK):
            with suppress(PermissionError):
                copied.chmod(0o755)
    return Origin(
        folder=str(_original_folder(selection)),
        not_frozen=sorted(map(str, selection.not_frozen)),
        whole_folders=sorted(str(each.relative_to(top)) for each in selection.whole_folders),
        not_copied={
            str(each.relative_to(top)): _stamp(each) for each in sorted(selection.left_out)
        },
    )


def _original_folder(selection: source_files.Selection) -> Path:
    """The folder in which the files that were not copied can be found later.

    If the code came from another run's copy, that is the other run's original folder, because the
    copy has links to them only while it is in use.
    """
    for run in runs_of([f"{selection.top}/any.py:"]):
        for name, origin in reversed(_origins(run).items()):
            if selection.top.is_relative_to(run / name):
                original = Path(origin.folder, selection.top.relative_to(run / name))
                left_out = (each.relative_to(selection.top) for each in selection.left_out)
                if all((original / each).exists() for each in left_out):
                    return original
    return selection.top


def _link(copy: Path, origin: Origin) -> None:
    code = (each for each in copy.rglob("*") if each.suffix in (".py", ".so") and each.is_file())
    if not imports.finds_its_folder(code):
        return
    for entry in origin.not_copied:
        (copy / entry).parent.mkdir(parents=True, exist_ok=True)
    for parent, folders, _ in os.walk(copy):
        inner = Path(parent).relative_to(copy)
        folders[:] = [name for name in folders if str(inner / name) not in origin.whole_folders]
        theirs = Path(origin.folder, inner)
        for original in theirs.iterdir() if os.access(theirs, os.R_OK) and theirs.is_dir() else ():
            # A link to a folder that holds the run would make a loop for whoever walks it.
            is_loop = copy.is_relative_to(original)
            is_needed = str(inner / original.name) in origin.not_copied
            if is_needed or not (is_loop or original.name == "__pycache__"):
                with suppress(FileExistsError):
                    Path(parent, original.name).symlink_to(original)


def _unlink_if_last_user(lock: int, origins: dict[str, Origin]) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    except OSError:
        pass
    run = Path(f"/proc/self/fd/{lock}").resolve().parent  # It may have been renamed.
    for name, origin in origins.items():
        for parent, folders, names in os.walk(run / name):
            for path in (Path(parent, each) for each in folders + names):
                if path.name == "__pycache__":
                    shutil.rmtree(path, ignore_errors=True)
                elif _leads_to(path, Path(origin.folder, path.relative_to(run / name))):
                    with suppress(OSError):
                        path.unlink()


def _leads_to(link: Path, original: Path) -> bool:
    return link.is_symlink() and link.readlink() == original


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, int(path.stat().st_mtime)) if path.is_file() else None


def _is_run(folder: Path) -> bool:
    return (folder / EXPERIMENT).is_file() and (folder / PLAN).is_file()


def _origins(run: Path) -> dict[str, Origin]:
    if (run / MANIFEST).exists():
        stored = atomic.read_json(run / MANIFEST, dict[str, Origin])
        return {name: origin for name, origin in stored.items() if _is_a_copy(name)}
    folder = migrate.original_folder(run)
    return {SOURCE: Origin(folder=str(folder))} if folder else {}


def _is_a_copy(name: str) -> bool:
    return name == SOURCE or name.removeprefix(f"{SOURCE}/").isdecimal()
