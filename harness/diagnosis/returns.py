"""The symptoms that show in a trial's scores."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from harness.config import Experiment
from harness.config.score import sign_of
from harness.estimates import STANDARD_ERRORS, Estimate
from harness.runs.result import ENOUGH_EPISODES, Result
from harness.runs.summary import TrialSummary

WINDOW = 5
MIN_ITERATIONS, LATE_ITERATIONS = 10, 100
"""A flat score is a symptom from half of the run on, but no sooner or later than these."""
LIKELY = 2.5
"""In standard errors. The first score may be of few episodes."""
LEVEL = 0.05
"""As a share of the whole gain."""
LEAST_RATING_FALL = 50
"""A rating falls a little on the way to an equilibrium, which exploits weak opponents less."""


class Context(NamedTuple):
    """What else is known of a trial, to tell the causes of a poor score apart."""

    is_warm_start: bool
    gamma: float | None
    """The lowest that the user has written."""
    has_sparse_rewards: bool
    return_has_risen: bool
    """If the score is another metric."""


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
        "to 0 by then. Or give the policy more to go on with model.rnn or model.critic: central."
    )


class ScoreHistory:
    """Of one metric. Its first value stands for random play, as an untrained policy is uniform."""

    def __init__(self, *, is_untrained_at_first: bool = True) -> None:
        self._is_untrained_at_first = is_untrained_at_first
        self._first: Estimate | None = None
        self._recent: deque[Estimate] = deque(maxlen=WINDOW)
        self._best: Estimate | None = None
        self._means: list[float] = []
        self._evaluation: tuple[Estimate, Estimate] | None = None
        """The last evaluation's score, and training's at that time."""
        self._progress, self._sign, self._episodes = 0.0, 1, deque([0], maxlen=3)
        self._lengths: set[float] = set()
        """Up to two different mean lengths of the episodes."""
        self._length = 0.0
        self._iterations: list[int] = []
        """Those of the means."""

    def add(self, result: Result, mean: float | None, sem: float | None, sign: int = 1) -> None:
        """`sign` is -1 where lower is better."""
        self._episodes.append(result.episodes)
        length = result.value("episode_len_mean")
        if mean is None or (sem is None and not result.score_metric):
            return
        if sem is None:  # Successive differences leave out the trend, once that has slowed.
            changes = [abs(b - a) for a, b in pairwise([*self._means[-WINDOW:], sign * mean])]
            sem = fmean(changes or [0])
            self._first = self._first and self._first._replace(error=sem)
        if not self._first and 2 * result.episodes * (length or math.inf) < result.env_steps:
            return  # Only the short episodes have ended, so the score is biased.
        score, self._sign, self._progress = Estimate(sign * mean, sem), sign, result.progress
        # A rating is anchored to random play, which one iteration's games measure badly.
        is_rating = result.self_play is not None and mean == result.value("self_play/rating")
        is_anchored = is_rating and self._is_untrained_at_first
        self._first = self._first or (Estimate(0.0, 0.0) if is_anchored else score)
        self._recent.append(score)
        self._means.append(score.mean)
        self._iterations.append(result.iterations)
        if len(self._recent) == WINDOW:
            self._best = max(self._best or self._now(), self._now())
        self._length = length or 0.0
        if len(self._lengths) < 2:
            self._lengths.add(self._length)
        if (evaluated := result.value("evaluation/score")) is not None:
            error = result.value("evaluation/score_sem")
            self._evaluation = Estimate(evaluated, math.inf if error is None else error), score

    def has_improved(self) -> bool:
        """Whether the score is above an untrained policy's. True if that one is unknown."""
        is_higher = self._first and self._now().exceeds(self._first)
        return bool(is_higher) or not self._is_untrained_at_first

    def has_risen(self) -> bool:
        return bool(self._first and self._now().exceeds(self._first))

    def is_constant(self) -> bool:
        """Whether every episode has had the same score."""
        first, best = self._first, self._best
        return bool(first and best and first == best == self._now() and not first.error)

    def greedy_symptom(self, experiment: Experiment) -> dict[str, str]:
        is_greedy = experiment.evaluation.explore is False
        if self._first and is_greedy and self._evaluation:  # noqa: SIM102
            if text := greedy_shortfall(*self._evaluation, self._first):
                return {"greedy_below_training": f"{text} Set evaluation.explore: auto."}
        return {}

    def symptom(self, experiment: Experiment, context: Context) -> dict[str, str]:
        """What is wrong with the score, under the name of its likeliest cause."""
        if not (found := self._finding(experiment, context)):
            return {}
        name, text, fix = found
        gamma = context.gamma
        horizon = math.inf if gamma is None or gamma == 1 else 1 / (1 - gamma)
        pays_late = context.has_sparse_rewards or len(self._lengths) > 1 or name == "score_falls"
        if context.return_has_risen and name in ("score_falls", "score_as_random"):
            name = "reward_misleads"
            fix = "The return has risen meanwhile, so make the reward pay for what is scored."
        elif 2 * horizon < self._length and pays_late:
            name = "horizon_too_short"
            fix = (
                f"training.gamma {gamma} looks about {horizon:.0f} steps ahead, and an episode has "
                f"{self._length:,.0f}. Write training.gamma: auto."
            )
        elif name == "level":
            return {}  # A solved task has a level score too.
        return {name: f"{text} {fix}"}

    def _finding(self, experiment: Experiment, context: Context) -> tuple[str, str, str] | None:
        """A name, the measurement, and the fix if no cause is known."""
        first, best, count = self._first, self._best, len(self._means)
        if not (first and best) or count < MIN_ITERATIONS:
            return None
        now, is_late = self._now(), self._progress >= 0.5 or count >= LATE_ITERATIONS
        middle, last = self._iterations[(count - 1) // 2], self._iterations[-1]
        noun = experiment.score_metric or ("rating" if experiment.self_play else "score")

        def shown(score: Estimate) -> str:
            return f"{self._sign * score.mean:,.4g}"

        is_slight = noun == "rating" and best.mean - now.mean < LEAST_RATING_FALL
        has_fallen = has_lost_half(now, best, first) and not is_slight
        if has_fallen or (is_late and first.exceeds(now)):
            verb = "fallen" if self._sign > 0 else "risen"
            text = f"The {noun} has {verb} from {shown(max(best, first))} to {shown(now)}."
            return "score_falls", text, "Lower training.lr."
        # A score that is the same in every episode, as in a zero-sum game, measures no skill.
        if not (is_late and (first.error or now.error)):
            return None
        is_untrained = self._is_untrained_at_first and not context.is_warm_start
        gain = now.minus(first)
        if is_untrained and not (best.exceeds(first) or gain.mean > LIKELY * gain.error):
            preset = "Set preset: standard, or train" if experiment.preset == "rllib" else "Train"
            return (
                "score_as_random",
                f"The {noun} is {shown(now)} after {last} iterations, not clearly better than "
                f"the untrained policy's {shown(first)}.",
                f"{preset} for longer with stop.env_steps. If the agent must remember, set "
                "model.rnn.",
            )
        if experiment.self_play or not self._is_level(first):
            return None
        text = f"The {noun} has stayed near {shown(now)} for {last - middle} iterations"
        fix = (
            "More steps will hardly help. Show the policy more with model.rnn or "
            "model.critic: central, or let it explore with a higher training.entropy_coeff."
        )
        goal = experiment.stop.score
        if goal is None and not experiment.score:
            goal = experiment.stop.return_
        if goal is not None and self._sign * goal > now.mean + STANDARD_ERRORS * now.error:
            return "plateau", f"{text}, short of the stop's {goal:,.4g}.", fix
        episodes = max(0, self._episodes[-1] - self._episodes[0])  # PBT may lower the count.
        spread = now.error * math.sqrt(min(ENOUGH_EPISODES, episodes))
        if is_untrained and spread > gain.mean > 0:
            return "plateau", f"{text}, and episodes differ by more than it has gained.", fix
        return ("level", f"{text}.", "") if now.error else None

    def _is_level(self, first: Estimate) -> bool:
        """Whether the second half of the iterations has added next to nothing."""
        count = len(self._means)
        if count < 2 * MIN_ITERATIONS:
            return False
        middle, last = self._means[3 * count // 8 : 5 * count // 8], self._means[3 * count // 4 :]
        return fmean(last) - fmean(middle) < LEVEL * abs(fmean(last) - first.mean)

    def _now(self) -> Estimate:
        # The iterations' episodes overlap, so their mean is taken to be no surer than one of them.
        return Estimate(*map(fmean, zip(*self._recent, strict=True)))
