"""The one order in which checkpoints, trials and configurations are compared."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from harness.config.score import Mode, sign_of


@dataclass(frozen=True)
class Score:
    """The greater of two is the better, whatever the mode. One with no value is the least."""

    value: float | None
    mode: Mode = "max"
    task: int = 0
    """Each change of task by a resume adds 1."""
    stages_left: int = 0
    """How many stages of its curriculum are still to come. Earlier ones are easier."""
    is_complete: bool = True
    """False for a configuration with a seed that has failed, or cannot be judged like the rest."""
    in_training: float = 0.0
    """It breaks a tie in the final evaluation, as between two that are both perfect when greedy."""

    @classmethod
    def over_seeds(cls, scores: Sequence["Score"]) -> "Score":
        """The interquartile mean, at the task and stage of the seed that is furthest behind."""
        behind = min(scores, key=lambda each: each.difficulty)
        values = [each.value for each in scores if each.value is not None and each.is_known]
        is_complete = len(values) == len(scores) and all(each.is_complete for each in scores)
        value = interquartile_mean(values) if values else None
        in_training = fmean(each.in_training for each in scores)
        return replace(behind, value=value, is_complete=is_complete, in_training=in_training)

    @property
    def is_known(self) -> bool:
        return self.value is not None and math.isfinite(self.value)

    @property
    def difficulty(self) -> tuple[int, int]:
        """Values can be compared only where this is the same."""
        return self.task, -self.stages_left

    @property
    def gain(self) -> float:
        """The value, turned so that higher is better."""
        return sign_of(self.mode) * (self.value or 0.0) if self.is_known else 0.0

    @property
    def order(self) -> tuple[bool, bool, tuple[int, int], float, float]:
        return self.is_known, self.is_complete, self.difficulty, self.gain, self.in_training

    def __lt__(self, other: "Score") -> bool:
        return self.order < other.order

    def as_number(self, has_stages: bool) -> float:
        """For an optimiser that needs one, to maximise. Each stage gets a range of width 1."""
        return math.atan(self.gain) / math.pi - self.stages_left if has_stages else self.gain

    def reaches(self, goal: float) -> bool:
        return self.is_known and self.gain >= sign_of(self.mode) * goal


def interquartile_mean(values: Sequence[float]) -> float:
    cut = len(values) // 4
    return fmean(sorted(values)[cut : len(values) - cut])
