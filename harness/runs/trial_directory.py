"""One trial's metrics and checkpoints."""

import json
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, StrictFloat, StrictInt

from harness.config.score import Mode
from harness.runs import atomic, checkpoint, migrate
from harness.runs.checkpoint import Snapshot
from harness.runs.summary import TrialSummary

RESULTS, DROPPED = "result.json", "dropped_results.json"
_CHANGES, _STOPPED_EARLY = "changes.json", "stopped_early"


@dataclass(frozen=True)
class CheckpointInfo:
    """A checkpoint that has been read and found valid."""

    path: Path
    iteration: int
    score: float | None
    task: int = 0
    curriculum_stage: int = 0
    common_score: float | None = None
    """With self-play, what it can be compared with another trial's checkpoints by."""
    score_metric: str | None = None
    """The metric that `score` is, if the experiment named one."""
    score_mode: Mode = "max"

    @property
    def merit(self) -> float:
        """The score, turned so that higher is better."""
        if self.score is None:
            return -math.inf
        return -self.score if self.score_mode == "min" else self.score

    @property
    def difficulty(self) -> tuple[int, int]:
        """Scores can be compared only where this is the same."""
        return self.task, self.curriculum_stage


@dataclass(frozen=True)
class Change:
    """A change by a resume that must take precedence over checkpoints up to `iteration`."""

    iteration: int
    task: int
    """The number of the task from then on. A run starts with task 0."""
    kl_coeffs: list[str] = field(default_factory=list)
    """The policies whose adapted KL weight starts again from the setting."""


class _Contents(NamedTuple):
    iteration: int
    score: float | None
    curriculum_stage: int
    common_score: float | None
    score_metric: str | None
    score_mode: Mode
    ratings: list[tuple[int, float]]
    rated_since: int

    def info(self, folder: Path, task: int) -> CheckpointInfo:
        return CheckpointInfo(
            folder,
            self.iteration,
            self.score,
            task,
            self.curriculum_stage,
            self.common_score,
            self.score_metric,
            self.score_mode,
        )


class VerifiedCheckpoints:
    """Remembers the checkpoints that were found valid, so that a save need not hash them all again.

    A checkpoint is recognised by the inodes, sizes and times of its files. So it is still known
    after its folder is renamed, and is read again after any write to it.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], _Contents] = {}

    def read(self, folder: Path) -> _Contents:
        """Raises Damaged."""
        stamp = checkpoint.stamp(folder)
        if stamp in self._known:
            return self._known[stamp]
        snapshot = checkpoint.read(folder)
        common_score = snapshot.metadata.get("common_score")
        found = _Contents(
            snapshot.iteration,
            snapshot.score,
            snapshot.curriculum_stage,
            common_score,
            snapshot.metadata.get("score_metric"),
            snapshot.metadata.get("score_mode", "max"),
            snapshot.ratings,
            snapshot.rated_since,
        )
        if stamp:
            self._known[stamp] = found
        return found

    def forget_all_but(self, kept: Sequence[CheckpointInfo]) -> None:
        iterations = {each.iteration for each in kept}
        self._known = {key: found for key, found in self._known.items() if found[0] in iterations}


def task_of(iteration: int, changes: Sequence[Change]) -> int:
    return max((each.task for each in changes if each.iteration < iteration), default=0)


def best_of(stored: Sequence[CheckpointInfo]) -> CheckpointInfo:
    """The checkpoint with the best score on the latest task and stage. The newest wins a tie."""
    return max(stored, key=lambda c: (c.difficulty, c.merit, c.iteration))


def best_across_trials(trials: Iterable[Sequence[CheckpointInfo]]) -> CheckpointInfo:
    """A rating depends on the trial's own pool, so trials are compared on common opponents."""
    finalists = [best_of(each) for each in trials if each]
    if all(each.common_score is None for each in finalists):
        return best_of(finalists)
    rescored = [c if c.score_metric else replace(c, score=c.common_score) for c in finalists]
    return finalists[rescored.index(best_of(rescored))]


def _rated_again(stored: CheckpointInfo, newest: _Contents) -> CheckpointInfo:
    """With the rating from the newest fit on its task, as later games move all ratings."""
    if stored.score_metric:
        return stored
    if newest.rated_since and stored.iteration <= newest.rated_since:
        return replace(stored, score=None)  # PBT has since replaced these weights, and the pool.
    if not newest.ratings or stored.score is None:
        return stored
    iterations, values = zip(*newest.ratings, strict=True)
    return replace(stored, score=float(np.interp(stored.iteration, iterations, values)))


def record_checkpoints(entry: TrialSummary, valid: Sequence[CheckpointInfo], run: Path) -> None:
    entry.checkpoint_iteration = valid[-1].iteration if valid else None
    entry.checkpoint = str(valid[-1].path.relative_to(run)) if valid else None
    entry.best_checkpoint = str(best_of(valid).path.relative_to(run)) if valid else None


class _PolicyResult(BaseModel):
    rows: StrictInt = 0
    return_mean: StrictFloat | None = None


