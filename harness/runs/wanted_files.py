"""Which files a run keeps: the modules that are imported, the files that Python opens for reading,
those that the settings name, and those of `include`."""

import glob
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness import redaction, usercode
from harness.config import Experiment, Study, variables
from harness.config.yaml_io import Key
from harness.errors import ConfigError
from harness.runs import imports, kept_files
from harness.runs.file_watch import Watch
from harness.runs.kept_files import Kind

_MAX_LEVELS_UP = 3


def select(
    watch: Watch, study: Study, references: Iterable[str], new: Iterable[Path]
) -> dict[Path, tuple[Kind, Path]]:
    """Each original's kind, and where its content is. They are in the order of their need."""
    wanted: dict[Path, tuple[Kind, Path]] = {}
    path, new = usercode.users_import_path(), set(new)
    for reference in sorted(references, key=lambda each: usercode.file_of(each) not in new):
        if file := usercode.file_of(reference) or usercode.file_of_module(reference):
            root = usercode.import_root(file)
            for each in sorted(imports.follow(file, [root, *path])):
                kind: Kind = "code" if each.is_relative_to(root) else "module"
                wanted.setdefault(watch.original_of(each), (kind, each))

    def add(paths: Iterable[Path], kind: Kind) -> None:
        """A file keeps the first kind that it is given."""
        for each in paths:
            entry, content = watch.entry_for(each), watch.stand_in(each)
            original = Path(entry.path) if entry else watch.original_of(each)
            if watch.is_input(content) and not (entry and entry.kind == "output"):
                wanted.setdefault(original, (kind, content))

    def seen(kind: Kind) -> list[Path]:
        return [each for each, how in watch.seen.items() if how == kind]

    distinct = {id(each): each for each in study.variants()}.values()
    settings = sorted({(key[-1], text, path) for e in distinct for key, text, path in named(e)})
    files = [each for each in settings if os.path.isfile(each[2])]
    add((path for name, _, path in files if redaction.has_secret_name(name)), "private")
    add(seen("module"), "module")
    add(seen("unseen"), "unseen")
    add((path for _, text, path in files if "." in text or "/" in text), "named")
    add((each for match in included(study) for each in kept_files.contents(match)), "included")
    add(filter(lambda each: not each.is_dir(), seen("read")), "read")
    # The code may join a name to its own folder.
    places = {each for _, text, path in settings for each in (path, path_in(text, watch.project))}
    for each in sorted(filter(os.path.exists, places)):
        is_used = any(used.is_relative_to(each) for used in watch.seen)
        add(watch.whole(watch.stand_in(each)), "listed" if is_used else "unseen")
    for each in filter(watch.is_in_project, seen("listed")):
        add(watch.whole(watch.stand_in(each)), "listed")
    if watch.kept and not (new and watch.has_new_code):  # What an earlier start read late.
        for entry in watch.kept.entries.values():
            add([Path(entry.path)], entry.kind)
    return wanted


def named(experiment: Experiment) -> Iterator[tuple[Key, str, Path]]:
    """Each argument that may be a path: its key, its text, and that path."""
    for key, text in variables.arguments_in(settings_of(experiment)):
        with suppress(ConfigError):  # A report needs no variable to be set.
            value = variables.revealed(text, key)
            if isinstance(value, str) and value.strip("./") and "\0" not in value:
                yield key, text, path_in(value)


def included(study: Study) -> list[Path]:
    """What `include` matches, unless it is from a run's own settings. That run has those files."""
    origin, found = study.document.where(("include",)), []
    is_stored = origin.startswith(study.document.stored_file or "\0")
    for pattern in () if is_stored else study.experiment.include:
        matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
        if not matches:
            raise ConfigError(f"{origin}: include has {pattern}, and there is no such file.")
        found += sorted(map(Path, matches))
    return found


def top_folder(watch: Watch, code: list[Path], wanted: dict[Path, tuple[Kind, Path]]) -> Path:
    """The folder that holds the code, and the files near it. The copy has the same layout."""
    contents = (wanted[file][1] for file in code if file in wanted)
    roots = [watch.original_of(usercode.import_root(file)) for file in contents] or [watch.project]
    top = Path(os.path.commonpath(roots))
    limit = [top, *top.parents[:-1]][: _MAX_LEVELS_UP + 1][-1]
    near = (p for p, (kind, _) in wanted.items() if kind != "named" and p.is_relative_to(limit))
    return Path(os.path.commonpath([top, *near]))


def settings_of(experiment: Experiment) -> dict[str, Any]:
    """Those that reach the user's code. A search's values are in its trials' settings."""
    return experiment.model_dump(exclude={"tracking", "search"})


def path_in(text: str, folder: Path | str = "") -> Path:
    return Path(os.path.abspath(os.path.join(folder, os.path.expanduser(text))))
