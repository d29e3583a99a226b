"""One trial's metrics and checkpoints."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.runs import checkpoint, files
from harness.runs.checkpoint import Snapshot


@dataclass(frozen=True)
class Stored:
    """A checkpoint that has been read and found whole."""

    path: Path
    iteration: int
    score: float | None


def best_of(stored: Sequence[Stored]) -> Stored:
    """The highest score, and of equals the newest."""
    return max(stored, key=lambda c: (-math.inf if c.score is None else c.score, c.iteration))


@dataclass(frozen=True)
class TrialFolder:
    path: Path

    def rows(self) -> list[dict[str, Any]]:
        """The result of each iteration. A line that a kill cut short is left out."""
        file, rows = self.path / "result.json", {}
        for line in file.read_bytes().splitlines() if file.exists() else ():
            try:
                row = json.loads(line)
                rows[row["iterations"]] = row
            except (ValueError, KeyError, TypeError):
                continue
        return list(rows.values())

    def append(self, result: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        files.write_durably(self.path / "result.json", files.as_json(result, indent=None), "ab")

    def checkpoints(self) -> tuple[list[Stored], dict[Path, str]]:
        """The whole ones, oldest first, and what is wrong with each of the others."""
        whole, damaged = [], {}
        for folder in sorted(self.path.glob("checkpoint_*")):
            try:
                snapshot = checkpoint.read(folder)
                whole.append(Stored(folder, snapshot.iteration, snapshot.score))
            except checkpoint.Damaged as error:
                # A run that is still going may just have retired it.
                if folder.exists():
                    damaged[folder] = str(error)
        return sorted(whole, key=lambda stored: stored.iteration), damaged

    def save(self, snapshot: Snapshot, keep: int) -> list[Stored]:
        """Add a checkpoint in one step, then keep the newest whole ones and the best."""
        draft, target = self.path / ".draft", self.path / f"checkpoint_{snapshot.iteration:06d}"
        try:
            draft.mkdir(parents=True, exist_ok=True)
            checkpoint.write(snapshot, draft)
            checkpoint.read(draft)
            if target.exists():
                self._set_aside(target)
            os.rename(draft, target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        whole, _ = self.checkpoints()
        kept = [each for each in whole if each in whole[-keep:] or each == best_of(whole)]
        for stored in set(whole) - set(kept):
            os.rename(stored.path, draft)
            shutil.rmtree(draft)
        return kept

    def rewind(self) -> tuple[list[Stored], list[str]]:
        """Drop the metrics past the newest whole checkpoint, and set damaged checkpoints aside."""
        whole, damaged = self.checkpoints()
        for folder in damaged:
            self._set_aside(folder)
        if self.path.exists():
            last = whole[-1].iteration if whole else 0
            lines = (files.as_json(r, indent=None) for r in self.rows() if r["iterations"] <= last)
            files.replace(self.path / "result.json", b"".join(lines))
        return whole, list(damaged.values())

    def _set_aside(self, folder: Path) -> None:
        os.rename(folder, tempfile.mkdtemp(prefix=f"damaged_{folder.name}_", dir=self.path))
