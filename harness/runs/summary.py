"""summary.json: where a run and each of its trials stand."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from harness.config import Experiment
from harness.config.score import Mode
from harness.errors import ConfigError
from harness.runs import atomic, migrate

Status = Literal["running", "finished", "failed", "interrupted"]


@dataclass
class TrialSummary:
    id: str
    params: dict[str, Any]
    seed: int
    sampler: str
    status: Status = "running"
    iterations: int = 0
    env_steps: int = 0
    agent_steps: int = 0
    agent_steps_trained: int = 0
    seconds: float = 0.0
    return_mean: float | None = None
    policy_returns: dict[str, float] = field(default_factory=dict)
    evaluation_return_mean: float | None = None
    learner_device: str | None = None
    checkpoint_iteration: int | None = None
    checkpoint: str | None = None
    """The newest checkpoint's folder, relative to the run."""
    score: float | None = None
    """What trials and checkpoints are compared by: the latest value of `score_metric`, or else the
    trainable policies' part of the return."""
    best_checkpoint: str | None = None
    stopped_early: bool = False
    """Whether the scheduler ended it."""
    faults: int = 0
    """How many faults it has recovered from."""
    verdict: str | None = None
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    task: int = 0
    """The number of the task that its returns are from. Each change of task by a resume adds 1."""
    diagnosis: dict[str, str] = field(default_factory=dict)
    """What the learning doctor finds: each symptom's name, and its description with the fix."""
    curriculum_stage: int = 0
    """The stage that its returns are from."""
    curriculum_stages: int = 1
    self_play: bool = False
    """Whether the default score is a rating, which holds only within this trial."""
    common_score: float | None = None
    """With self-play, the return against the fixed opponents, by which trials are compared."""
    score_metric: str | None = None
    """The metric that the `score` setting named when `score` was measured."""
    score_mode: Mode = "max"
    default_score: float | None = None
    """With a `score_metric`, what the score would be without it."""

    @property
    def comparable_score(self) -> float | None:
        """The score, or in place of a rating the common score. None unless it is finite."""
        score = self.common_score if self.self_play and not self.score_metric else self.score
        return score if score is not None and math.isfinite(score) else None

    def set_score_metric(self, experiment: Experiment) -> None:
        """For a trial that has no result yet. Each result says what its own score is."""
        self.score_metric, self.score_mode = experiment.score_metric, experiment.score_mode

    def update(self, result: dict[str, Any], task: int) -> None:
        """Take over the figures of an iteration's result. `task` is the task that it ran on."""
        stage = result.get("curriculum_stage", 0)
        if (task, stage) != (self.task, self.curriculum_stage):
            self.task, self.curriculum_stage, self.evaluation_return_mean = task, stage, None
        self.curriculum_stages = result.get("curriculum_stages", 1)
        for key in ("iterations", "env_steps", "agent_steps", "agent_steps_trained"):
            setattr(self, key, result[key])
        self.return_mean, self.learner_device = result["return_mean"], result["learner_device"]
        self.score = result.get("score")
        self.score_metric, self.default_score = map(result.get, ("score_metric", "default_score"))
        self.score_mode = result.get("score_mode", "max")
        self.self_play, self.common_score = "self_play" in result, result.get("common_score")
        self.seconds = round(result["seconds"]["total"], 3)
        reports = result["policies"].items()
        self.policy_returns = {
            n: each["return_mean"] for n, each in reports if "return_mean" in each
        }
        if "evaluation" in result:
            self.evaluation_return_mean = result["evaluation"]["return_mean"]
        self.faults += result.get("faults", 0)


def standing(result: dict[str, Any]) -> float | None:
    """The number by which a search compares trials, from a result or a summary's fields.

    It is the score, negated if lower is better, or in place of a rating the common score. Any score
    in a later stage of a curriculum beats all before.
    """
    is_rating = result.get("self_play") and not result.get("score_metric")
    score: float | None = result.get("common_score" if is_rating else "score")
    if score is not None and result.get("score_mode") == "min":
        score = -score
    if result.get("curriculum_stages", 1) == 1:
        return score
    within_stage = 0.0 if score is None else 0.5 + math.atan(score) / math.pi
    return float(result["curriculum_stage"] + within_stage)


@dataclass
class Summary:
    name: str
    algorithm: str
    framework: str
    status: Status = "running"
    trials: list[TrialSummary] = field(default_factory=list)
    """The trials that have started, or all of them once the run has ended."""
    tags: list[str] = field(default_factory=list)
    notes: str | None = None

    @classmethod
    def of(cls, experiment: Experiment) -> "Summary":
        """The summary of a run that has yet to start a trial."""
        summary = cls(experiment.name, experiment.algorithm, experiment.framework)
        summary.tags, summary.notes = list(experiment.tags), experiment.notes
        return summary

    def mark_killed(self) -> None:
        """Mark the run as interrupted, which a killed process had no chance to do."""
        self.status = "interrupted"
        for trial in self.trials:
            if trial.status == "running":
                trial.status = "interrupted"

    def to_json(self) -> dict[str, Any]:
        return {"format": migrate.FORMAT, **asdict(self)}

    @classmethod
    def read(cls, file: Path) -> "Summary":
        stored = atomic.read_json(file, dict[str, Any])
        migrate.summary(stored, atomic.checked(stored, _Header, str(file)).format, file.parent)
        try:
            summary = atomic.checked(stored, cls, str(file))
        except ConfigError as error:
            raise ConfigError(f"{error} Mend it, or delete the file to have it rebuilt.") from None
        for trial, written in zip(summary.trials, stored.get("trials", ()), strict=True):
            # Pydantic makes a whole number a float, and a report shows it as it was written.
            whole = {key: value for key, value in written.items() if type(value) is int}
            vars(trial).update(
                {k: v for k, v in whole.items() if type(vars(trial).get(k)) is float}
            )
        return summary


@dataclass
class _Header:
    format: int
