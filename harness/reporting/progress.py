"""How far a run has come, from its files alone."""

import time
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from harness.reporting.selection import RunResults


@dataclass(frozen=True)
class Progress:
    share: float | None
    """None if only a return or a score can stop the run."""
    seconds_left: float | None
    gpu: str
    silent_seconds: float | None
    """Since the latest result, if that is much longer than an iteration has taken."""

    @classmethod
    def of(cls, results: RunResults) -> "Progress":
        study, started = results.study, results.run.summary.trials
        stop = study.experiment.stop
        shares = [stop.share_done(t.iterations, t.env_steps, t.seconds) for t in started]
        left = [  # A resumed run's trials are `interrupted` while they wait for their turn.
            1 - share if trial.status in ("running", "interrupted") else 0.0
            for trial, share in zip(started, shares, strict=True)
        ]
        left += [1.0] * (len(study.trials) - len(started))
        at_once = results.run.plan.get("plan", {}).get("concurrent_trials") or 1
        pace = sum(t.seconds for t in started) / sum(shares) if sum(shares) else None
        going = [results.histories[t.id] for t in started if t.status == "running"]
        going = [each for each in going if each]
        silence = min((time.time() - each.written_at for each in going), default=0)
        usual = max((t.seconds / t.iterations for t in started if t.iterations), default=0)
        return cls(
            1 - fmean(left) if stop.has_budget else None,
            None if pace is None else pace * max(sum(left) / at_once, *left),
            _gpu_use([each.last for each in going]),
            silence if silence > max(30, 3 * usual) else None,
        )


def _gpu_use(latest: list[dict[str, Any]]) -> str:
    """Trials that share a GPU read the same figures, so these are not added up."""
    readings = [each.get("gpu", {}) for each in latest]
    shares = [each["utilisation"] for each in readings if "utilisation" in each]
    memory = [each["memory_mib"] for each in readings if "memory_mib" in each]
    parts = [f"{fmean(shares):.0f}%"] if shares else []
    parts += [f"{max(memory):,.0f} MiB"] if memory else []
    is_on_cpu = all(each.get("learner_device") == "cpu" for each in latest)
    return ", ".join(parts) or (
        "" if not latest else "none: on the CPU" if is_on_cpu else "unknown"
    )
