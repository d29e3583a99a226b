"""Reads a git repository's commit and uncommitted changes, without writing to it."""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness.runs import redaction
from harness.runs.directory import is_run

TIMEOUT_SECONDS = 10
MAX_OUTPUT_BYTES = 32 << 20
_VARIABLES = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "LC_ALL": "C"}
_OTHER_REPOSITORY = {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"}
"""Git sets these for a hook, and they would overrule the folder."""
_PLAIN_DIFF = (
    *("diff", "--no-ext-diff", "--no-textconv", "--no-color", "--no-renames", "--unified=3"),
    *("--submodule=short", "--src-prefix=a/", "--dst-prefix=b/"),
)


class GitError(Exception):
    """Git is missing, refuses the repository, or takes too long."""


@dataclass
class GitState:
    root: Path
    commit: str | None
    """None before the first commit."""
    branch: str | None
    remote: str | None
    changed: list[str]
    """The tracked files that differ from the commit."""
    untracked: list[str]
    left_out: list[str]
    """The changed files that are not in `diffs`, as their names suggest secrets."""
    diffs: list[str]
    """One for each file. They are not redacted."""


def repository_of(folder: Path) -> Path | None:
    return next((each for each in (folder, *folder.parents) if os.path.exists(each / ".git")), None)


def read(root: Path) -> GitState:
    status = _git(root, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=normal")
    entries = [(entry[:2], entry[3:]) for entry in status.split("\0") if entry]
    changed = [name for code, name in entries if code != "??"]
    untracked = [name for code, name in entries if code == "??" and not _is_output(root / name)]
    commit = _git(root, "rev-parse", "--quiet", "--verify", "HEAD").strip() or None
    branch = _git(root, "symbolic-ref", "--quiet", "--short", "HEAD").strip() or None
    left_out = [name for name in changed if redaction.is_secret_file(name)]
    diffs = _diffs(root, commit, left_out) if changed else []
    return GitState(root, commit, branch, _remote(root), changed, untracked, left_out, diffs)


def _remote(root: Path) -> str | None:
    # Not `git remote get-url`, as the `insteadOf` rules that it applies often add a token.
    listed = _git(root, "config", "--null", "--get-regexp", r"^remote\..*\.url$")
    addresses = dict(entry.partition("\n")[::2] for entry in listed.split("\0") if entry)
    address = addresses.get("remote.origin.url") or next(iter(addresses.values()), None)
    return redaction.remote_address(address) if address else None


def _diffs(root: Path, commit: str | None, left_out: list[str]) -> list[str]:
    base = commit or _git(root, "hash-object", "-t", "tree", os.devnull).strip()
    text = _git(root, *_PLAIN_DIFF, base, "--", *(f":(exclude,literal){n}" for n in left_out))
    return [each for each in re.split(r"(?m)^(?=diff --git )", text) if each]


def _is_output(path: Path) -> bool:
    """Whether it is a folder with nothing but runs and bytecode."""
    if path.name == "__pycache__":
        return True
    if path.is_symlink() or not os.access(path, os.R_OK | os.X_OK) or not path.is_dir():
        return False
    names = os.listdir(path)
    return is_run(names) or all(_is_output(path / name) for name in names)


def _git(root: Path, *arguments: str) -> str:
    """Git's output. It is empty if a query finds nothing, for which git silently exits with 1."""
    inherited = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
    with tempfile.TemporaryFile() as output:
        try:
            result = subprocess.run(
                ["git", "-c", "core.fsmonitor=", "-C", root, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
                env=inherited | _VARIABLES,
                timeout=TIMEOUT_SECONDS,
                start_new_session=True,  # Ctrl-C is for the run, which stops once this is stored.
            )
        except FileNotFoundError:
            raise GitError("git is not installed.") from None
        except subprocess.TimeoutExpired:
            raise GitError(f"git {arguments[0]} took over {TIMEOUT_SECONDS} s.") from None
        message = " ".join(result.stderr.decode(errors="replace").split())
        if result.returncode and (result.returncode != 1 or message.startswith("error")):
            raise GitError(f"git {arguments[0]} failed: {message[:500] or result.returncode}")
        output.seek(0)
        return output.read(MAX_OUTPUT_BYTES).decode(errors="surrogateescape")
