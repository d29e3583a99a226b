"""Reads a git repository's commit and whether it is dirty, without writing to it."""

import os
import re
import subprocess
from pathlib import Path

from pydantic import BaseModel

TIMEOUT_SECONDS = 10
_VARIABLES = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "LC_ALL": "C"}
_OTHER_REPOSITORY = {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"}
"""Git sets these for a hook, and they would overrule the folder."""


class GitError(Exception):
    """Git is missing, refuses the repository, or takes too long."""


class Git(BaseModel):
    root: str = ""
    commit: str | None
    """None before the first commit."""
    branch: str | None
    remote: str | None
    dirty: bool
    """Whether a tracked file differs from the commit."""


def repository_of(folder: Path) -> Path | None:
    return next((each for each in (folder, *folder.parents) if os.path.exists(each / ".git")), None)


def read(root: Path) -> Git:
    return Git(
        root=str(root),
        dirty=bool(_git(root, "status", "--porcelain", "--no-renames", "--untracked-files=no")),
        commit=_git(root, "rev-parse", "--quiet", "--verify", "HEAD").strip() or None,
        branch=_git(root, "symbolic-ref", "--quiet", "--short", "HEAD").strip() or None,
        remote=_remote(root),
    )


def _remote(root: Path) -> str | None:
    # Not `git remote get-url`, as the `insteadOf` rules that it applies often add a token.
    listed = _git(root, "config", "--null", "--get-regexp", r"^remote\..*\.url$")
    addresses = dict(entry.partition("\n")[::2] for entry in listed.split("\0") if entry)
    address = addresses.get("remote.origin.url") or next(iter(addresses.values()), None)
    return without_credentials(address) if address else None


def without_credentials(address: str) -> str:
    """A remote's address without its user, password and query. The user `git` is kept."""
    scheme, separator, rest = address.partition("://") if "://" in address else ("", "", address)
    user = "git@" if re.match(r"git@[^@]*$", rest) else ""
    rest = re.split(r"[?#]", re.sub(r"^[^/]*@", "", rest))[0]
    return f"{scheme}{separator}{user}{rest.rpartition('@')[2]}"


def _git(root: Path, *arguments: str) -> str:
    """Git's output. It is empty if a query finds nothing, for which git silently exits with 1."""
    inherited = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
    try:
        result = subprocess.run(
            ["git", "-c", "core.fsmonitor=", "-C", root, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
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
    return result.stdout.decode(errors="surrogateescape")