class _Seconds(BaseModel):
    sampling: StrictFloat
    learning: StrictFloat
    environment: StrictFloat
    total: StrictFloat


class _Evaluation(BaseModel):
    return_mean: StrictFloat | None


class _SelfPlay(BaseModel):
    rating: StrictFloat | None = None
    rating_low: StrictFloat | None = None
    rating_high: StrictFloat | None = None
    opponents: dict[str, dict[str, StrictFloat]]


class PlottedResult(BaseModel):
    """What a report reads from a line of result.json."""

    env_steps: StrictInt
    return_mean: StrictFloat | None
    policies: dict[str, _PolicyResult]
    seconds: _Seconds
    evaluation: _Evaluation | None = None
    curriculum_stage: StrictInt = 0
    self_play: _SelfPlay | None = None


class _Result(PlottedResult):
    """What a resume reads."""

    agent_steps: StrictInt
    agent_steps_trained: StrictInt
    episodes: StrictInt
    uncredited_rewards: StrictInt
    score: StrictFloat | None = None
    score_metric: str | None = None
    score_mode: Mode = "max"
    default_score: StrictFloat | None = None
    curriculum_stages: StrictInt = 1
    learner_device: str
    config: dict[str, dict[str, Any]] = {}


@dataclass(frozen=True)
class TrialDirectory:
    path: Path

    def rows(self) -> list[dict[str, Any]]:
        """The result of each iteration. A line that a kill cut short is left out."""
        return list({row["iterations"]: row for _, row in self._lines() if row}.values())

    def checked_rows(self, kind: type[PlottedResult] = _Result) -> list[dict[str, Any]]:
        for row in (rows := self.rows()):
            atomic.checked(row, kind, f"{self.path / RESULTS}, iteration {row['iterations']}")
        return rows

    def current_rows(self) -> list[dict[str, Any]]:
        """The results of the iterations on the latest task."""
        changes = self.changes()
        task = task_of(sys.maxsize, changes)
        return [row for row in self.rows() if task_of(row["iterations"], changes) == task]

    def append(self, result: dict[str, Any]) -> bytes:
        self.create()
        atomic.write_durably(self.path / RESULTS, line := atomic.as_json(result, indent=None), "ab")
        return line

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

    def mark_stopped_early(self) -> None:
        (self.path / _STOPPED_EARLY).touch()

    def is_stopped_early(self) -> bool:
        return (self.path / _STOPPED_EARLY).exists()

    def checkpoints(
        self, verified: VerifiedCheckpoints | None = None
    ) -> tuple[list[CheckpointInfo], dict[Path, str]]:
        """The valid checkpoints, oldest first, and what is wrong with each of the others."""
        valid, damaged, changes = [], {}, self.changes()
        verified = verified or VerifiedCheckpoints()
        newest: dict[int, _Contents] = {}
        for folder in sorted(self.path.glob("checkpoint_*")):
            try:
                contents = verified.read(folder)
                task = task_of(contents.iteration, changes)
                valid.append(contents.info(folder, task))
                newest[task] = max(newest.get(task, contents), contents, key=lambda c: c.iteration)
            except checkpoint.Damaged as error:
                # A run that is still going may just have deleted it.
                if folder.exists():
                    damaged[folder] = str(error)
        valid = [_rated_again(each, newest[each.task]) for each in valid]
        return sorted(valid, key=lambda stored: stored.iteration), damaged

    def save(
        self,
        snapshot: Snapshot,
        keep: int | Literal["all"],
        verified: VerifiedCheckpoints | None = None,
    ) -> list[CheckpointInfo]:
        """Add a checkpoint in one step, then keep the newest and each task's and stage's best."""
        verified = verified or VerifiedCheckpoints()
        draft, target = self.path / ".draft", self.path / f"checkpoint_{snapshot.iteration:06d}"
        try:
            self.create()
            draft.mkdir(exist_ok=True)
            checkpoint.write(snapshot, draft)
            verified.read(draft)
            if target.exists():
                self._set_aside(target)
            os.rename(draft, target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        valid, _ = self.checkpoints(verified)
        difficulties = {each.difficulty for each in valid}
        best = {best_of([c for c in valid if c.difficulty == each]) for each in difficulties}
        newest = set(valid if keep == "all" else valid[-keep:])
        kept = [each for each in valid if each in newest or each in best]
        for stored in set(valid) - set(kept):
            os.rename(stored.path, draft)
            shutil.rmtree(draft)
        verified.forget_all_but(kept)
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

    def _lines(self) -> list[tuple[bytes, dict[str, Any] | None]]:
        """Each line of result.json, and its result if the line is complete."""
        file, lines = self.path / RESULTS, []
        for line in file.read_bytes().splitlines() if file.exists() else ():
            try:
                row = json.loads(line)
                is_result = type(row["iterations"]) is int
                lines.append((line + b"\n", migrate.result(row) if is_result else None))
            except (ValueError, KeyError, TypeError):
                lines.append((line + b"\n", None))
        return lines

    def _set_aside(self, folder: Path) -> None:
        os.rename(folder, tempfile.mkdtemp(prefix=f"damaged_{folder.name}_", dir=self.path))
