"""One trial's metrics and checkpoints."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic_core import from_json

from harness.runs import atomic, checkpoint, migrate
from harness.runs.checkpoint import Snapshot
from harness.runs.result import Result
from harness.runs.s3 import bucket_copy
from harness.runs.score import Score
from harness.runs.score_track import ScoreTrack
from harness.runs.summary import TrialSummary

RESULTS, DROPPED = "result.json", "dropped_results.json"
_CHANGES, _STOPPED_EARLY, _PINNED = "changes.json", "stopped_early", "pinned.json"
MAX_AWAITED = 10
"""How many checkpoints are kept beyond `keep` while their episodes have not ended."""


@dataclass(frozen=True)
class CheckpointInfo:
    """A checkpoint that has been read and found valid."""

    path: Path
    iteration: int
    score: Score
    """From training. Its `stages_left` is the stage negated, which orders one trial's alike."""
    is_rated: bool = False
    """Whether the score is self-play's rating."""
    was_picked: bool = False
    """By a final evaluation."""
    greedy: tuple[str, ...] = ()
    ratings: list[tuple[int, float]] = field(default_factory=list, compare=False, repr=False)
    rated_since: int = 0

    @property
    def curriculum_stage(self) -> int:
        return -self.score.stages_left


@dataclass(frozen=True)
class Change:
    """A change by a resume that must take precedence over checkpoints up to `iteration`."""

    iteration: int
    task: int
    """The number of the task from then on. A run starts with task 0."""
    kl_coeffs: list[str] = field(default_factory=list)
    """The policies whose adapted KL weight starts again from the setting."""


VerifiedCheckpoints = dict[tuple[int, ...], CheckpointInfo]
"""Those that were found valid, by their stamps, so that a save need not hash them all again."""


def _read(folder: Path, verified: VerifiedCheckpoints) -> CheckpointInfo:
    """Raises Damaged."""
    if not (stamp := checkpoint.stamp(folder)) or stamp not in verified:
        snapshot = checkpoint.read(folder)
        metadata, stage = snapshot.metadata, snapshot.curriculum_stage
        verified[stamp] = CheckpointInfo(
            folder,
            snapshot.iteration,
            Score(snapshot.score, metadata.get("score_mode", "max"), stages_left=-stage),
            is_rated="league" in metadata and not metadata.get("score_metric"),
            was_picked=bool(metadata.get("picked")),
            greedy=tuple(snapshot.greedy),
            ratings=snapshot.ratings,
            rated_since=snapshot.rated_since,
        )
    return verified[stamp]


def parse_result(line: bytes) -> dict[str, Any] | None:
    """A line of result.json in today's form, or None if it is no whole result."""
    # The first is faster, but refuses the escapes that stand for bytes which are not UTF-8.
    for parse in (partial(from_json, cache_strings="keys"), json.loads):
        with suppress(ValueError, RecursionError):
            row = parse(line)
            if isinstance(row, dict) and type(row.get("iterations")) is int:
                return migrate.result(row)
    return None


def task_of(iteration: int, changes: Sequence[Change]) -> int:
    return max((each.task for each in changes if each.iteration < iteration), default=0)


def of_latest_task(stored: Sequence[CheckpointInfo]) -> list[CheckpointInfo]:
    """The checkpoints of the latest task and stage. Only those can be the best."""
    latest = max(each.score.difficulty for each in stored)
    return [each for each in stored if each.score.difficulty == latest]


def highest(stored: Sequence[CheckpointInfo]) -> CheckpointInfo:
    """The newest wins a tie."""
    return max(of_latest_task(stored), key=lambda each: (each.score, each.iteration))


def best_of(stored: Sequence[CheckpointInfo]) -> CheckpointInfo:
    """The best in training. With self-play it is the newest, as noise would pick among ratings."""
    return of_latest_task(stored)[-1] if stored[-1].is_rated else highest(stored)


