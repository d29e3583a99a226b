"""summary.json: where a run and each of its trials stand."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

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

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}
