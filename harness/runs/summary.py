"""summary.json: where a run and each of its trials stand."""

from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from harness.config import Experiment
from harness.config.score import Mode
from harness.config.settings import Stop
from harness.errors import ConfigError
from harness.runs import atomic, migrate
from harness.runs.directory import SUMMARY, RunDirectory
from harness.runs.final import Final
from harness.runs.result import Result
from harness.runs.score import Score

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
    gammas: dict[str, float] = field(default_factory=dict)
    """What each policy last learned with."""
    evaluation_return_mean: float | None = None
    learner_device: str | None = None
    checkpoint_iteration: int | None = None
    checkpoint: str | None = None
    """The newest checkpoint's folder, relative to the run."""
    score: float | None = None
    """In training: the latest value of `score_metric`, or else the trainable policies' return."""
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
    reached: dict[str, float] = field(default_factory=dict)
    """The `score`, `return` or `time` of `stop` that it has met, with its value."""
    final: Final | None = None

    @property
    def training_score(self) -> Score:
        """A rating holds only within one trial, so the common score stands in for it."""
        value = self.common_score if self.self_play and not self.score_metric else self.score
        stages_left = self.curriculum_stages - 1 - self.curriculum_stage
        return Score(value, self.score_mode, self.task, stages_left, self.is_complete)

    @property
    def is_complete(self) -> bool:
        return self.status == "finished" and not self.stopped_early

    @property
    def is_judged(self) -> bool:
        """Whether the final evaluation has measured its score."""
        return bool(self.final and self.final.is_score)

    def set_score_metric(self, experiment: Experiment) -> None:
        """For a trial that has no result yet. Each result says what its own score is."""
        self.score_metric, self.score_mode = experiment.score_metric, experiment.score_mode

    def update(self, result: Result, task: int) -> None:
        """Take over the figures of an iteration's result. `task` is the task that it ran on."""
        if (task, result.curriculum_stage) != (self.task, self.curriculum_stage):
            self.task, self.evaluation_return_mean = task, None
        for key in _AS_IN_RESULTS:
            setattr(self, key, getattr(result, key))
        self.self_play = result.self_play is not None
        self.seconds = round(result.seconds["total"], 3)
        returns = ((name, each.get("return_mean")) for name, each in result.policies.items())
        self.policy_returns = {name: value for name, value in returns if value is not None}
        for name in result.policies:
            if (gamma := result.value(f"policies/{name}/gamma")) is not None:
                self.gammas[name] = gamma
        if result.evaluation:
            self.evaluation_return_mean = result.evaluation.get("return_mean")
        self.faults += result.faults


def is_finished(trial: TrialSummary, stop: Stop, is_current: bool = True) -> bool:
    """If `is_current` is false, the trial's returns are from an earlier task, and do not count."""
    goals = [(Score(trial.reached.get("time")), stop.time)]
    if is_current:
        goals.append((Score(trial.reached.get("return")), stop.return_))
        goals.append((Score(trial.reached.get("score"), trial.score_mode), stop.score))
    is_spent = stop.share_done(trial.iterations, trial.env_steps, trial.seconds + 0.001) >= 1
    is_met = any(goal is not None and reached.reaches(goal) for reached, goal in goals)
    return trial.stopped_early or (trial.iterations > 0 and (is_spent or is_met))


_AS_IN_RESULTS = (
    *("iterations", "env_steps", "agent_steps", "agent_steps_trained", "return_mean"),
    *("learner_device", "curriculum_stage", "curriculum_stages", "reached"),
    *("score", "score_metric", "score_mode", "default_score", "common_score"),
)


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
    is_population: bool = False
    """Whether PBT trains it, so that no two trials are seeds of one configuration."""
    final_seconds: float | None = None
    """How long the final evaluation took. None if there has been none since the last training."""
    warnings: list[str] = field(default_factory=list)
    """The final evaluation's."""

    @classmethod
    def of(cls, experiment: Experiment) -> "Summary":
        """The summary of a run that has yet to start a trial."""
        summary = cls(experiment.name, experiment.algorithm, experiment.framework)
        summary.tags, summary.notes = list(experiment.tags), experiment.notes
        summary.is_population = experiment.search.scheduler == "pbt"
        return summary

    @property
    def is_judged(self) -> bool:
        """Whether the trials are compared by the final evaluation, and not by their training."""
        return any(trial.is_judged for trial in self.trials)

    def configurations(self) -> list[list[TrialSummary]]:
        """The trials that differ only in their seeds."""
        groups: dict[str, list[TrialSummary]] = {}
        for trial in self.trials:
            key = trial.id if self.is_population else repr(trial.params)
            groups.setdefault(key, []).append(trial)
        return list(groups.values())

    def scores(self, *, as_picked: bool = False) -> dict[str, Score]:
        """Each trial's score to report, or `as_picked`, the one that ranks it within the run."""
        if not self.is_judged:
            return {trial.id: trial.training_score for trial in self.trials}
        finals = {t.id: t.final for t in self.trials if t.final and t.is_judged}
        as_picked &= all(each.pick_score is not None for each in finals.values())
        mode, found = next(iter(finals.values())).mode, {}
        for trial in self.trials:
            final, own = finals.get(trial.id), trial.training_score
            found[trial.id] = replace(
                own,
                value=(final.pick_score if as_picked else final.score) if final else None,
                mode=mode,
                is_complete=trial.status != "failed",
                in_training=own.gain,
            )
        return found

    def ranked(self) -> list[TrialSummary]:
        """Best first: by configuration, so that one lucky seed wins nothing, and then by seed."""
        scores = self.scores(as_picked=True)
        groups = self.configurations()
        groups.sort(key=lambda seeds: Score.over_seeds([scores[t.id] for t in seeds]), reverse=True)
        by_score = partial(sorted, key=lambda trial: scores[trial.id], reverse=True)
        return [trial for seeds in groups for trial in by_score(seeds)]

    def to_json(self) -> dict[str, Any]:
        best = next((each.id for each in self.ranked()), None)
        return {"format": migrate.FORMAT, **asdict(self), "best_trial": best}

    @classmethod
    def current(cls, run: RunDirectory) -> "Summary":
        """As `read`, but marked as interrupted if the run was killed and had no chance to do so."""
        was_released = run.is_released()  # Asked twice, as the run may start or end in between.
        summary = cls.read(run.path / SUMMARY)
        if summary.status == "running" and was_released and run.is_released():
            summary.status = "interrupted"
            for trial in (each for each in summary.trials if each.status == "running"):
                trial.status = "interrupted"
        return summary

    @classmethod
    def read(cls, file: Path) -> "Summary":
        stored = atomic.read_json(file, dict[str, Any])
        migrate.summary(stored, atomic.checked(stored, _Header, str(file)).format, file.parent)
        try:
            return atomic.checked(stored, cls, str(file))
        except ConfigError as error:
            raise ConfigError(f"{error} Mend it, or delete the file to have it rebuilt.") from None


@dataclass
class _Header:
    format: int
