"""Confirms a stop's or a stage's threshold before it fires.

One iteration can meet a threshold by luck, and short episodes end first, so the first to end may
all be successes. A fixed number of fresh episodes, each played to its end, has neither fault.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from harness.config.metrics import is_counter
from harness.config.score import Mode, episode_metric, sign_of
from harness.envs.vector.episode_set import EpisodeSet
from harness.envs.vector.episode_stats import EpisodeStats
from harness.estimates import Estimate
from harness.plan.trial import TrialSpec
from harness.runs.result import Result

EPISODES = (10, 20, 40, 80, 160)
"""The fresh episodes are judged when there are this many. At the last, their mean decides."""
MAX_BATCHES = 40
"""The mean also decides once the episodes have taken this many batches' worth of steps."""
MIN_ITERATIONS, MAX_ITERATIONS = 3, 10
"""The same, where later iterations have to confirm it."""
EPISODES_FOR_EACH_COPY = 20
"""After so many, the episodes that are still running can hardly change the mean."""
LEVEL = 0.98

Play = Callable[[int, int, bool], EpisodeSet | None]
"""Plays so many episodes, after so many others, perhaps as an evaluation. None after a stop."""


class Threshold(NamedTuple):
    setting: str
    metric: str
    value: float
    mode: Mode = "max"

    def lead(self, value: float) -> float:
        """How far past the threshold a value is."""
        return sign_of(self.mode) * (value - self.value)


class _Measurement(NamedTuple):
    value: float
    episodes: int
    """How many ended in its iteration."""
    env_steps: int
    """The trial's, by then."""


class Confirmation:
    def __init__(self, spec: TrialSpec, play: Play) -> None:
        self._spec, self._play = spec, play
        self._since_met: dict[Threshold, list[_Measurement]] = defaultdict(list)
        """The iterations whose mean has met it so far."""
        self._next_try: dict[Threshold, int] = defaultdict(int)
        """The environment steps after which episodes may be played for it again."""

    def confirms(
        self, threshold: Threshold, result: Result, value: float | None, stats: EpisodeStats
    ) -> bool:
        """`value` is the metric's, if this iteration has measured it anew."""
        if value is None:
            return False
        if is_counter(threshold.metric):
            return threshold.lead(value) >= 0
        ended = 0 if threshold.metric.startswith("evaluation/") else len(stats.episodes)
        since_met = self._since_met[threshold]
        since_met.append(_Measurement(value, ended, result.env_steps))
        values, counts, _ = zip(*since_met, strict=True)
        if (lead := threshold.lead(fmean(values, [max(1, each) for each in counts]))) < 0:
            since_met.clear()
        iterations = len(since_met) if since_met and self._is_unbiased(since_met, stats) else 0
        if not ((metric := episode_metric(threshold.metric)) and self._can_play(result)):
            is_clear = lead >= Estimate.of(values).margin(LEVEL)
            return iterations >= (MIN_ITERATIONS if is_clear else MAX_ITERATIONS)
        # A copy may change as it lives, as by a curriculum of its own, and a fresh one never agree.
        if iterations >= MAX_ITERATIONS and sum(counts) >= EPISODES[-1]:
            return True
        is_due = threshold.lead(value) >= 0 and result.env_steps >= self._next_try[threshold]
        return is_due and self._holds_in_fresh_episodes(threshold, metric, result, value)

    def _is_unbiased(self, since_met: list[_Measurement], stats: EpisodeStats) -> bool:
        """Whether all the episodes that were running when it was first met have ended."""
        steps = (since_met[-1].env_steps - since_met[0].env_steps) / self._spec.copies
        episodes = sum(each.episodes for each in since_met) / self._spec.copies
        return steps >= stats.longest or not 0 < episodes < EPISODES_FOR_EACH_COPY

    def _can_play(self, result: Result) -> bool:
        """RLlib code may change the environment or the actions, and would be left out."""
        experiment, length = self._spec.experiment, result.value("episode_len_mean")
        has_rllib_code = experiment.rllib.callbacks.callbacks_class or experiment.rllib.connectors()
        if has_rllib_code or self._spec.plan.sampler == "rllib":
            return False
        is_affordable = length is not None and length <= experiment.batch_size
        return is_affordable and not (experiment.env.is_external or experiment.self_play)

    def _holds_in_fresh_episodes(
        self, threshold: Threshold, metric: str, result: Result, value: float
    ) -> bool:
        played, as_evaluation = EpisodeSet([], [], []), threshold.metric.startswith("evaluation/")
        for count in EPISODES:
            if (more := self._play(count - len(played), len(played), as_evaluation)) is None:
                return False
            played = replace(more, episodes=[*played.episodes, *more.episodes])
            estimate, steps = played.estimate(metric), sum(played.values("episode_len_mean"))
            if estimate and threshold.lead(estimate.mean) < 0:
                break
            if estimate and threshold.lead(estimate.mean) >= _margin(estimate):
                return True
            if steps >= MAX_BATCHES * self._spec.experiment.batch_size:
                break
        if estimate and threshold.lead(estimate.mean) >= 0:
            return True
        # The runners wait meanwhile, so training gets at least as much time before the next try.
        waited = int(steps) * max(1, self._spec.plan.env_runners)
        self._next_try[threshold] = result.env_steps + waited
        gave = f"{estimate.mean:,.4g}" if estimate else "no value"
        result.warnings.append(
            f"{threshold.setting} was met with {value:,.4g}, but {len(played)} fresh episodes gave "
            f"{gave}, so training went on."
        )
        return False


def _margin(estimate: Estimate) -> float:
    """Where all n episodes agree, three in n others may still differ, by as much as the mean."""
    return estimate.margin(LEVEL) or 3 * (abs(estimate.mean) or 1) / estimate.size
