"""All that the driver knows about one trial while a run is in progress."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from harness.config import Trial
from harness.diagnosis import LearningDoctor
from harness.processes import last_words
from harness.runs.checkpoint import Snapshot
from harness.runs.result import Result
from harness.runs.score_track import ScoreTrack
from harness.runs.summary import TrialSummary
from harness.runs.trial_directory import Change, VerifiedCheckpoints, task_of
from harness.training.tune.missing_metric import CURRICULUM, SCORE, MissingMetric

MAX_INCIDENTS = 20


@dataclass(eq=False)
class TrialState:
    """`RunRecorder.trials` holds one for each trial, and nothing else keeps state by trial name.

    It outlasts Tune's own trial object, which is replaced when a trial restarts after a crash.
    """

    planned: Trial
    """The trial as the study first gave it. Optuna's and PBT's values are in `summary.params`."""
    summary: TrialSummary

    # How far the trial has come.
    is_listed: bool = False
    """Whether summary.json lists it, which it does once the trial has started."""
    is_waiting: bool = False
    """Whether PBT is holding it between two iterations."""
    has_ended: bool = False
    """Whether this run is done with it: it has finished, failed or been interrupted."""
    deaths: int = 0
    """How many times it has been restarted because its process died."""

    # The current start of the trial.
    tune_trial: Any = None
    channel: str | None = None
    """Where its processes post what they are doing."""
    acts_on_gpu: bool = False
    has_overtaken: bool = False
    has_reported: bool = False
    """Whether it has given a result since it last started."""
    error: str | None = None
    """Why it must end, from when that is known until Tune has ended it."""
    snapshot: Snapshot | None = None
    """Its weights after its last iteration. Read it with `callback.latest_snapshot`."""
    snapshot_request: Any = None
    """Ray's reference to a newer snapshot that has not been fetched yet."""
    donor: Snapshot | None = None
    """The weights of the better trial from which PBT will start it next."""

    # What the watchdog has seen.
    iteration_began: float | None = None
    iteration_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=20))
    """The lengths of its recent iterations, without the first after each start."""
    next_message_at: float | None = None
    """When the message about its current long iteration may be repeated."""
    was_evaluating: bool = False
    """Whether it has been seen to evaluate since the run was told to stop."""

    # What the recorder has gathered from its results and its folder.
    latest: Result | None = None
    policy_rows: Counter[str] = field(default_factory=Counter)
    """How many rows each policy has learned from."""
    doctor: LearningDoctor = field(default_factory=LearningDoctor)
    scores: ScoreTrack = field(default_factory=ScoreTrack)
    missing_metrics: list[MissingMetric] = field(
        default_factory=lambda: [MissingMetric(SCORE), MissingMetric(CURRICULUM)]
    )
    announced_symptoms: set[str] = field(default_factory=set)
    timings: list[dict[str, Any]] = field(default_factory=list)
    incidents: list[str] = field(default_factory=list)
    """The warnings about past events. The other warnings are derived from the latest result."""
    changes: list[Change] = field(default_factory=list)
    verified: VerifiedCheckpoints = field(default_factory=VerifiedCheckpoints)
    saved_seconds: float = 0.0
    """Its training time at its newest checkpoint."""

    @property
    def name(self) -> str:
        return self.planned.id

    @property
    def is_running(self) -> bool:
        """Whether Tune has a process for it. PBT may be holding that between two iterations."""
        return self.tune_trial is not None and self.tune_trial.status == self.tune_trial.RUNNING

    def add(self, result: Result) -> None:
        """Take an iteration's result into the summary, with the warnings that follow from it."""
        entry, task = self.summary, task_of(result.iterations, self.changes)
        if (task, result.curriculum_stage) != (entry.task, entry.curriculum_stage):
            self.doctor.forget_scores()
        entry.update(result, task)
        self.latest = result
        self.doctor.add(result)
        self.scores.add(result, task)
        for each in self.missing_metrics:
            each.add(self.planned.experiment, result)
        self.policy_rows.update({n: p["rows"] for n, p in result.policies.items() if "rows" in p})
        if result.fault:
            lines = result.fault.splitlines()  # A death's last lines are the simulator's output.
            cause = lines[0 if last_words.DIED in lines[0] else -1][:200]
            self.incidents.append(f"Iteration {entry.iterations} went on after: {cause}")
        lacking = _still_lacking(result, self.policy_rows)
        entry.warnings = [*result.warnings, *lacking, *self.incidents[-MAX_INCIDENTS:]]


def _still_lacking(result: Result, rows: Counter[str]) -> Iterator[str]:
    """What is usual early in a trial, and so is shown only in its summary."""
    for name in (name for name, count in rows.items() if not count):
        yield f"Policy {name} has had no agent to learn from."
    metric, has_played = result.score_metric, result.self_play is not None and result.episodes
    if metric and result.score is None:
        yield f"A trial has no score, as it has no value of {metric} yet."
    if has_played and result.unnamed_score[0] is None:
        yield "No game against another opponent than itself has ended: it has no rating."
    elif has_played and not metric and result.common_score is None:
        yield (
            "It has not yet ended a game against each fixed opponent, so it has no common_score to "
            "be compared with other trials by."
        )
    if result.stages_left:
        yield (
            f"The curriculum has got to stage {result.curriculum_stage}, and its last is "
            f"{result.curriculum_stages - 1}."
        )
    if not result.episodes:
        yield "No episode has ended, so there is no return."
    if count := result.uncredited_rewards:
        yield (
            f"{count:,} rewards count in the return, but no action is credited with them. They "
            "went to an id that never acted, or came later after an agent's end than any before."
        )
