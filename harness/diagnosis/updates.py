"""The symptoms that show in one policy's updates."""

import math
from collections import defaultdict, deque
from statistics import fmean

from harness.config import Experiment
from harness.config.policy import Training
from harness.runs.result import SPARSE, Result
from harness.spaces.actions import ActionCodec
from harness.wording import plural

WINDOW = 5
"""How many iterations a measurement is the mean of. No symptom is named before that many."""
PATIENCE, ENOUGH_REWARDS = 20, 500
"""The iterations and the rewarded rows that a critic gets to learn something."""
MOST = 0.5
MIN_EXPLAINED_VARIANCE = 0.05
COLLAPSED_ENTROPY = 0.1
"""The share of the first iteration's entropy, or for a Box, of its standard deviation."""
MIN_KL = 1e-6
MANY_INPUTS = 0.25
_EASIER = "the task easier at first, through env.args or a curriculum."
FEW_ITERATIONS, SLOW_STEP_SECONDS, SMALL_BATCH = 25, 2e-3, 256


def too_few_updates(experiment: Experiment, result: Result) -> dict[str, str]:
    """If the stop leaves a slow simulator few iterations, which a smaller batch would multiply."""
    batch, stop = experiment.batch_size, experiment.stop
    seconds, iterations = result.seconds, result.iterations
    runners = result.value("live_runners") or 1
    is_slow = seconds["environment"] * runners > SLOW_STEP_SECONDS * batch
    is_slow = is_slow and seconds["environment"] > seconds["learning"]
    share = stop.share_done(0, result.env_steps, seconds["total"])
    ends_by_iterations = stop.share_done(iterations, 0, 0) >= share
    if not is_slow or ends_by_iterations or batch < 2 * SMALL_BATCH:
        return {}
    if (total := math.ceil(iterations / share)) >= FEW_ITERATIONS:
        return {}
    return {
        "too_few_updates": (
            f"With batches of {batch:,} steps, the stop leaves the policy about "
            f"{plural(total, 'update')}, and the simulator takes most of the time. Write "
            f"training.train_batch_size: {max(SMALL_BATCH, batch // 8)}."
        )
    }


class UpdateHistory:
    def __init__(self) -> None:
        self._count = self._rewarded_rows = self._rows = 0
        self._first_entropy, self._has_varied_rewards = math.nan, False
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=WINDOW))
        self._highest: dict[str, float] = {}
        self._fewest_narrow_inputs = math.inf

    def add(self, stats: dict[str, float]) -> None:
        if not self._count:
            self._first_entropy = stats["entropy"]
        self._count += 1
        self._rows += int(stats["rows"])
        self._rewarded_rows += int(stats["rewarded_rows"])
        self._has_varied_rewards |= bool(stats.get("reward_range", 1))
        self._fewest_narrow_inputs = min(self._fewest_narrow_inputs, stats.get("narrow_inputs", 0))
        for key in ("entropy", "approx_kl", "clip_fraction", "vf_explained_var"):
            if key in stats:
                self._recent[key].append(stats[key])
        self._recent["vf_clip_fraction"].append(stats.get("vf_clip_fraction", 0.0))
        for key, values in self._recent.items():
            if len(values) == WINDOW:
                self._highest[key] = max(self._highest.get(key, -math.inf), fmean(values))

    @property
    def has_sparse_rewards(self) -> bool:
        return 0 < self._rewarded_rows < SPARSE * self._rows

    def unchanging_reward(self) -> dict[str, str]:
        """For a trial whose episodes have all had the same return."""
        if self._has_varied_rewards or not self._rewarded_rows or self._count < PATIENCE:
            return {}
        return {
            "no_reward": (
                f"each of its {self._rows:,} steps has had the same reward, and each episode the "
                f"same return, so it has not found what to aim for. Make {_EASIER}"
            )
        }

    def symptoms(
        self, experiment: Experiment, training: Training, actions: ActionCodec, has_improved: bool
    ) -> dict[str, str]:
        if self._count < WINDOW:
            return {}
        found, mean = {}, {key: fmean(values) for key, values in self._recent.items()}
        if not self._rewarded_rows:
            fix = "Check the agent ids in the environment's rewards, or make"
            if experiment.env.team_reward:
                fix = "If the agents' rewards cancel out, set env.team_reward: null. Otherwise make"
            found["no_reward"] = (
                f"it has had no reward in {self._rows:,} steps, so has nothing to learn from. "
                f"{fix} {_EASIER}"
            )
        if self._rewarded_rows and (capped := mean["vf_clip_fraction"]) > MOST:
            found["value_loss_capped"] = (
                f"the value loss is at its cap for {capped:.0%} of the rows, which give the critic "
                "no gradient. Set training.vf_clip_param: null and training.normalize_values: true."
            )
        if self._rewarded_rows and (clipped := mean["clip_fraction"]) > MOST:
            found["updates_clipped"] = (
                f"{clipped:.0%} of its probability ratios are clipped, so its updates are too "
                "large for training.clip_param. Lower training.lr or training.num_epochs."
            )
        if self._rewarded_rows and not has_improved:
            found |= self._signs_of_standstill(training, actions, mean)
        if self._fewest_narrow_inputs >= MANY_INPUTS and not experiment.env.normalize:
            found["narrow_inputs"] = (
                f"{self._fewest_narrow_inputs:.0%} of the inputs that vary use under 1% of their "
                "bounds, so the network can hardly tell their values apart. Set env.normalize: "
                "true, or tighten the bounds of the Box."
            )
        return found

    def _signs_of_standstill(
        self, training: Training, actions: ActionCodec, mean: dict[str, float]
    ) -> dict[str, str]:
        """These are no faults once the score has improved, as a solved task also shows them."""
        found, explained = {}, self._highest.get("vf_explained_var", 1.0)
        is_capped = mean["vf_clip_fraction"] > MOST
        has_seen_enough = self._count >= PATIENCE and self._rewarded_rows >= ENOUGH_REWARDS
        if has_seen_enough and explained < MIN_EXPLAINED_VARIANCE and not is_capped:
            fixes = [] if training.normalize_values else ["set training.normalize_values: true"]
            fixes += ["raise training.vf_loss_coeff"] if training.vf_loss_coeff < 0.1 else []
            fixes = fixes or ["show it more: model.rnn, or model.critic"]
            found["critic_explains_nothing"] = (
                f"its critic has never explained more than {max(explained, 0):.0%} of the variance "
                f"of the returns. To help it, {', or '.join(fixes)}."
            )
        if (kl := self._highest["approx_kl"]) < MIN_KL:
            found["updates_too_small"] = (
                "its updates hardly change it: their KL divergence has stayed under "
                f"{max(kl, 1e-9):.0e}. Raise training.lr."
            )
        first, now, size = self._first_entropy, mean["entropy"], actions.continuous_size
        if now < (
            first + size * math.log(COLLAPSED_ENTROPY) if size else COLLAPSED_ENTROPY * first
        ):
            found["entropy_collapsed"] = (
                f"its entropy fell from {first:.3g} to {now:.3g} before the score improved, so it "
                "has stopped exploring. Raise training.entropy_coeff, or lower training.lr."
            )
        return found
