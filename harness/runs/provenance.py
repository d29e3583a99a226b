"""provenance.json: the command, packages and git state of each start of a run."""

import os
import platform
import re
import subprocess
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

PROVENANCE = "provenance.json"
TIMEOUT_SECONDS = 10
_GIT_VARIABLES = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "LC_ALL": "C"}
_OTHER_REPOSITORY = {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"}
"""Git sets these for a hook, and they would overrule the folder."""


class Git(BaseModel):
    root: str = ""
    commit: str | None
    """None before the first commit."""
    branch: str | None
    remote: str | None
    dirty: bool
    """Whether a tracked file differs from the commit."""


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
    folders = list(_project_folders(study))
    above = (each for folder in folders for each in (folder, *folder.parents))
    if root := next((each for each in above if os.path.exists(each / ".git")), None):
        try:
            start.git = git_state(root)
        except (OSError, subprocess.TimeoutExpired) as error:
            start.no_git_reason = f"Cannot read the repository {root}: {error}"
            warnings.append(f"The run does not record its git commit. {start.no_git_reason}")
    elif folders:
        start.no_git_reason = f"{folders[0]} is not in a git repository."
    else:
        start.no_git_reason = "The experiment uses no file of yours, or only a run's copies."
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


def git_state(root: Path) -> Git:
    """This writes nothing to the repository."""
    # Not `git remote get-url`, as the `insteadOf` rules that it applies often add a token.
    listed = _git(root, "config", "--null", "--get-regexp", r"^remote\..*\.url$")
    addresses = dict(entry.partition("\n")[::2] for entry in listed.split("\0") if entry)
    address = addresses.get("remote.origin.url") or next(iter(addresses.values()), None)
    return Git(
        root=str(root),
        dirty=bool(_git(root, "status", "--porcelain", "--no-renames", "--untracked-files=no")),
        commit=_git(root, "rev-parse", "--quiet", "--verify", "HEAD") or None,
        branch=_git(root, "symbolic-ref", "--quiet", "--short", "HEAD") or None,
        remote=address and without_credentials(address),
    )


def without_credentials(address: str) -> str:
    """A remote's address without its user, password and query. The user `git` is kept."""
    scheme, separator, rest = address.partition("://") if "://" in address else ("", "", address)
    user = "git@" if re.match(r"git@[^@]*$", rest) else ""
    rest = re.split(r"[?#]", re.sub(r"^[^/]*@", "", rest))[0]
    return f"{scheme}{separator}{user}{rest.rpartition('@')[2]}"


def _git(root: Path, *arguments: str) -> str:
    """Git's output. It is empty if a query finds nothing, for which git silently exits with 1."""
    inherited = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
    result = subprocess.run(
        ["git", "-c", "core.fsmonitor=", "-C", str(root), *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env=inherited | _GIT_VARIABLES,
        timeout=TIMEOUT_SECONDS,
        start_new_session=True,  # Ctrl-C is for the run, which stops once this is stored.
    )
    message = " ".join(result.stderr.decode(errors="replace").split())
    if result.returncode and (result.returncode != 1 or message.startswith("error")):
        raise OSError(f"git {arguments[0]} failed: {message[:500] or result.returncode}")
    return result.stdout.decode(errors="surrogateescape").strip()
