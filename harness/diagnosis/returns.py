"""The symptoms that show in a trial's scores."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from statistics import fmean

from harness.config import Experiment
from harness.config.score import sign_of
from harness.estimates import Estimate
from harness.runs.result import Result
from harness.runs.summary import TrialSummary

WINDOW = 5
MIN_ITERATIONS, LATE_ITERATIONS = 10, 100
"""A flat score is a symptom from half of the run on, but no sooner or later than these."""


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


def below_baseline(trial: TrialSummary, read: Callable[[], Sequence[Result]]) -> str | None:
    """A text if the trial is worse than a baseline, and its score has levelled off.

    The score is level if its gain in the last quarter is noise, or under a quarter of the gap.
    """
    baselines = trial.final.baselines if trial.final and trial.is_judged else {}
    ahead = {name: each for name, each in baselines.items() if each.verdict == "worse"}
    if not (trial.final and ahead) or trial.self_play:
        return None
    staged = (each for each in read() if each.curriculum_stage == trial.curriculum_stage)
    scores = [sign_of(trial.score_mode) * (e.score or 0.0) for e in staged if e.has_new_score]
    if (quarter := len(scores) // 4) < 2:
        return None
    name = max(ahead, key=lambda each: abs(ahead[each].difference or 0))
    gain = Estimate.of(scores[-quarter:]).minus(Estimate.of(scores[-2 * quarter : -quarter]))
    if gain.mean > gain.error and 4 * gain.mean >= abs(ahead[name].difference or 0):
        return None
    return (
        f"The score has levelled off at {trial.final.score:,.4g}, below the baseline {name}'s "
        f"{ahead[name].score:,.4g}. A later stop may help, as the presets anneal the learning rate "
        "to 0 by then. Or raise training.gamma if rewards come late, or give the policy more to "
        "go on with model.rnn or model.critic: central."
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

    def add(self, result: Result) -> None:
        """Judge the return, whatever the `score` setting names, as the policies learn from it."""
        mean, sem = result.unnamed_score
        if mean is None or sem is None:
            return
        ended_steps = result.episodes * (result.value("episode_len_mean") or math.inf)
        if not self._first and 2 * ended_steps < result.env_steps:
            return  # Only the short episodes have ended, so the score is biased.
        score, self._count, self._progress = Estimate(mean, sem), self._count + 1, result.progress
        # A rating is anchored to random play, which one iteration's games measure badly.
        is_rating = result.self_play is not None and self._is_untrained_at_first
        self._first = self._first or (Estimate(0.0, 0.0) if is_rating else score)
        self._recent.append(score)
        if len(self._recent) == WINDOW:
            self._best = max(self._best or self._now(), self._now())
        if (evaluated := result.value("evaluation/score")) is not None:
            error = result.value("evaluation/score_sem")
            self._evaluation = Estimate(evaluated, math.inf if error is None else error), score

    def has_improved(self) -> bool:
        """Whether the score is above an untrained policy's. True if that one is unknown."""
        is_higher = self._first and self._now().exceeds(self._first)
        return bool(is_higher) or not self._is_untrained_at_first

    def symptoms(self, experiment: Experiment, is_warm_start: bool) -> dict[str, str]:
        found, first, best = {}, self._first, self._best
        is_greedy = experiment.evaluation.explore is False
        if first and is_greedy and self._evaluation:  # noqa: SIM102
            if text := greedy_shortfall(*self._evaluation, first):
                found["greedy_below_training"] = f"{text} Set evaluation.explore: auto."
        if not (first and best) or self._count < MIN_ITERATIONS:
            return found
        now, is_late = self._now(), self._progress >= 0.5 or self._count >= LATE_ITERATIONS
        noun = "rating" if experiment.self_play else "return" if experiment.score else "score"
        is_untrained = self._is_untrained_at_first and not is_warm_start
        if has_lost_half(now, best, first) or (is_late and first.exceeds(now)):
            found["score_falls"] = (
                f"The {noun} has fallen from {max(best, first).mean:,.4g} to {now.mean:,.4g}. "
                "Lower training.lr."
            )
            if experiment.env.time_limit != "terminal":
                found["score_falls"] += (
                    " If episodes are shorter than 1 / (1 - gamma) steps, lower training.gamma, "
                    "or set env.time_limit: terminal."
                )
        # A score that is the same in every episode, as in a zero-sum game, measures no skill.
        elif is_late and is_untrained and (first.error or now.error) and not best.exceeds(first):
            preset = "Set preset: standard, or train" if experiment.preset == "rllib" else "Train"
            found["score_as_random"] = (
                f"The {noun} is {now.mean:,.4g} after {self._count} iterations, not clearly "
                f"better than the untrained policy's {first.mean:,.4g}. {preset} for longer "
                "with stop.env_steps. If the agent must remember, set model.rnn."
            )
        return found

    def _now(self) -> Estimate:
        # The iterations' episodes overlap, so their mean is taken to be no surer than one of them.
        return Estimate(*map(fmean, zip(*self._recent, strict=True)))
