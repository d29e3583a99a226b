"""What the environment's steps, resets and episodes took in the checks' random play."""

from dataclasses import dataclass, field
from statistics import fmean

_USUAL_EPISODE = 200
_LONGER_WITH_SKILL = 4


@dataclass
class Timing:
    steps: list[float] = field(default_factory=list)
    resets: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    has_time_limit: bool = False

    @property
    def episode_steps(self) -> int | None:
        """Unless a time limit ended it, a policy that has learned may play for longer."""
        factor = 1 if self.has_time_limit else _LONGER_WITH_SKILL
        return factor * max(self.lengths) if self.lengths else None

    @property
    def step_seconds(self) -> float:
        """With a step's part of a reset. The slowest of each may have loaded or compiled."""
        step, reset = (
            fmean(sorted(each)[:-1] or each or [0]) for each in (self.steps, self.resets)
        )
        return step + reset / fmean(self.lengths or [max(_USUAL_EPISODE, len(self.steps))])
