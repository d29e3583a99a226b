"""What the final evaluation found, as summary.json holds it for each trial."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from harness.config.score import Mode
from harness.estimates import Estimate, Interval, Verdict, interval_over_seeds, verdict


@dataclass(kw_only=True)
class Figures:
    """One player's means over the episodes."""

    episodes: int
    score: float | None
    score_sem: float | None
    return_mean: float | None = None
    info: dict[str, float | None] = field(default_factory=dict)
    metrics: dict[str, tuple[float, float | None]] = field(default_factory=dict)
    """Each mean and its standard error, by the metric's name. Its `score` is the default one."""

    def estimate(self, metric: str | None = None) -> Estimate | None:
        """Of a metric, or else of the score."""
        known = self.metrics.get(metric, (None, None)) if metric else (self.score, self.score_sem)
        return _estimate(*known, self.episodes)


@dataclass(kw_only=True)
class BaselineFigures(Figures):
    difference: float | None = None
    """The policy's score less this one's, on the same episodes."""
    difference_sem: float | None = None
    low: float | None = None
    high: float | None = None
    verdict: Verdict = "can't tell"
    """How the policy does, beside this baseline."""

    @property
    def paired(self) -> Estimate | None:
        return _estimate(self.difference, self.difference_sem, self.episodes)


@dataclass(kw_only=True)
class Final(Figures):
    """The best checkpoint's figures, from episodes that had no part in any choice."""

    iteration: int
    explore: bool = True
    """Whether it samples its actions."""
    metric: str | None = None
    """What `score` is. None is the default, also in place of one that episodes cannot measure."""
    mode: Mode = "max"
    is_score: bool = True
    """Whether that is the run's score."""
    blocks: list[float] = field(default_factory=list)
    """Its means over successive blocks of the episodes, by which two trials are paired."""
    pick_score: float | None = None
    """Its score on the earlier episodes that chose it. The run's trials are ranked by that."""
    pick_episodes: int = 0
    baselines: dict[str, BaselineFigures] = field(default_factory=dict)


class Difference(NamedTuple):
    """A configuration's mean less a baseline's, on the same episodes."""

    mean: float
    interval: Interval | None
    verdict: Verdict

    @classmethod
    def over_seeds(cls, seeds: Sequence[Final], baseline: str, sign: int) -> "Difference | None":
        own = [final.baselines[baseline] for final in seeds if baseline in final.baselines]
        if not (paired := [each.paired for each in own if each.paired]):
            return None
        interval = interval_over_seeds(paired)
        said = verdict(interval, sign) if paired[1:] else own[0].verdict
        return cls(fmean(each.mean for each in paired), interval, said)


def _estimate(mean: float | None, sem: float | None, size: int) -> Estimate | None:
    if mean is None:
        return None
    return Estimate(mean, math.inf, 1) if sem is None else Estimate(mean, sem, size)
