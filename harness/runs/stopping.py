"""The stop rules."""

from typing import Any

from harness.config.settings import Stop
from harness.runs.summary import TrialSummary


def progress(stop: Stop, result: dict[str, Any]) -> float:
    """Progress towards the nearest stop rule, from 0 to 1. A return or score gives only 0 or 1."""
    shares = [
        stop.share_done(result["iterations"], result["env_steps"], result["seconds"]["total"])
    ]
    for goal, reached, mode in (
        (stop.return_, result["return_mean"], "max"),
        (stop.score, result.get("score"), result.get("score_mode")),
    ):
        if goal is not None and reached is not None and is_in_last_stage(result):
            shares.append(float(reached <= goal if mode == "min" else reached >= goal))
    return max(shares)


def is_in_last_stage(result: dict[str, Any]) -> bool:
    """Without a curriculum, there is one stage."""
    return bool(result.get("curriculum_stage", 0) + 1 >= result.get("curriculum_stages", 1))


def is_finished(trial: TrialSummary, stop: Stop, is_current: bool = True) -> bool:
    """If `is_current` is false, the trial's returns are from an earlier task, and do not count."""
    reached = vars(trial) | {"seconds": {"total": trial.seconds + 0.001}}
    if not is_current:
        reached |= {"return_mean": None, "score": None}
    return trial.stopped_early or (trial.iterations > 0 and progress(stop, reached) >= 1)
