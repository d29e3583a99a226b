"""What the commands call to keep a run's files, and to work with them later."""

import glob
import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness import redaction, usercode
from harness.config import Experiment, Study, secret_store, variables
from harness.config.document import code_references, is_within, map_references, paths_of
from harness.errors import ConfigError
from harness.runs import atomic
from harness.runs.directory import EXPERIMENT, PLAN
from harness.runs.files import code
from harness.runs.files.hooks import watches, watching
from harness.runs.files.kept import ORIGINS, RECORD, SOURCE, Entry, KeptFiles, Origin, copy_file
from harness.runs.files.watch import Watch, absolute, files_in, is_newer
from harness.wording import listed

_NO_RUN = Path(os.devnull)
_until_exit = ExitStack()


def in_use(
    experiment: Experiment, run: Path | None = None, overrides: Sequence[str] = ()
) -> AbstractContextManager[list[str]]:
    """Watch the files that the block uses, and give it those that the run was trained on.

    A file that one of the `overrides` names is taken as it is now. Yields what to tell the user.
    """
    if run:
        _check_variables(experiment, run, paths_of(overrides))
    return _in_use(experiment, run, paths_of(overrides))


@contextmanager
def _in_use(
    experiment: Experiment, run: Path | None, assigned: Sequence[str]
) -> Iterator[list[str]]:
    variables.values_in(_settings_of(experiment))
    kept = KeptFiles(run or run_of(_references_of(experiment)) or _NO_RUN)
    for entry in renewed(experiment, kept, assigned):
        del kept.entries[entry.path]
    file = usercode.file_of(experiment.env.source)
    project = kept.original_of(usercode.import_root(file)) if file else kept.cwd
    watch = Watch(kept, project, time.time_ns())
    notes = _check_originals(watch)
    try:
        with watching(watch):
            yield notes
    except ConfigError as error:
        advice = _advice(watch.kept, str(error))
        raise type(error)("\n".join([str(error), *advice])) from error.__cause__


def for_training(study: Study) -> AbstractContextManager[list[str]]:
    """As `in_use`. A run's own settings bring its files, also to a new run."""
    document = study.document
    run = Path(document.source).parent.resolve() if document.is_stored else None
    origin = document.where(("include",))
    is_stored = document.stored_file and origin.startswith(document.stored_file)
    for pattern in study.experiment.include:
        if not (is_stored or _matches([pattern])):
            raise ConfigError(f"{origin}: include has {pattern}, and there is no such file.")
    return _in_use(study.trials[0].experiment, run, document.overridden)


def for_models(references: Iterable[str]) -> AbstractContextManager[None]:
    """As `in_use`, for a run whose environment is not needed. It may be in use already."""
    run = run_of(references)
    if not run or (watches and watches[-1].kept.run == run):
        return nullcontext()
    return watching(_watch_of(run, time.time_ns()))


