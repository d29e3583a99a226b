"""Where a trial stands in its curriculum."""

from typing import Any

from harness.config.curriculum import Curriculum
from harness.runs.metric_names import has_new_score, metric_value


class CurriculumProgress:
    """A stage that is passed ends with its iteration, so that its checkpoint belongs to it."""

    def __init__(self, settings: Curriculum | None) -> None:
        self._settings = settings
        self.stage = 0
        self.episodes = 0
        """How many episodes of this stage have ended."""
        self._is_passed = self._has_seen_metric = False

    def advance(self) -> bool:
        """Begin the next stage if this one is passed, and return whether it was."""
        was_passed, self._is_passed = self._is_passed, False
        if was_passed:
            self.stage, self.episodes = self.stage + 1, 0
        return was_passed

    def judge(self, result: dict[str, Any]) -> None:
        """Compare an iteration's metric with the stage's mark, and add the outcome to the result.

        It may be called again, once callbacks have added their metrics.
        """
        if not (settings := self._settings):
            return
        result |= {"curriculum_stage": self.stage, "curriculum_stages": len(settings.stages)}
        if (until := settings.stages[self.stage].until) is None:
            return
        result.pop("missing_curriculum_metric", None)
        is_own_score = settings.metric == "score" and "score_metric" in result
        if is_own_score and not has_new_score(result):
            return
        if (value := metric_value(result, settings.metric)) is None:
            is_due = "evaluation" in result or not settings.metric.startswith("evaluation/")
            if is_due and self.episodes and not self._has_seen_metric:
                result["missing_curriculum_metric"] = settings.metric
            return
        self._has_seen_metric = True
        mode = settings.mode_with(result.get("score_mode", "max"))
        is_met = value >= until if mode == "max" else value <= until
        if is_met and self.episodes >= settings.min_episodes:
            self._is_passed = result["curriculum_stage_passed"] = True

    def to_json(self) -> dict[str, Any]:
        return {"stage": self.stage, "episodes": self.episodes, "is_passed": self._is_passed}

    def load(self, stored: dict[str, Any]) -> None:
        """A resume may have taken stages away."""
        last = len(self._settings.stages) - 1 if self._settings else 0
        self.stage, self.episodes = min(stored["stage"], last), stored["episodes"]
        self._is_passed = stored["is_passed"] and self.stage < last
