"""Notices that the metric which a setting names does not appear, and says which ones do."""

from harness.config import Experiment
from harness.config.metrics import is_built_in, is_metric
from harness.runs.result import Result
from harness.wording import closest, listed

SCORE, CURRICULUM = "score", "curriculum.metric"
PATIENCE = 10
"""Iterations to wait for the metric, from the first episode's end. A rare info may come late."""
_MAX_LISTED = 60


class MissingMetric:
    def __init__(self, setting: str) -> None:
        self.setting = setting
        self._seen: dict[str, None] = {}
        """The names in the trial's results, until it has had the metric."""
        self._found: set[str] = set()
        """The metrics that it has had for this setting. A resume may name another."""
        self._misses, self._was_evaluated = 0, False

    def metric_in(self, experiment: Experiment) -> str | None:
        block = experiment.score if self.setting == SCORE else experiment.curriculum
        return block.metric if block else None

    def has_had(self, experiment: Experiment) -> bool:
        return self.metric_in(experiment) in self._found

    def add(self, experiment: Experiment, result: Result) -> None:
        if self.setting == SCORE and result.score_metric and result.score is not None:
            self._found.add(result.score_metric)
        metric = self.metric_in(experiment)
        if self.setting == CURRICULUM and metric and result.value(metric) is not None:
            self._found.add(metric)

    def problem(self, experiment: Experiment, result: Result) -> tuple[str, bool] | None:
        """Called once for each new result. The message, and whether to give up waiting."""
        metric, curriculum = self.metric_in(experiment), experiment.curriculum
        if not metric or metric in self._found:
            return None
        if self.setting == CURRICULUM and (is_built_in(metric) or not result.stages_left):
            return None
        self._seen |= dict.fromkeys(result.metrics())
        self._was_evaluated |= result.evaluation is not None
        # A later stage may bring the score, unless it takes the score to get there.
        may_come_later = (
            self.setting == SCORE
            and curriculum
            and curriculum.metric != SCORE
            and result.stages_left
        )
        is_expected = result.episodes and not (may_come_later or is_built_in(metric))
        in_training = metric.removeprefix("evaluation/")
        self._misses += bool(is_expected)
        if result.value(in_training) is not None:
            self._misses = 0  # The name is right, and a later evaluation may have it.
        if result.done:
            return self._message(metric, result), True
        if not is_expected or (metric != in_training and not self._was_evaluated):
            return None
        is_hopeless = self._misses >= PATIENCE and in_training not in self._seen
        return self._message(metric, result), is_hopeless

    def _message(self, metric: str, result: Result) -> str:
        names = sorted(filter(is_metric, self._seen), key=lambda name: (_order(name), name))
        if metric.startswith("evaluation/") and not self._was_evaluated:
            hint = " No evaluation has ended: lower evaluation.every, or train for longer."
        elif result.info.get(metric.partition("info/")[2], 0) is None:
            hint = " Some of its values are NaN or infinite: leave it out of those steps' infos."
        elif not result.episodes:
            hint = " No episode has ended: train for longer."
        elif close := closest(metric, self._seen, cutoff=0.8):
            hint = f" Did you mean {close}?"
        else:
            hint = " If it is right but rare, report a value for it in every episode."
        return (
            f"{self.setting} is {metric}, which has not appeared by iteration {result.iterations}."
            f"{hint}\n  The metrics so far: {listed(names, _MAX_LISTED)}."
        )


def _order(name: str) -> int:
    """The user's own numbers come first, and the learner's many last."""
    kind = name.removeprefix("evaluation/").partition("/")[0]
    return {"info": 0, "callbacks": 0, "policies": 2}.get(kind, 1)