@dataclass(frozen=True)
class Inputs:
    """Gives another process the run's files and variables.

    It does so as it is unpickled, because RLlib loads users' code before any of ours is called.
    """

    home: Path
    """The run. A cluster's workers start in a folder that stands for it."""
    since_ns: int
    values: dict[str, str] = field(repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        secret_store.hold(self.values)
        if not (watches and watches[-1].since_ns == self.since_ns):
            _until_exit.enter_context(watching(_watch_of(self.home.absolute(), self.since_ns)))
            watches[-1].is_training = True


def inputs(experiment: Experiment, run: Path, home: Path | None = None) -> Inputs:
    """For a process that trains or judges the run. Raises if an included file has changed."""
    watch = watches[-1] if watches else _watch_of(run, time.time_ns())
    for entry in watch.kept.entries.values():
        if entry.kind == "included" and entry.differs_from(entry.path):
            raise watch.refusal(entry, entry.path)
    return Inputs(home or run, watch.since_ns, variables.values_in(_settings_of(experiment)))


def arguments(tree: Any) -> Any:
    """Arguments as the user's code gets them: with the variables filled in, and with the run's
    copy in place of a file that has changed or is missing."""

    def replaced(text: str) -> str:
        if not (watches and _looks_like_a_path(text)):
            return text
        watch, path = watches[-1], _path_in(text)
        entry = watch.settled(path)
        if os.path.exists(path) and not (entry and entry.differs_from(path)):
            return text
        other = watch.version_of(path, entry) if entry else watch.locate(path)
        return text if other == path else other + ("/" if text.endswith("/") else "")

    return variables.revealed(tree, then=replaced)


def copy(run: Path, study: Study) -> dict[str, str]:
    """Keep what has been used so far, and from now on each file as it is first used.

    Returns what each reference to code is called within the run.
    """
    watch = watches[-1] if watches else _watch_of(run, time.time_ns())
    before, kept = watch.kept, KeptFiles(run)
    if before.run != run:
        _copy_run(before.run, run)
        kept.origins = dict(before.origins)
    kept.entries = dict(before.entries)
    references = {each: usercode.as_file(each) for each in sorted(study.references())}
    files = {given: file for given, each in references.items() if (file := usercode.file_of(each))}
    new = [file for file in files.values() if not file.is_relative_to(before.run)]
    if new or not kept.origins:
        _add_origin(kept, new, _matches(study.experiment.include))
    kept.write()
    watch.kept, watch.is_training = kept, True
    for each in sorted(code.files_of(references.values())):
        watch.keep(before.original_of(each), "read")
    _keep_data(watch, study)

    moved = {}
    for given, file in files.items():
        if file in new:
            # These are copied even if the record keeps an older version for the run's other code.
            for each in code.follow(file):
                copy_file(each, kept.place_of(each))
            place = Path(kept.place_of(str(file))).relative_to(run)
        else:
            place = file.relative_to(before.run)
        moved[given] = f"{place}:{references[given].rpartition(':')[2]}"
    return moved


def free_native_outputs(*, is_over: bool = True) -> Iterator[str]:
    """Treat the files that native code may have changed as outputs, and warn of each once."""
    if not watches:
        return
    watch, kept = watches[-1], watches[-1].kept
    kept.refresh()
    for entry in list(kept.entries.values()):
        is_exposed = entry.kind in ("named", "handed") and os.path.exists(entry.path)
        if is_exposed or entry.kind == "absent":
            watch.settled(entry.path)
    for entry, path in kept.changed() if is_over else ():
        if kept.can_stand_in(entry):
            if entry.is_data and is_newer(path, watch.since_ns):
                yield f"{path} changed during training, and the run went on with its copy."
        elif entry.kind == "unread" and kept.may_be_native(entry):
            watch.free(entry.path)
    recent = (each for each in kept.entries.values() if each.changed_ns > watch.since_ns)
    if paths := {each.path for each in recent if each.kind == "free"} - watch.announced:
        watch.announced |= paths
        yield (
            f"{listed(sorted(paths), 5)} changed during training, which counts as the simulator's "
            "output. If that is an input, the run has used both versions: list it in `include` "
            "and train anew."
        )


def ship(run: Path, folder: Path) -> None:
    """Put in the folder what a cluster's workers need."""
    _copy_run(run, folder)
    # Ray would give two starts with the same files one folder, with what the first has added to it.
    (folder / "start").write_text(str(time.time_ns()))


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


def named(experiment: Experiment) -> Iterator[tuple[str, str, str]]:
    """Each argument that may be a path: its setting, its text, and that path."""
    for key, text in variables.arguments_in(_settings_of(experiment)):
        with suppress(ConfigError):  # A report needs no variable to be set.
            value = variables.revealed(text, key)
            if isinstance(value, str) and value.strip("./") and "\0" not in value:
                yield ".".join(key), text, _path_in(value)


def data_paths(experiment: Experiment) -> dict[str, str]:
    """The arguments that name a file or folder that exists on this machine, as they are written."""
    return {setting: text for setting, text, path in named(experiment) if os.path.exists(path)}


def renewed(experiment: Experiment, kept: KeptFiles, assigned: Sequence[str]) -> list[Entry]:
    """The kept files that the overrides name again. New code for the environment names all but
    the run's other code."""
    references, source = _references_of(experiment), experiment.env.source
    own = set(map(kept.original_of, code.files_of(r for r in references if run_of([r]))))
    new = code.files_of(r for r in references if not run_of([r]))
    if (usercode.file_of(source) or is_within("env.source", assigned)) and not run_of([source]):
        own -= code.files_of([source])
        return [entry for path, entry in kept.entries.items() if path not in own]
    paths = [path for setting, _, path in named(experiment) if is_within(setting, assigned)]
    if "include" in assigned:
        paths += _matches(experiment.include)
    names = tuple(f"{entry.path if (entry := kept.find(p)) else p}/" for p in [*paths, *new])
    return [e for p, e in kept.entries.items() if f"{p}/".startswith(names) and p not in own]


def _keep_data(watch: Watch, study: Study) -> None:
    """Keep what the settings name and the checks have used. A file's first kind holds."""
    variants = {id(each): each for each in study.variants()}.values()
    settings = sorted({each for variant in variants for each in named(variant)})
    for setting, _, path in settings:
        if redaction.has_secret_name(setting.rpartition(".")[2]) and os.path.isfile(path):
            watch.keep(path, "free")
    for path in itertools.chain.from_iterable(map(files_in, _matches(study.experiment.include))):
        watch.keep(path, "included")
    for _, text, path in settings:
        if _looks_like_a_path(text) and os.path.isfile(path):
            kind = watch.waiting.get(path)
            watch.keep(path, kind if kind in ("read", "handed") else "named")
    for path in sorted(watch.waiting, key=lambda each: (os.path.isdir(each), each)):
        watch.keep(path, watch.waiting[path])
    for _, text, path in settings:
        watch.keep(path, "unread")
        watch.keep(_path_in(text, watch.project), "unread")  # The code may look beside itself.


def _matches(patterns: Iterable[str]) -> list[str]:
    found = ([p] if os.path.exists(p) else glob.glob(p, recursive=True) for p in patterns)
    return sorted(map(os.path.abspath, itertools.chain.from_iterable(found)))


def _add_origin(kept: KeptFiles, files: list[Path], included: list[str]) -> None:
    """Add a folder to the copy, with the layout of the one that holds all those files."""
    folders = [*map(str, map(usercode.import_root, files)), *map(os.path.dirname, included)]
    names = itertools.chain([SOURCE], (f"{SOURCE}/{number}" for number in itertools.count(1)))
    name = next(n for n in names if n not in kept.origins and not (kept.run / n).exists())
    path = list(dict.fromkeys(map(kept.original_of, code.import_path())))
    kept.origins[name] = Origin(os.path.commonpath(folders or [kept.cwd]), kept.cwd, path)


def _copy_run(run: Path, folder: Path) -> None:
    """Copy the kept files and their record, without the user's own links."""

    def links(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name).is_symlink()]

    if (run / SOURCE).exists():
        shutil.copytree(run / SOURCE, folder / SOURCE, ignore=links)
    for name in (ORIGINS, RECORD):
        if (run / name).exists():
            shutil.copyfile(run / name, folder / name)