def _rated_again(stored: CheckpointInfo, newest: CheckpointInfo) -> CheckpointInfo:
    """With the rating from the newest fit on its task, as later games move all ratings."""
    value = stored.score.value
    if stored.is_rated and newest.rated_since and stored.iteration <= newest.rated_since:
        value = None  # PBT has since replaced these weights, and the pool.
    elif stored.is_rated and newest.ratings and value is not None:
        iterations, values = zip(*newest.ratings, strict=True)
        value = float(np.interp(stored.iteration, iterations, values))
    return replace(stored, score=replace(stored.score, value=value))


def record_checkpoints(entry: TrialSummary, valid: Sequence[CheckpointInfo], run: Path) -> None:
    entry.checkpoint_iteration = valid[-1].iteration if valid else None
    entry.checkpoint = str(valid[-1].path.relative_to(run)) if valid else None
    entry.best_checkpoint = str(best_of(valid).path.relative_to(run)) if valid else None


@dataclass(frozen=True)
class TrialDirectory:
    path: Path

    def rows(self) -> list[dict[str, Any]]:
        """The result of each iteration. A line that a kill cut short is left out."""
        return list({row["iterations"]: row for _, row in self._lines() if row}.values())

    def results(self) -> list[Result]:
        file = self.path / RESULTS
        return [Result.of(row, f"{file}, iteration {row['iterations']}") for row in self.rows()]

    def current_results(self) -> list[Result]:
        """Those of the iterations on the latest task."""
        changes = self.changes()
        task = task_of(sys.maxsize, changes)
        return [each for each in self.results() if task_of(each.iterations, changes) == task]

    def append(self, result: dict[str, Any]) -> None:
        self.create()
        atomic.write_durably(self.path / RESULTS, atomic.as_json(result, indent=None), "ab")

    def create(self) -> None:
        """Create the trial's folder, but never the run's: if that is gone, it must be noticed."""
        for folder in (self.path.parent, self.path):
            folder.mkdir(exist_ok=True)

    def changes(self) -> list[Change]:
        file = self.path / _CHANGES
        return atomic.read_json(file, list[Change]) if file.exists() else []

    def write_changes(self, changes: list[Change]) -> None:
        self.create()
        atomic.replace(self.path / _CHANGES, atomic.as_json(list(map(asdict, changes))))

    def is_current(self, iteration: int) -> bool:
        """Whether the task has stayed the same since that iteration."""
        changes = self.changes()
        return task_of(iteration, changes) == task_of(sys.maxsize, changes)

    def mark_stopped_early(self, is_stopped: bool = True) -> None:
        file = self.path / _STOPPED_EARLY
        file.touch() if is_stopped else file.unlink(missing_ok=True)

    def is_stopped_early(self) -> bool:
        return (self.path / _STOPPED_EARLY).exists()

    def pinned(self) -> list[str]:
        """The names of the checkpoints that no save deletes."""
        file = self.path / _PINNED
        return atomic.read_json(file, list[str]) if file.exists() else []

    def pin(self, checkpoints: Iterable[str]) -> None:
        names = {*self.pinned(), *(Path(each).name for each in checkpoints)}
        self.create()
        atomic.replace(self.path / _PINNED, atomic.as_json(sorted(names)))

    def checkpoints(
        self, verified: VerifiedCheckpoints | None = None, scores: ScoreTrack | None = None
    ) -> tuple[list[CheckpointInfo], dict[Path, str]]:
        """The valid checkpoints, oldest first, and what is wrong with each of the others."""
        valid, damaged, changes = [], {}, self.changes()
        for folder in sorted(self.path.glob("checkpoint_*")):
            try:
                info = _read(folder, {} if verified is None else verified)
                score = replace(info.score, task=task_of(info.iteration, changes))
                score = scores.rescored(info.iteration, score) if scores else score
                valid.append(replace(info, path=folder, score=score))
            except checkpoint.Damaged as error:
                # A run that is still going may just have deleted it.
                if folder.exists():
                    damaged[folder] = str(error)
        valid.sort(key=lambda each: each.iteration)
        newest = {each.score.task: each for each in valid}
        return [_rated_again(each, newest[each.score.task]) for each in valid], damaged

    def checkpoint_at(self, iteration: int) -> CheckpointInfo | None:
        """The one whose folder is named for that iteration, if it is valid. No other is read."""
        try:
            info = _read(self._folder_of(iteration), {})
        except checkpoint.Damaged:
            return None
        score = replace(info.score, task=task_of(iteration, self.changes()))
        return replace(info, score=score) if info.iteration == iteration else None

    def save(
        self,
        snapshot: Snapshot,
        keep: int | Literal["all"],
        verified: VerifiedCheckpoints | None = None,
        scores: ScoreTrack | None = None,
    ) -> list[CheckpointInfo]:
        """Add a checkpoint in one step, and delete the older ones that cannot be the best."""
        verified = {} if verified is None else verified
        draft, target = self.path / ".draft", self._folder_of(snapshot.iteration)
        try:
            self.create()
            draft.mkdir(exist_ok=True)
            checkpoint.write(snapshot, draft)
            _read(draft, verified)
            if target.exists():
                self._set_aside(target)
            os.rename(draft, target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        valid, _ = self.checkpoints(verified, scores)
        wanted, pinned = set(valid if keep == "all" else valid[-keep:]), self.pinned()
        wanted.update(each for each in valid if each.path.name in pinned)
        awaited = [each for each in valid if scores and scores.is_awaited(each.iteration)]
        for difficulty in {each.score.difficulty for each in valid}:
            alike = [each for each in valid if each.score.difficulty == difficulty]
            # An awaited checkpoint's score is from older weights, so it displaces no other.
            scored = [each for each in alike if each not in awaited] or alike
            wanted.update([highest(scored)], [each for each in alike if each.was_picked][-1:])
        kept = [each for each in valid if each in wanted or each in awaited[-MAX_AWAITED:]]
        for stored in set(valid) - set(kept):
            verified.pop(checkpoint.stamp(stored.path), None)
            os.rename(stored.path, draft)
            shutil.rmtree(draft)
        return kept

    def rewind(self) -> tuple[list[CheckpointInfo], list[str]]:
        """Set aside the damaged checkpoints, and the metrics past the newest valid one."""
        valid, damaged = self.checkpoints()
        for folder in damaged:
            self._set_aside(folder)
        last, lines = valid[-1].iteration if valid else 0, self._lines()
        places = {row["iterations"]: at for at, (_, row) in enumerate(lines) if row}
        kept = {at for iteration, at in places.items() if iteration <= last}
        if dropped := [line for at, (line, _) in enumerate(lines) if at not in kept]:
            atomic.write_durably(self.path / DROPPED, b"".join(dropped), "ab")
        if lines:
            atomic.replace(self.path / RESULTS, b"".join(lines[at][0] for at in sorted(kept)))
        if any(each.iteration > last for each in self.changes()):
            self.write_changes(
                [replace(each, iteration=min(each.iteration, last)) for each in self.changes()]
            )
        return valid, list(damaged.values())

    def _folder_of(self, iteration: int) -> Path:
        return self.path / f"checkpoint_{iteration:06d}"

    def _lines(self) -> list[tuple[bytes, dict[str, Any] | None]]:
        """Each line of result.json, and its result if the line is complete."""
        bucket_copy.fetch(file := self.path / RESULTS)
        lines = file.read_bytes().splitlines() if file.is_file() else []
        return [(line + b"\n", parse_result(line)) for line in lines]

    def _set_aside(self, folder: Path) -> None:
        os.rename(folder, tempfile.mkdtemp(prefix=f"damaged_{folder.name}_", dir=self.path))
