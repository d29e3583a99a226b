"""summary.json: where a run and each of its trials stand."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from harness.errors import ConfigError

FORMAT = 1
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
    """The trainable policies' part of the return, by which trials and checkpoints are compared."""
    best_checkpoint: str | None = None
    stopped_early: bool = False
    """Whether the scheduler ended it."""
    faults: int = 0
    """How many it has recovered from."""
    verdict: str | None = None
    error: str | None = None
    warnings: list[str] = field(default_factory=list)


@dataclass
class Summary:
    name: str
    algorithm: str
    framework: str
    status: Status = "running"
    trials: list[TrialSummary] = field(default_factory=list)
    """Those that have started. When the run ends, all."""

    def mark_killed(self) -> None:
        """Say what a process that got no warning could not."""
        self.status = "interrupted"
        for trial in self.trials:
            if trial.status == "running":
                trial.status = "interrupted"

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    @classmethod
    def from_json(cls, stored: dict[str, Any], run: str) -> "Summary":
        if stored["format"] > FORMAT:
            raise ConfigError(
                f"{run} has format {stored['format']}, from a newer harness, and this one reads "
                f"up to {FORMAT}. Upgrade to open it."
            )
        trials = [TrialSummary(**_known(TrialSummary, each)) for each in stored["trials"]]
        return cls(**_known(cls, {**stored, "trials": trials}))


def _known(kind: Any, stored: dict[str, Any]) -> dict[str, Any]:
    return {each.name: stored[each.name] for each in fields(kind) if each.name in stored}