def _watch_of(run: Path, since_ns: int) -> Watch:
    kept = KeptFiles(run)
    folders = [each.folder for each in kept.origins.values()]
    return Watch(kept, folders[-1] if folders else kept.cwd, since_ns)


def _check_originals(watch: Watch) -> list[str]:
    """Raises for a changed file that its copy cannot stand in for. Returns a note on the others."""
    kept, changed, notes = watch.kept, [], []
    for entry in kept.entries.values():
        if entry.is_copied and (copy := kept.copy_of(entry)) and entry.differs_from(copy):
            if entry.is_data:
                raise watch.refusal(entry, copy)
            notes.append(f"{copy} has been edited since the run was trained on it.")
    for entry, path in kept.changed():
        if not kept.can_stand_in(entry):
            raise watch.refusal(entry, path)
        if entry.is_data:
            changed.append(path)
    if changed:
        notes.append(
            f"{listed(changed, 1)} has changed. The run reads the copy that it was trained on. To "
            f"take the new one: --set include={changed[0]}"
        )
    return notes


def _check_variables(experiment: Experiment, run: Path, assigned: Sequence[str]) -> None:
    """Raises if a variable gives another number or flag than in training. A port may differ."""
    task = atomic.read_json(run / PLAN, dict[str, Any]).get("task") if (run / PLAN).exists() else {}
    for key, text in variables.arguments_in(_settings_of(experiment)):
        was = (task or {}).get(setting := ".".join(key))
        may_differ = is_within(setting, assigned) or re.search(r"[._]port$", setting)
        is_recorded = "${" in text and isinstance(was, int | float) and not may_differ
        if is_recorded and variables.revealed(text, key) != was:
            raise ConfigError(
                f"{setting} is {text}, which was {json.dumps(was)} in training and is not now. Set "
                f"the variable as it was, or choose the value: --set {setting}=VALUE"
            )


def _advice(kept: KeptFiles, error: str) -> list[str]:
    """What to do about a missing file that the error may be about."""
    advice = []
    for entry in kept.entries.values():
        if entry.place and os.path.basename(entry.path) in error and not os.path.exists(entry.path):
            if not (copy := kept.copy_of(entry)):
                fix = f"Copy or link it to {kept.run / entry.place}"
                advice.append(f"{entry.path} is missing, and the run has no copy. {fix}")
            elif kept.may_be_native(entry):
                advice.append(f"{entry.path} is missing. Put it back from {copy}")
    if kept.origins and not advice and "FileNotFoundError" in error:
        advice.append(
            f"  Fix: if the file lay beside the code, copy or link it into {kept.run / SOURCE}, or "
            "name the original: --set env.source=FILE.py:NAME. `include` keeps it with a new run."
        )
    return advice[:10]


def _settings_of(experiment: Experiment) -> dict[str, Any]:
    """Those that reach the user's code. A search's values are in its trials' settings."""
    return experiment.model_dump(exclude={"tracking", "search"})


def _references_of(experiment: Experiment) -> list[str]:
    return [each for _, each in code_references(_settings_of(experiment))]


def _looks_like_a_path(text: str) -> bool:
    """A plain word may only happen to be the name of a file."""
    return len(text) < 4096 and bool(text.strip("./")) and ("/" in text or "." in text)


def _path_in(text: str, folder: str = "") -> str:
    return absolute(os.path.join(folder, os.path.expanduser(text)))
