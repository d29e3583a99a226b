"""A run's own copy of the user's code and data.

Code is imported from the copy, but has the original's path as its `__file__` for as long as that
exists. So it finds there what the run does not hold, and the run needs no links.
"""

import glob
import itertools
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness import usercode
from harness.config import Experiment, Study, secret_store, variables
from harness.config.document import code_references, map_references
from harness.errors import ConfigError
from harness.runs import file_watch, imports, kept_files, wanted_files
from harness.runs.directory import EXPERIMENT, PLAN
from harness.runs.file_watch import Watch
from harness.runs.kept_files import ORIGINS, RECORD, SOURCE, KeptFiles, Kind, Origin


@contextmanager
def in_use(
    experiment: Experiment, run: Path | None = None, overrides: Sequence[str] = ()
) -> Iterator[list[str]]:
    """Watch the files that the block uses, and give it those that the run was trained on.

    A file that one of the `overrides` names is taken as it is now. Yields what to tell the user.
    """
    variables.values_in(tree := wanted_files.settings_of(experiment))
    references = [each for _, each in code_references(tree)]
    run = run or run_of(references)
    kept = KeptFiles(run) if run else None
    watch = Watch(_project(experiment, kept), time.time_ns(), kept)
    watch.has_new_code = any(usercode.file_of(each) and not run_of([each]) for each in references)
    for entry in renewed(experiment, watch, overrides):
        assert kept
        del kept.entries[entry.path]
    notes = list(_differences(watch))
    with _watching(watch, uses_code=bool(run_of(references)) or not watch.has_new_code):
        try:
            yield notes
        except ConfigError as error:
            advice = _advice(experiment, watch, str(error))
            raise type(error)("\n".join([str(error), *advice])) from error.__cause__


@contextmanager
def for_training(study: Study) -> Iterator[list[str]]:
    """As `in_use`. A run's own settings bring its files, also to a new run."""
    document = study.document
    run = Path(document.source).parent.resolve() if document.is_stored else None
    overrides = {each[6:] for each in document.origins.values() if each.startswith("--set ")}
    wanted_files.included(study)
    with in_use(study.trials[0].experiment, run, sorted(overrides)) as notes:
        try:
            yield notes
        finally:
            _note_native_outputs()


@contextmanager
def for_models(references: Iterable[str]) -> Iterator[None]:
    """As `in_use`, for a run whose environment is not needed. It may be in use already."""
    run, outer = run_of(references), file_watch.current()
    if not run or (outer and outer.kept and outer.kept.run == run):
        yield
        return
    with _watching(_watch_of(KeptFiles(run), time.time_ns())):
        yield


@dataclass(frozen=True)
class Inputs:
    """Gives another process the run's files and variables.

    It does so as it is unpickled, because RLlib loads users' code before any of ours is called.
    """

    run: Path
    home: Path
    """Where that process finds the copy. A cluster's workers start in a folder that holds it."""
    since_ns: int
    values: dict[str, str] = field(repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        secret_store.hold(self.values)
        if (outer := file_watch.current()) and outer.since_ns == self.since_ns:
            return
        watch = _watch_of(kept := KeptFiles(self.home.absolute()), self.since_ns)
        watch.writes_to = [kept] if kept.run == self.run else [kept, KeptFiles(self.run)]
        usercode.use_copies(_copies(watch), _import_path(kept))
        file_watch.start(watch)


def inputs(experiment: Experiment, run: Path, home: Path | None = None) -> Inputs:
    """For a process that trains or judges the run. Raises if an included file has changed."""
    since_ns = watch.since_ns if (watch := file_watch.current()) else time.time_ns()
    for entry in _changed(watch, "included"):
        raise file_watch.refusal(run, entry, Path(entry.path))
    return Inputs(
        run, home or run, since_ns, variables.values_in(wanted_files.settings_of(experiment))
    )


def arguments(tree: Any) -> Any:
    """Arguments as the user's code gets them: a copy with the variables filled in, and with the
    run's copy in place of a file that has changed or is missing."""
    watch = file_watch.current()

    def replaced(text: str) -> str:
        # A plain word may only happen to be the name of a folder.
        if not (watch and watch.kept and len(text) < 4096 and ("/" in text or "." in text)):
            return text
        entry = watch.entry_for(path := wanted_files.path_in(text))
        if not entry or entry.kind == "output" or entry.matches(path):
            return text
        return text if (other := watch.stand_in(path)) == path else str(other) + _slash(text)

    return variables.revealed(tree, then=replaced)


def ship(run: Path, folder: Path) -> None:
    """Put in the folder what a cluster's workers need. The user's own links are left out."""

    def links(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name).is_symlink()]

    if (run / SOURCE).exists():
        shutil.copytree(run / SOURCE, folder / SOURCE, ignore=links)
    for name in (name for name in (ORIGINS, RECORD) if (run / name).exists()):
        shutil.copyfile(run / name, folder / name)
    # Ray would give two starts with the same files one folder, with what the first has added to it.
    (folder / "start").write_text(str(time.time_ns()))


