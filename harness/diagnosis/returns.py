"""The symptoms that show in a trial's scores."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

from harness.config import Experiment
from harness.runs.metric_names import default_score_key

STANDARD_ERRORS = 3.0
"""How many a difference must exceed to count."""
WINDOW = 5
MIN_ITERATIONS, LATE_ITERATIONS = 10, 100
"""A score that has not moved is named from half of the run on, but within these iterations."""


class Estimate(NamedTuple):
    mean: float
    error: float
    """The standard error of the mean."""

    @classmethod
    def of(cls, scores: Sequence[float]) -> "Estimate":
        return cls(fmean(scores), stdev(scores) / math.sqrt(len(scores)))

    def exceeds(self, other: "Estimate") -> bool:
        return self.mean - other.mean > STANDARD_ERRORS * math.hypot(self.error, other.error)


def has_lost_half(now: Estimate, best: Estimate, baseline: Estimate) -> bool:
    """Whether `now` has less than half of a real gain from `baseline` to `best`."""
    return best.exceeds(baseline) and best.exceeds(now) and 2 * now.mean < best.mean + baseline.mean


def greedy_shortfall(greedy: Estimate, training: Estimate, random: Estimate) -> str | None:
    if not has_lost_half(greedy, training, random):
        return None
    return (
        f"Acting greedily scores {greedy.mean:,.4g}, and sampling scored {training.mean:,.4g} in "
        "training: the policy relies on chance, as to break ties or leave loops."
    )


class ScoreHistory:
    """The first score stands for random play: an untrained policy is all but uniform."""

    def __init__(self, *, is_untrained_at_first: bool = True) -> None:
        self._is_untrained_at_first = is_untrained_at_first
        self._first: Estimate | None = None
        self._recent: deque[Estimate] = deque(maxlen=WINDOW)
        self._best: Estimate | None = None
        self._evaluation: tuple[Estimate, Estimate] | None = None
        """The last evaluation's score, and training's at that time."""
        self._count, self._progress = 0, 0.0

    def add(self, result: dict[str, Any]) -> None:
        """Whatever the `score` setting names, the policies learn from their rewards."""
        key = default_score_key(result)
        if f"{key}_sem" not in result:
            return
        score = Estimate(result[key], result[f"{key}_sem"])
        self._count, self._progress = self._count + 1, result.get("progress", 0.0)
        # A rating is anchored to random play, which one iteration's games measure badly.
        is_rating = "self_play" in result and self._is_untrained_at_first
        self._first = self._first or (Estimate(0.0, 0.0) if is_rating else score)
        self._recent.append(score)
        if len(self._recent) == WINDOW:
            self._best = max(self._best or self._now(), self._now())
        if evaluation := result.get("evaluation"):
            error = evaluation.get("score_sem", math.inf)
            self._evaluation = Estimate(evaluation["score"], error), score

    def has_improved(self) -> bool:
        """Over an untrained policy's score. If that is unknown, it is taken to have."""
        is_higher = self._first and self._now().exceeds(self._first)
        return bool(is_higher) or not self._is_untrained_at_first

    def symptoms(self, experiment: Experiment, is_warm_start: bool) -> Iterator[tuple[str, str]]:
        if not (first := self._first):
            return
        if self._evaluation and not experiment.evaluation.explore:  # noqa: SIM102
            if text := greedy_shortfall(*self._evaluation, first):
                yield "greedy_below_training", f"{text} Set evaluation.explore: true."
        if not (best := self._best) or self._count < MIN_ITERATIONS:
            return
        now, is_late = self._now(), self._progress >= 0.5 or self._count >= LATE_ITERATIONS
        noun = "rating" if experiment.self_play else "return" if experiment.score else "score"
        is_untrained = self._is_untrained_at_first and not is_warm_start
        if has_lost_half(now, best, first) or (is_late and first.exceeds(now)):
            yield (
                "score_falls",
                f"The {noun} has fallen from {max(best, first).mean:,.4g} to {now.mean:,.4g}. "
                f"Lower training.lr{_horizon_advice(experiment)}.",
            )
        # A score that is the same in every episode, as in a zero-sum game, measures no skill.
        elif is_late and is_untrained and (first.error or now.error) and not best.exceeds(first):
            preset = "Set preset: standard, or train" if experiment.preset == "rllib" else "Train"
            yield (
                "score_as_random",
                f"The {noun} is {now.mean:,.4g} after {self._count} iterations, not clearly "
                f"better than the untrained policy's {first.mean:,.4g}. {preset} for longer "
                "with stop.env_steps. If the agent must remember, set model.rnn.",
            )

    def _now(self) -> Estimate:
        # The iterations' episodes overlap, so their mean is taken to be no surer than one of them.
        return Estimate(*map(fmean, zip(*self._recent, strict=True)))


def _horizon_advice(experiment: Experiment) -> str:
    if experiment.env.time_limit == "terminal":
        return ""
    return (
        ". If episodes are shorter than 1 / (1 - gamma) steps, lower training.gamma, or set "
        "env.time_limit: terminal"
    )
