"""What differs between two runs: settings, code and versions."""

import difflib
import filecmp
import hashlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import redaction
from harness.config import Experiment, variables
from harness.config.document import Document, leaves
from harness.errors import ConfigError
from harness.runs import provenance
from harness.runs.directory import EXPERIMENT
from harness.runs.files.kept import SOURCE, KeptFiles
from harness.runs.reader import Location, StoredRun

MAX_TEXT_BYTES = 200_000
"""Larger files are not compared line by line, which can take difflib minutes."""


def compare(first: Location, second: Location) -> dict[str, Any]:
    """The document of `diff --json`. `git` and `versions` are None if they cannot be compared."""
    a, b = _Side(first), _Side(second)
    sections = list(Experiment.model_fields)
    settings = _differences(a.settings, b.settings)
    settings.sort(key=lambda d: [d["name"].partition(".")[0] != section for section in sections])
    versions = _differences(a.versions, b.versions)
    versions = [each for each in versions if a.knows(each["name"]) and b.knows(each["name"])]
    try:
        files = list(_changed_files(a.run.path, b.run.path))
    except OSError as error:
        raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return {
        "settings": settings,
        "git": _differences(a.git, b.git) if a.starts and b.starts and (a.git or b.git) else None,
        "versions": versions if a.versions and b.versions else None,
        "files": files,
        "warnings": list(dict.fromkeys(a.warnings + b.warnings)),
    }


class _Side:
    """What one run says about itself, as flat tables."""

    def __init__(self, location: Location) -> None:
        self.name, self.run = os.fspath(location), StoredRun.open(location)
        self.starts = provenance.read(self.run.path)
        self.warnings = list(self.run.warnings)
        self.settings, self.git, self.versions = self._settings(), self._git(), self._versions()

    def knows(self, package: str) -> bool:
        """Whether the run recorded this package's version, or that it was not installed."""
        return bool(self.starts) or package in self.versions

    def _settings(self) -> dict[str, Any]:
        stored = Document.read(self.run.path / EXPERIMENT, in_run=True).data
        try:
            tree = self.run.study().resolved() | {"resources": stored.get("resources") or {}}
        except ConfigError as error:
            tree = stored
            self.warnings.append(f"The settings of {self.name} are compared as written: {error}")
        settings = {
            path: self._portable(value) for path, value in leaves(variables.comparable(tree))
        }
        # Every run's `init_from` names its own copy, so only the weights tell two apart.
        for file in self.run.path.glob("initial/arrays.npz"):
            settings["init_from (SHA-256)"] = _digest(file)
        return settings

    def _portable(self, value: Any) -> Any:
        """The value as JSON can hold it, with paths into the run made relative."""
        if isinstance(value, dict):
            return {name: self._portable(each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._portable, value))
        if isinstance(value, int | None) or (isinstance(value, float) and math.isfinite(value)):
            return value
        return str(value).removeprefix(f"{self.run.path}/")

    def _git(self) -> dict[str, Any]:
        if not self.starts:
            has_file = os.path.exists(self.run.path / provenance.PROVENANCE)
            self.warnings.append(
                f"{self.name} has {'a damaged' if has_file else 'no'} {provenance.PROVENANCE}, so "
                "its git commit and the versions of most packages are not recorded."
            )
            return {}
        if self.starts[0]["resumed"]:
            self.warnings.append(f"The first start of {self.name} is not recorded.")
        # A resume has a repository only if it brought in new code.
        git = next((start["git"] for start in reversed(self.starts) if start["git"]), None)
        if git is None:
            reason = self.starts[0]["no_git_reason"] or ""
            self.warnings.append(f"{self.name} has no git commit recorded. {reason}".rstrip())
            return {}
        return {key: git[key] for key in ("commit", "branch", "remote", "dirty")}

    def _versions(self) -> dict[str, Any]:
        recorded = [{"python": start["python"]} | start["packages"] for start in self.starts]
        if any(each != recorded[-1] for each in recorded):
            self.warnings.append(
                f"{self.name} was resumed with other versions. Its latest ones are compared."
            )
        versions = recorded[-1] if recorded else self.run.plan.get("versions")
        if not isinstance(versions, dict):
            return {}
        return {re.sub(r"[-_.]+", "-", name).lower(): each for name, each in versions.items()}


def _differences(a: dict[str, Any], b: dict[str, Any]) -> list[dict[str, Any]]:
    names = (name for name in a | b if a.get(name) != b.get(name))
    return [{"name": name, "a": a.get(name), "b": b.get(name)} for name in names]


def _digest(file: Path) -> str:
    try:
        with file.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()[:12]
    except OSError as error:
        return f"unknown: {error.strerror}"


def _changed_files(*runs: Path) -> Iterator[dict[str, str | None]]:
    """A file has no `diff` if it is binary or large, has secrets, or is known only by its hash."""
    a, b = (_files_in(run / SOURCE) for run in runs)
    for name in sorted(a.keys() | b.keys()):
        only_in = "a" if name not in b else "b" if name not in a else None
        if only_in or not filecmp.cmp(a[name], b[name], shallow=False):
            diff = _unified(name, a.get(name), b.get(name))
            yield {"path": name, "only_in": only_in, "diff": diff}
    first, second = (
        {e.place: e.sha256 for e in KeptFiles(run).entries.values() if e.sha256 and not e.is_copied}
        for run in runs
    )
    for name in (name for name, digest in first.items() if second.get(name, digest) != digest):
        yield {"path": name.removeprefix(f"{SOURCE}/"), "only_in": None, "diff": None}


def _files_in(folder: Path) -> dict[str, Path]:
    """The copied files, without links and bytecode."""
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    found = {str(f.relative_to(folder)): f for f in files if f.is_file() and not f.is_symlink()}
    return {name: file for name, file in found.items() if "__pycache__" not in name}


def _unified(name: str, a: Path | None, b: Path | None) -> str | None:
    before, after = _lines(a), _lines(b)
    if before is None or after is None:
        return None
    labels = f"a/{name}" if a else os.devnull, f"b/{name}" if b else os.devnull
    return "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
        for line in difflib.unified_diff(before, after, *labels)
    )


def _lines(file: Path | None) -> list[str] | None:
    """None for a binary or large file, and for one with secrets."""
    if file and file.stat().st_size > MAX_TEXT_BYTES:
        return None
    if file and (redaction.is_credentials_file(f"/{file.name}") or redaction.is_in_file(file)):
        return None
    text = file.read_bytes().decode(errors="backslashreplace") if file else ""
    return None if "\0" in text else re.findall(r".*\n|.+", text)
