"""provenance.json: the command, packages and git state of each start of a run."""

import itertools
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

from harness import usercode
from harness.config import Study
from harness.config.loading import QUICKSTART
from harness.errors import ConfigError
from harness.runs import atomic, git_state, sources
from harness.runs.directory import RunDirectory
from harness.runs.redaction import Redactor

PROVENANCE = "provenance.json"
MAX_DIFF_BYTES = 1_000_000
MAX_UNTRACKED = 200


class Git(BaseModel):
    root: str = ""
    commit: str | None
    branch: str | None
    remote: str | None
    dirty: bool
    """Whether a tracked file differs from the commit."""
    untracked: list[str] = []
    untracked_count: int = 0
    diff: str | None = None
    """The name of the file in the run that holds the uncommitted changes."""
    diff_cut: bool = False
    diff_redacted: bool = False
    diff_left_out: list[str] = []


class Start(BaseModel):
    time: str
    resumed: bool = False
    command: list[str]
    cwd: str
    python: str
    git: Git | None = None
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
    earlier, redactor, warnings = _starts(run.path), Redactor(sys.orig_argv), []
    if not earlier and (run.path / PROVENANCE).exists():
        run.set_aside(PROVENANCE)
        warnings.append(f"{PROVENANCE} is damaged. It is set aside, and a new one is begun.")
    start = Start(
        time=datetime.now().astimezone().isoformat(timespec="seconds"),
        resumed=is_resumed,
        command=redactor.command(),
        cwd=os.getcwd(),
        python=platform.python_version(),
        packages=_packages(),
    )
    if root := next(filter(None, map(git_state.repository_of, _project_folders(study))), None):
        try:
            start.git = _store(git_state.read(root), run.path, redactor)
        except (git_state.GitError, OSError) as error:
            start.no_git_reason = redactor.text(f"Cannot read the repository {root}: {error}")
            warnings.append(f"The run does not record its git commit. {start.no_git_reason}")
    else:
        start.no_git_reason = _why_no_repository(study)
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
        module = sys.modules.get(reference.partition(":")[0])
        file = usercode.file_of(reference) or getattr(module, "__file__", None)
        if file and not usercode.is_library(Path(file)) and not sources.runs_of([f"{file}:"]):
            yield Path(file).resolve().parent


def _why_no_repository(study: Study) -> str:
    if folder := next(_project_folders(study), None):
        return f"{folder} is not in a git repository."
    if study.document.is_stored:
        return f"The settings and code are those stored in {Path(study.document.source).parent}."
    return "The experiment uses no file of yours."


def _store(state: git_state.GitState, run: Path, redactor: Redactor) -> Git:
    git = Git(
        root=str(state.root),
        commit=state.commit,
        branch=state.branch,
        remote=state.remote and redactor.text(state.remote),
        dirty=bool(state.changed),
        untracked=state.untracked[:MAX_UNTRACKED],
        untracked_count=len(state.untracked),
        diff_left_out=state.left_out,
    )
    if state.diffs:
        # The smallest go first, so that a notebook or a data file cannot crowd out the code.
        whole = "".join(sorted(state.diffs, key=len))
        kept = _whole_lines(whole)
        redacted = redactor.text(kept)
        content = _whole_lines(redacted)
        git.diff_cut, git.diff_redacted = (kept, content) != (whole, redacted), redacted != kept
        names = (f"uncommitted_{number}.diff" for number in itertools.count(1))
        git.diff = next(name for name in names if not (run / name).exists())
        atomic.replace(run / git.diff, content.encode(errors="surrogateescape"))
    return git


def _whole_lines(text: str) -> str:
    """The lines that fit in a diff file. Half a line could hold half a secret, which is missed."""
    content = text.encode(errors="surrogateescape")[:MAX_DIFF_BYTES]
    return content[: content.rfind(b"\n") + 1].decode(errors="surrogateescape")
