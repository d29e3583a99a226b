"""Notices that the metric which `score` names does not appear, and says which ones do."""

import difflib
from typing import Any

from harness.config import Experiment
from harness.config.metrics import is_built_in, is_metric
from harness.runs.metric_names import finite_value, metric_names
from harness.runs.stopping import is_in_last_stage

PATIENCE = 10
"""Iterations to wait for the metric, from the first episode's end. A rare info may come late."""
_MAX_LISTED = 60


class MissingScore:
    def __init__(self) -> None:
        self._seen: dict[str, None] = {}
        """The names in the trial's results, until it has a score."""
        self._scored: set[str] = set()
        """The metrics that it has had as its score. A resume may name another."""
        self._misses, self._was_evaluated = 0, False

    def add(self, result: dict[str, Any]) -> None:
        if (metric := result.get("score_metric")) and result["score"] is not None:
            self._scored.add(metric)

    def problem(self, experiment: Experiment, result: dict[str, Any]) -> tuple[str, bool] | None:
        """Called once for each new result. The message, and whether to give up waiting."""
        if not (score := experiment.score) or score.metric in self._scored:
            return None
        self._seen |= dict.fromkeys(metric_names(result))
        self._was_evaluated |= "evaluation" in result
        curriculum = experiment.curriculum
        # A later stage may bring the metric, unless it takes the score to get there.
        may_come_later = (
            curriculum and curriculum.metric != "score" and not is_in_last_stage(result)
        )
        is_expected = result["episodes"] and not (may_come_later or is_built_in(score.metric))
        in_training = score.metric.removeprefix("evaluation/")
        self._misses += bool(is_expected)
        if finite_value(result, in_training) is not None:
            self._misses = 0  # The name is right, and a later evaluation may have it.
        if result.get("done"):
            return self._message(experiment, result), True
        if not is_expected or (score.is_evaluated and not self._was_evaluated):
            return None
        is_hopeless = self._misses >= PATIENCE and in_training not in self._seen
        return self._message(experiment, result), is_hopeless

    def _message(self, experiment: Experiment, result: dict[str, Any]) -> str:
        assert experiment.score
        metric, count = experiment.score.metric, result["iterations"]
        names = sorted(filter(is_metric, self._seen), key=lambda name: (_order(name), name))
        if experiment.score.is_evaluated and not self._was_evaluated:
            hint = " No evaluation has ended: lower evaluation.every, or train for longer."
        elif not result["episodes"]:
            hint = " No episode has ended: train for longer."
        elif close := difflib.get_close_matches(metric, [*self._seen], n=1, cutoff=0.8):
            hint = f" Did you mean {close[0]}?"
        else:
            hint = " If it is right but rare, report a value for it in every episode."
        more = f" and {len(names) - _MAX_LISTED} more" * (len(names) > _MAX_LISTED)
        return (
            f"score is {metric}, which has not appeared by iteration {count}.{hint}\n"
            f"  The metrics so far: {', '.join(names[:_MAX_LISTED])}{more}."
        )


def _order(name: str) -> int:
    """The user's own numbers come first, and the learner's many last."""
    kind = name.removeprefix("evaluation/").partition("/")[0]
    return {"info": 0, "callbacks": 0, "policies": 2}.get(kind, 1)
