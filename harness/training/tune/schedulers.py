"""Tune's ASHA scheduler, which on a resume is given the scores in the run directory."""

from typing import Any

from ray.tune.schedulers import ASHAScheduler

from harness.cluster import ray_patches
from harness.config.search import Search
from harness.runs.metric_names import has_new_score
from harness.runs.summary import standing
from harness.training.tune.recorder import RunRecorder

_LONGEST_TRIAL = 10**9


def name_of(trial: Any) -> str:
    return str(trial.config["trial"]["id"])


def scheduler_for(search: Search, recorder: RunRecorder) -> Any:
    return _Asha(search, recorder) if search.scheduler == "asha" else None


class _Asha(ASHAScheduler):
    """Identifies a trial by our id, because Tune's id changes when the trial is restarted."""

    def __init__(self, search: Search, recorder: RunRecorder) -> None:
        super().__init__(
            "iterations", "score", "max", _LONGEST_TRIAL, search.every, search.reduction_factor
        )
        for name in recorder.trials:
            for row in recorder.run.trial(name).current_rows():
                self._decide(name, row)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        return self._decide(name_of(trial), result)

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        pass

    def _decide(self, name: str, result: dict[str, Any]) -> str:
        # A rung waits for the next measurement, so that none is used for two rungs.
        is_waiting = "score_metric" in result and not has_new_score(result)
        if is_waiting or (score := standing(result)) is None:
            return str(self.CONTINUE)
        return ray_patches.asha_decision(self, name, result["iterations"], score)
