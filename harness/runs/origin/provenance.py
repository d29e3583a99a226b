"""provenance.json: the command, packages and git state of each start of a run."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from harness import redaction, usercode
from harness.config import Study
from harness.config.loading import QUICKSTART
from harness.errors import ConfigError
from harness.runs import atomic
from harness.runs.directory import RunDirectory
from harness.runs.files import sources
from harness.runs.origin import git_state

PROVENANCE = "provenance.json"


class Start(BaseModel):
    time: str
    resumed: bool = False
    command: list[str]
    cwd: str
    python: str
    git: git_state.Git | None = None
    no_git_reason: str | None = None
    packages: dict[str, str]


class _File(BaseModel):
    starts: list[Start]


def read(run: Path) -> list[dict[str, Any]]:
    """The run's starts, each with the keys of `Start`. Empty for an older run or a damaged file."""
    return [start.model_dump() for start in _starts(run)]


def record(run: RunDirectory, study: Study, *, is_resumed: bool) -> list[str]:
    """Add this start to the run's record, and return warnings. It raises nothing."""
    try:
        return _record(run, study, is_resumed)
    except Exception as error:  # The training matters more than its record.
        return [f"This start is not recorded in {PROVENANCE}: {error}"]


def _starts(run: Path) -> list[Start]:
    try:
        return atomic.read_json(run / PROVENANCE, _File).starts
    except (ConfigError, RecursionError):
        return []


def _record(run: RunDirectory, study: Study, is_resumed: bool) -> list[str]:
    earlier, warnings = _starts(run.path), []
    if not earlier and (run.path / PROVENANCE).exists():
        run.set_aside(PROVENANCE)
        warnings.append(f"{PROVENANCE} is damaged. It is set aside, and a new one is begun.")
    start = Start(
        time=datetime.now().astimezone().isoformat(timespec="seconds"),
        resumed=is_resumed,
        command=redaction.blanked_command(sys.orig_argv),
        cwd=os.getcwd(),
        python=platform.python_version(),
        packages=_packages(),
    )
    if root := next(filter(None, map(git_state.repository_of, _project_folders(study))), None):
        try:
            start.git = git_state.read(root)
        except (git_state.GitError, OSError) as error:
            start.no_git_reason = f"Cannot read the repository {root}: {error}"
            warnings.append(f"The run does not record its git commit. {start.no_git_reason}")
    else:
        start.no_git_reason = _why_no_repository(study)
    for each in earlier:
        each.command = redaction.blanked_command(each.command)
    run.write_json(PROVENANCE, _File(starts=[*earlier, start]).model_dump())
    return warnings


def _packages() -> dict[str, str]:
    found: dict[str, str] = {}
    for distribution in metadata.distributions():
        with suppress(OSError, TypeError, ValueError):  # A half-removed package has no metadata.
            fields = distribution.metadata
            if "Name" in fields and "Version" in fields:
                # The first on the import path is the one in use.
                found.setdefault(fields["Name"], fields["Version"])
    return dict(sorted(found.items(), key=lambda item: item[0].lower()))


def _project_folders(study: Study) -> Iterator[Path]:
    """The folders of the config, the environment and other code, if they are the user's own.

    A run's copy does not count: the repository around it may have changed since it was made.
    """
    config = Path(study.document.source)
    if config != QUICKSTART and not study.document.is_stored and os.path.isfile(config):
        yield config.resolve().parent
    for reference in [study.experiment.env.source, *sorted(study.references())]:
        file = usercode.file_of(reference) or usercode.file_of_module(reference)
        if file and not usercode.is_library(file) and not sources.run_of([f"{file}:"]):
            yield file.resolve().parent


def _why_no_repository(study: Study) -> str:
    if folder := next(_project_folders(study), None):
        return f"{folder} is not in a git repository."
    if study.document.is_stored:
        return f"The settings and code are those stored in {Path(study.document.source).parent}."
    return "The experiment uses no file of yours."
