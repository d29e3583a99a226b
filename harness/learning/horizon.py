"""`gamma: auto`: how far ahead a policy looks. docs/learning.md has the reasons.

The critic comes to look as far as the episodes last, as the return that we report does. The policy
follows it, except while its actions are seen to pay at once, and others make the rest noisy.
"""

import math
from dataclasses import dataclass

import numpy as np

from harness.config import Training
from harness.config.policy import AUTO_LAMBDA
from harness.envs.vector.episode_stats import EpisodeStats
from harness.learning.advantages import Discount, Discounts, Steps, gae
from harness.learning.return_scaling import ReturnScaling
from harness.runs.result import SPARSE
from harness.sampling.rollout import ANCHOR_LOGP, LOGP, REWARDS, TERMINATED, Columns, Rollout

SHORT = Discount(gamma=0.85, lambda_=0.6)
LONGEST, LONGEST_IN_EPISODES = 500, 2
"""The horizon where no time limit bounds it: so many steps, or episodes if that is more."""
_FIRST_HORIZON, _GROWING_BATCHES, _GROWING_SHARE = 100, 240, 0.5
"""Where episodes can be lost, a policy that looks far ahead from the start learns only to survive.
So the horizon grows over so many batches, or that share of the run if it is less."""
_SPARSE_LAMBDA = 0.99
"""For sparse rewards, whose cause may be missing from the observations."""
_FIRST_LAMBDA, _BATCHES_HALF_LIFE = 0.98, 100
"""Until the critic has learned to foresee how episodes end."""
_PARTS_OF_A_GAME, _LEAST_GAME_LAMBDA = 5, 0.5
"""A result follows from both sides' later blunders too, so the critic soon stands in for it."""
_EPISODES_HALF_LIFE, _DECAY = 20, 0.85
"""Of the sums over episodes, and in each iteration of those over batches."""
_SIGNIFICANT, _BEYOND_DOUBT = 2.0, 3.0
"""In standard errors."""
_CAUTION = 8.0
"""A late gain can hide in the noise. The fewer the other agents, the less that risk is worth."""
_LESS_NOISY = 0.8
_MAX_LOG_RATIO, _LEAST_CHANGE = 2.0, 1e-4


