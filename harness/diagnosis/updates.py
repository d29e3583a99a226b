"""The symptoms that show in one policy's updates."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from statistics import fmean

from harness.config import Experiment
from harness.config.settings import PolicySettings
from harness.spaces.actions import ActionCodec

WINDOW = 5
"""A measurement is the mean over so many iterations, and nothing is said before there are."""
PATIENCE = 20
"""The iterations that a critic gets to learn something."""
MOST = 0.5
MIN_EXPLAINED_VARIANCE = 0.05
COLLAPSED_ENTROPY = 0.1
"""The share of the first iteration's entropy, or for a Box, of its standard deviation."""
MIN_KL = 1e-6
MANY_INPUTS = 0.25


class UpdateHistory:
    def __init__(self) -> None:
        self._count = self._rewarded_rows = self._rows = 0
        self._first_entropy = math.nan
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=WINDOW))
        self._highest: dict[str, float] = {}
        self._fewest_narrow_inputs = math.inf

    def add(self, stats: dict[str, float]) -> None:
        if not self._count:
            self._first_entropy = stats["entropy"]
        self._count += 1
        self._rows += int(stats["rows"])
        self._rewarded_rows += int(stats["rewarded_rows"])
        self._fewest_narrow_inputs = min(self._fewest_narrow_inputs, stats.get("narrow_inputs", 0))
        for key in ("entropy", "approx_kl", "clip_fraction", "vf_explained_var"):
            if key in stats:
                self._recent[key].append(stats[key])
        self._recent["vf_clip_fraction"].append(stats.get("vf_clip_fraction", 0.0))
        for key, values in self._recent.items():
            if len(values) == WINDOW:
                self._highest[key] = max(self._highest.get(key, -math.inf), fmean(values))

    def symptoms(
        self,
        experiment: Experiment,
        settings: PolicySettings,
        actions: ActionCodec,
        has_improved: bool,
    ) -> Iterator[tuple[str, str]]:
        """Some count only while the score has not improved. A policy that has found what to do is
        right to be sure of it and to stay, and may leave its critic only noise to explain."""
        if self._count < WINDOW:
            return
        if not self._rewarded_rows:
            yield "no_reward", _no_reward(self._rows, experiment)
        else:
            yield from self._critic_symptoms(settings, has_improved)
            yield from self._step_size_symptoms(has_improved)
            if not has_improved and self._has_entropy_collapsed(actions):
                yield (
                    "entropy_collapsed",
                    f"its entropy fell from {self._first_entropy:.3g} to "
                    f"{self._mean('entropy'):.3g} before the score improved, so it has stopped "
                    "exploring. Raise training.entropy_coeff, or lower training.lr.",
                )
        if self._fewest_narrow_inputs >= MANY_INPUTS and not experiment.env.normalize:
            yield (
                "narrow_inputs",
                f"{self._fewest_narrow_inputs:.0%} of the inputs that vary use under 1% of their "
                "bounds, so the network can hardly tell their values apart. Set env.normalize: "
                "true, or tighten the bounds of the Box.",
            )

    def _mean(self, key: str) -> float:
        return fmean(self._recent[key])

    def _critic_symptoms(
        self, settings: PolicySettings, has_improved: bool
    ) -> Iterator[tuple[str, str]]:
        explained = self._highest.get("vf_explained_var", 1.0)
        if (capped := self._mean("vf_clip_fraction")) > MOST:
            yield (
                "value_loss_capped",
                f"the value loss is at its cap for {capped:.0%} of the rows, which give the critic "
                "no gradient. Set training.vf_clip_param: null and training.normalize_values: "
                "true.",
            )
        elif self._count >= PATIENCE and explained < MIN_EXPLAINED_VARIANCE and not has_improved:
            fixes = ["set training.normalize_values: true"] * (
                not settings.training.normalize_values
            )
            fixes += ["raise training.vf_loss_coeff"] * (settings.training.vf_loss_coeff < 0.1)
            fixes = fixes or ["lower training.gamma", "show it more: model.rnn, or model.critic"]
            yield (
                "critic_explains_nothing",
                f"its critic has never explained more than {max(explained, 0):.0%} of the variance "
                f"of the returns. To help it, {', or '.join(fixes)}.",
            )

    def _step_size_symptoms(self, has_improved: bool) -> Iterator[tuple[str, str]]:
        if (clipped := self._mean("clip_fraction")) > MOST:
            yield (
                "updates_clipped",
                f"{clipped:.0%} of its probability ratios are clipped, so its updates are too "
                "large for training.clip_param. Lower training.lr or training.num_epochs.",
            )
        if (kl := self._highest["approx_kl"]) < MIN_KL and not has_improved:
            yield (
                "updates_too_small",
                f"its updates hardly change it: their KL divergence has stayed under "
                f"{max(kl, 1e-9):.0e}. Raise training.lr.",
            )

    def _has_entropy_collapsed(self, actions: ActionCodec) -> bool:
        first, now = self._first_entropy, self._mean("entropy")
        if actions.continuous_size:
            return (now - first) / actions.continuous_size < math.log(COLLAPSED_ENTROPY)
        return now < COLLAPSED_ENTROPY * first


def _no_reward(rows: int, experiment: Experiment) -> str:
    if experiment.env.team_reward:
        fix = "If the agents' rewards cancel out, set env.team_reward: null. Otherwise make"
    else:
        fix = "Check the agent ids in the environment's rewards, or make"
    return (
        f"it has had no reward in {rows:,} steps, so has nothing to learn from. {fix} the task "
        "easier at first, through env.args."
    )
