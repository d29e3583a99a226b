"""The stop rules."""

from harness.config.settings import Stop
from harness.runs.result import Result
from harness.runs.score import Score
from harness.runs.summary import TrialSummary


def progress(stop: Stop, result: Result) -> float:
    """Progress towards the nearest stop rule, from 0 to 1. A return or score gives only 0 or 1."""
    if result.reached:
        return 1.0
    return stop.share_done(result.iterations, result.env_steps, result.seconds["total"])


def is_finished(trial: TrialSummary, stop: Stop, is_current: bool = True) -> bool:
    """If `is_current` is false, the trial's returns are from an earlier task, and do not count."""
    goals = [(Score(trial.reached.get("time")), stop.time)]
    if is_current:
        goals.append((Score(trial.reached.get("return")), stop.return_))
        goals.append((Score(trial.reached.get("score"), trial.score_mode), stop.score))
    is_spent = stop.share_done(trial.iterations, trial.env_steps, trial.seconds + 0.001) >= 1
    is_met = any(goal is not None and reached.reaches(goal) for reached, goal in goals)
    return trial.stopped_early or (trial.iterations > 0 and (is_spent or is_met))