def copy(run: Path, study: Study) -> dict[str, str]:
    """Keep what has been used so far, and from now on each file as it is first used.

    Returns what each reference to code is called within the run.
    """
    watch = file_watch.current() or Watch(_project(study.experiment, None), time.time_ns())
    before, references = watch.kept, {r: usercode.as_file(r) for r in sorted(study.references())}
    files = {given: file for given, each in references.items() if (file := usercode.file_of(each))}
    new = {given: file for given, file in files.items() if not file.is_relative_to(run / SOURCE)}
    wanted = wanted_files.select(watch, study, references.values(), new.values())
    kept = KeptFiles(run)
    kept.entries = dict(before.entries) if before and before.run == run else {}
    if new or not kept.origins:
        names = (os.path.join(SOURCE, str(number)) for number in itertools.count(1))
        name = next(n for n in names if not (run / n).exists()) if kept.origins else SOURCE
        top = wanted_files.top_folder(
            watch, [watch.original_of(file) for file in new.values()], wanted
        )
        path = (str(watch.original_of(each)) for each in usercode.users_import_path())
        kept.origins[name] = Origin(str(top), str(watch.cwd), list(dict.fromkeys(path)))
        if before and before.run != run and before.origins:
            kept.origins[name].cwd = before.origins[SOURCE].cwd
    for original, (kind, content) in wanted.items():
        entry = kept.entries.get(str(original))
        is_new_code = new and kind in ("code", "module") and content == original
        if entry and not is_new_code and (entry.kind == "output" or entry.matches(content)):
            continue
        with suppress(PermissionError, FileNotFoundError):  # Then the code cannot read it either.
            kept.add(kept.keep(original, kind, content))
    env = files.get(study.experiment.env.source)
    if new and env and env not in new.values():
        # Whichever of the two copies is imported first, the environment gets its own modules.
        for file in imports.follow(env, [usercode.import_root(env)]):
            original = kept.original_of(file)
            if original not in new.values() and kept.place_of(original).exists():
                shutil.copyfile(file, kept.place_of(original))
                kept.add(kept.keep(original, "code", file))
    kept.write()
    watch.kept, watch.writes_to, watch.has_new_code = kept, [kept], True
    if file_watch.current():
        usercode.use_copies(_copies(watch), _import_path(kept))
    files |= {
        given: kept.place_of(replace(watch, kept=before).original_of(f)) for given, f in new.items()
    }
    return {
        given: f"{file.relative_to(run)}:{references[given].rpartition(':')[2]}"
        for given, file in files.items()
        if file.exists()
    }


def relocated(experiment: Experiment, moved: Mapping[str, str], run: Path) -> Experiment:
    """The experiment with its code in the run's copy."""
    tree = experiment.model_dump(by_alias=True, exclude_unset=True)
    return Experiment.model_validate(
        map_references(tree, lambda each: str(run / moved[each]) if each in moved else each)
    )


def run_of(references: Iterable[str]) -> Path | None:
    """The first run in whose copy one of those references lies."""
    files = filter(None, map(usercode.file_of, references))
    runs = (each.parent for file in files for each in file.parents if each.name == SOURCE)
    return next((r for r in runs if (r / EXPERIMENT).is_file() and (r / PLAN).is_file()), None)


def data_paths(experiment: Experiment) -> dict[str, str]:
    """The arguments that name a file or folder that exists on this machine, as they are written."""
    return {
        ".".join(key): text
        for key, text, path in wanted_files.named(experiment)
        if os.path.exists(path)
    }


def renewed(
    experiment: Experiment, watch: Watch, overrides: Sequence[str]
) -> list[kept_files.Entry]:
    """The kept files that the overrides name again. New code for the environment names them all."""
    entries = list(watch.kept.entries.values()) if watch.kept else []
    assigned = tuple(f"{each.partition('=')[0].strip()}." for each in overrides)
    is_named = "env.source.".startswith(assigned) or usercode.file_of(experiment.env.source)
    if is_named and not run_of([experiment.env.source]):
        return entries
    paths = [
        path
        for key, _, path in wanted_files.named(experiment)
        if f"{'.'.join(key)}.".startswith(assigned)
    ]
    for pattern in experiment.include if "include." in assigned else ():
        paths += map(Path, [pattern, *glob.glob(pattern, recursive=True)])
    names = {entry.path if (entry := watch.entry_for(path)) else str(path) for path in paths}
    folders = tuple(f"{name}/" for name in names)
    return [each for each in entries if each.kind != "code" and f"{each.path}/".startswith(folders)]


