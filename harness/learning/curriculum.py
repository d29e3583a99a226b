"""Where a trial stands in its curriculum."""

from typing import Any

from harness.config import Experiment
from harness.learning.thresholds import Threshold


class CurriculumProgress:
    """A stage that is passed ends with its iteration, so that its checkpoint belongs to it."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self.stage = 0
        self.episodes = 0
        """How many episodes of this stage have ended."""
        self.is_passed = False

    @property
    def threshold(self) -> Threshold | None:
        """What the trial must reach to pass its stage, once that has had enough episodes."""
        settings = self._experiment.curriculum
        if not settings or self.episodes < settings.min_episodes:
            return None
        if (until := settings.stages[self.stage].until) is None:
            return None
        mode = settings.mode_with(self._experiment.score_mode)
        return Threshold(f"curriculum.stages.{self.stage}.until", settings.metric, until, mode)

    def advance(self) -> bool:
        """Begin the next stage if this one is passed, and return whether it was."""
        was_passed, self.is_passed = self.is_passed, False
        if was_passed:
            self.stage, self.episodes = self.stage + 1, 0
        return was_passed

    def to_json(self) -> dict[str, Any]:
        return {"stage": self.stage, "episodes": self.episodes, "is_passed": self.is_passed}

    def load(self, stored: dict[str, Any]) -> None:
        """A resume may have taken stages away."""
        last = self._experiment.stage_count - 1
        self.stage, self.episodes = min(stored["stage"], last), stored["episodes"]
        self.is_passed = stored["is_passed"] and self.stage < last