@dataclass
class Horizon:
    """One policy's. The field names are stored in checkpoints."""

    batches: int = 0
    rows: float = 0.0
    rewarded_rows: float = 0.0
    episodes: float = 0.0
    steps: float = 0.0
    terminations: float = 0.0
    """Of one agent. These five sums give more weight to the latest."""
    shortest: int = 0
    longest: int = 0
    """Of the episodes that have ended, and of all."""
    others: float = 0.0
    """How many more agents than one act in a step."""
    has_late_rewards: bool = False
    """Whether agents are paid after they are done."""
    early_gain: float = 0.0
    late_gain: float = 0.0
    variance: float = 0.0
    """Sums of each batch's gains in standard errors, and what they vary by if there is none."""
    is_short: bool = False

    def add_batch(self, rollout: Rollout, stats: EpisodeStats) -> None:
        rewarded, terminated = (np.count_nonzero(rollout.columns[k]) for k in (REWARDS, TERMINATED))
        self.batches += 1
        self.rows = _DECAY * self.rows + len(rollout)
        self.rewarded_rows = _DECAY * self.rewarded_rows + int(rewarded)
        lengths, steps = [each.length for each in stats.episodes], max(1, stats.env_steps)
        kept = 0.5 ** (len(lengths) / _EPISODES_HALF_LIFE)
        self.episodes = kept * self.episodes + len(lengths)
        self.steps = kept * self.steps + sum(lengths)
        self.terminations = kept * self.terminations + int(terminated) * steps / len(rollout)
        self.shortest = min(filter(None, [self.shortest, *lengths]), default=0)
        self.longest = max([self.longest, stats.longest, *lengths])
        self.others = max(0.0, stats.agent_steps / steps - 1)
        self.has_late_rewards |= stats.uncredited_rewards > 0
        self.is_short &= self.may_be_short

    @property
    def may_be_short(self) -> bool:
        """A short horizon is there to leave out the noise of other agents' actions."""
        pays_late = self._has_outcomes or self._is_sparse or self.has_late_rewards
        return self.others >= 0.5 and not pays_late

    def add_gains(
        self, rollout: Rollout, evaluated: Columns, long: Discount, scaling: ReturnScaling
    ) -> None:
        """Measure what the last few updates gain on these new rows, and how soon.

        How much likelier they have made an action depends on chance alone, given the state. So only
        the action's own effects correlate with it, and those of other agents do not.
        """
        log_ratio = evaluated[ANCHOR_LOGP] - rollout.columns[LOGP]
        change = -np.exp(np.minimum(log_ratio, _MAX_LOG_RATIO))
        if change.std() < _LEAST_CHANGE:
            return
        steps = Steps.of(rollout, evaluated, scaling)
        whole, _ = gae(*steps, *long)
        soon, _ = gae(*steps.for_shorter(SHORT, rollout.columns[TERMINATED]), *SHORT)
        self.early_gain = _DECAY * self.early_gain + _correlation(change, soon)
        self.late_gain = _DECAY * self.late_gain + _correlation(change, whole - soon)
        self.variance = _DECAY**2 * self.variance + 1
        early, late = (e / math.sqrt(self.variance) for e in (self.early_gain, abs(self.late_gain)))
        if self.is_short:
            pays_at_once, most_noise = early > 0 and late < max(_BEYOND_DOUBT, early / 3), 1.0
        else:
            pays_at_once = early > _SIGNIFICANT + _CAUTION / self.others and late < _SIGNIFICANT
            most_noise = _LESS_NOISY
        self.is_short = pays_at_once and bool(soon.std() < most_noise * whole.std())

    def discounts(
        self, training: Training, algorithm: str, share_done: float = 1.0, *, is_game: bool = False
    ) -> Discounts:
        """What the user has written is used as written."""
        long = Discount(
            *training.longest_discount(algorithm, 1 - 1 / self._steps_ahead(share_done))
        )
        short = SHORT
        if training.gamma != "auto":
            return Discounts(long, long)
        if training.lambda_ != "auto":
            short = short._replace(lambda_=long.lambda_)
        else:
            long = long._replace(lambda_=min(self._lambda(), self._game_lambda() if is_game else 1))
        return Discounts(long, short if self.is_short and short.gamma < long.gamma else long)

    @property
    def _has_outcomes(self) -> bool:
        """Whether episodes differ in length. How one ends may follow from much earlier actions."""
        return self.shortest not in (0, self.longest)

    @property
    def _is_sparse(self) -> bool:
        return self.rewarded_rows < SPARSE * self.rows

    def _steps_ahead(self, share_done: float) -> float:
        """The mean steps left to a time limit. Past one, a value is only the critic's own guess."""
        if not self.episodes:
            return LONGEST
        longest = max(LONGEST, LONGEST_IN_EPISODES * self.steps / self.episodes)
        if self._has_outcomes and not self._is_sparse:
            grown = min(1, max(self.batches / _GROWING_BATCHES, share_done / _GROWING_SHARE))
            longest = _FIRST_HORIZON * (longest / _FIRST_HORIZON) ** grown
        cut_off = self.episodes - self.terminations
        return max(2, min(longest, self.steps / cut_off / 2)) if cut_off > 0 else longest

    def _lambda(self) -> float:
        alone = AUTO_LAMBDA
        if self._is_sparse:
            alone = _SPARSE_LAMBDA
        elif self._has_outcomes:
            alone += (_FIRST_LAMBDA - alone) * 0.5 ** (self.batches / _BATCHES_HALF_LIFE)
        # Each step that the critic does not stand in for brings the noise of every agent's action.
        return max(SHORT.lambda_, 1 - (1 - alone) * math.cbrt(1 + self.others))

    def _game_lambda(self) -> float:
        """It reaches over a part of one agent's moves."""
        if not (self.terminations and self.steps):
            return 1
        return max(_LEAST_GAME_LAMBDA, 1 - _PARTS_OF_A_GAME * self.terminations / self.steps)


def _correlation(change: np.ndarray, advantages: np.ndarray) -> float:
    """In standard errors."""
    products = (change - change.mean()) * (advantages - advantages.mean())
    return float(products.sum() / (np.linalg.norm(products) or 1))