@contextmanager
def _watching(watch: Watch, *, uses_code: bool = True) -> Iterator[None]:
    copies = _copies(watch) if uses_code else []
    earlier = usercode.use_copies(copies, _import_path(watch.kept) if copies else [])
    file_watch.start(watch)
    try:
        yield
    finally:
        file_watch.stop()
        usercode.use_copies(*earlier)


def _changed(watch: Watch | None, kind: Kind) -> list[kept_files.Entry]:
    entries = watch.kept.entries.values() if watch and watch.kept else ()
    files = (each for each in entries if each.kind == kind and os.path.isfile(each.path))
    return [each for each in files if not each.matches(Path(each.path))]


def _note_native_outputs() -> None:
    """A file that no Python has read, and that has changed during training, is taken for one."""
    if (watch := file_watch.current()) and watch.writes_to:
        for entry in _changed(watch, "unseen"):
            watch.note(Path(entry.path), "output")


def _watch_of(kept: KeptFiles, since_ns: int) -> Watch:
    folders = [Path(each.folder) for each in kept.origins.values()]
    return Watch(folders[-1] if folders else Path.cwd(), since_ns, kept)


def _project(experiment: Experiment, kept: KeptFiles | None) -> Path:
    file = usercode.file_of(experiment.env.source)
    folder = usercode.import_root(file) if file else Path.cwd()
    return kept.original_of(folder) if kept else folder


def _copies(watch: Watch) -> list[usercode.Copy]:
    """Code sees the copy's own path if native code would not find the same files by the other."""
    if not (kept := watch.kept):
        return []
    unlike = [
        copy
        for entry in kept.entries.values()
        if entry.kind in ("listed", "named", "unseen", "included")
        and not entry.matches(Path(entry.path))
        if (copy := kept.copy_of(entry))
        and not (entry.kind == "named" and os.path.exists(entry.path))
    ]
    return [
        usercode.Copy(copy, original, not any(each.is_relative_to(copy) for each in unlike))
        for copy, original in kept.folders().items()
    ]


def _import_path(kept: KeptFiles | None) -> list[str]:
    return [each for origin in kept.origins.values() for each in origin.import_path] if kept else []


def _differences(watch: Watch) -> Iterator[str]:
    """Raises for a changed file that the run cannot replace with its copy."""
    if not (kept := watch.kept):
        return
    changed, outputs = [], {each.path for each in kept.entries.values() if each.kind == "output"}
    for entry in kept.entries.values():
        copy, path = kept.copy_of(entry), Path(entry.path)
        if not path.exists():  # The project may have moved too.
            here = watch.cwd / os.path.relpath(path, kept.origins[SOURCE].cwd or watch.cwd)
            path = copy if copy and not entry.is_copied else here
        is_output = entry.kind == "unseen" and str(path.parent) in outputs
        if not (entry.sha256 and path.is_file()) or is_output or entry.matches(path):
            continue
        if entry.kind in ("unseen", "included") or not (entry.is_copied and copy):
            raise file_watch.refusal(kept.run, entry, path)
        changed += [] if entry.kind == "code" else [entry.path]
    if changed:
        others = f", as have {len(changed) - 1} more" if changed[1:] else ""
        yield (
            f"{changed[0]} has changed{others}. The run reads the copy that it was trained on. To "
            f"take the new one: --set include={changed[0]}"
        )


def _advice(experiment: Experiment, watch: Watch, error: str) -> list[str]:
    """What is missing of all that the run has no copy of."""
    if not (kept := watch.kept):
        return []
    advice = [
        f"{entry.path} is missing, and the run has no copy. Copy or link it to "
        f"{kept.run / entry.place}"
        for entry in kept.entries.values()
        if entry.place and not (kept.copy_of(entry) or os.path.exists(entry.path))
    ][:10]
    advice += [
        f"{entry.path} is missing. If it is read by that name, put it back from {copy}"
        for entry in kept.entries.values()
        if entry.kind in ("unseen", "included") and not os.path.exists(entry.path)
        if (copy := kept.copy_of(entry)) and copy.name in error
    ][:10]
    advice += [
        f"{setting} is {text}, which is not on this machine. Repoint it: --set {setting}=PATH"
        for key, text, path in wanted_files.named(experiment)
        if (os.path.isabs(text) or text in error) and not watch.stand_in(path).exists()
        if ("/" in text or "." in text) and (setting := ".".join(key))
    ]
    if not advice and ("NotFoundError" in error or str(kept.run / SOURCE) in error):
        advice.append(
            f"  Fix: if the file lay beside the code, copy or link it into {kept.run / SOURCE}, or "
            "name the original: --set env.source=FILE.py:NAME. `include` keeps it with a new run."
        )
    return advice


def _slash(text: str) -> str:
    """The code may append a name to a folder's path."""
    return "/" if text.endswith("/") else ""
