"""Advantages and value targets: GAE for PPO and V-trace for APPO.

Each array has a row for each step of a rollout's trajectories, end to end.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from harness.config import Training
from harness.errors import TrialError
from harness.learning.learner import NEXT_VALUES
from harness.learning.losses import MAX_IMPORTANCE_RATIO
from harness.learning.return_scaling import ReturnScaling
from harness.sampling.rollout import (
    ADVANTAGES,
    LOGP,
    REWARDS,
    SET_BY_CALLBACK,
    TARGET_LOGP,
    TERMINATED,
    TRUNCATED,
    VALUE_TARGETS,
    VALUES,
    Columns,
    Rollout,
)

_LOG_MAX_RATIO = float(np.log(MAX_IMPORTANCE_RATIO))


class Discount(NamedTuple):
    gamma: float
    lambda_: float


class Discounts(NamedTuple):
    critic: Discount
    policy: Discount
    """The critic's, or a shorter one."""


class Steps(NamedTuple):
    """The arrays that `gae` and `vtrace` take."""

    rewards: np.ndarray
    values: np.ndarray
    next_values: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, rollout: Rollout, evaluated: Columns, scaling: ReturnScaling) -> "Steps":
        columns = rollout.columns
        return cls(
            scaling.scaled_rewards(columns[REWARDS]),
            scaling.values_from(evaluated[VALUES]),
            np.where(columns[TERMINATED], 0, scaling.values_from(evaluated[NEXT_VALUES])),
            columns[TERMINATED] | columns[TRUNCATED],
        )

    def for_shorter(self, discount: Discount, terminated: np.ndarray) -> "Steps":
        """With values for that discount: a linear function of these, and of the last reward.

        It is fitted by least-squares temporal differences (Boyan, 2002).
        """
        rewards, values, next_values, ends = self
        last_rewards = np.where(np.roll(ends, 1), rewards.mean(), np.roll(rewards, 1))

        def features(*columns: np.ndarray) -> np.ndarray:
            pairs = zip(columns, (values, rewards), strict=True)
            standard = ((each - like.mean()) / (like.std() or 1) for each, like in pairs)
            return np.column_stack([np.ones(len(ends)), *standard])

        now = features(values, last_rewards)
        following = features(next_values, rewards) * ~terminated[:, None]
        terms = np.column_stack([rewards, now - discount.gamma * following])
        products = now.T @ _discounted_sums(terms, math.prod(discount) * ~ends[:, None])
        weights = np.linalg.lstsq(products[:, 1:], products[:, 0], rcond=1e-6)[0]
        return self._replace(values=now @ weights, next_values=following @ weights)


def with_advantages(
    rollout: Rollout,
    evaluated: Columns,
    algorithm: str,
    training: Training,
    discounts: Discounts,
    scaling: ReturnScaling | None = None,
) -> Rollout:
    """The rollout with what the learner has `evaluated`, and its advantages and value targets.

    `scaling` holds the running statistics so far, and gains those of the targets.
    """
    scaling = scaling or ReturnScaling(training)
    steps = Steps.of(rollout, evaluated, scaling)
    columns = rollout.columns | evaluated | {VALUES: steps.values}
    del columns[NEXT_VALUES]
    estimate = partial(gae)
    if algorithm == "APPO":
        estimate = partial(
            vtrace,
            log_rhos=columns[TARGET_LOGP] - columns[LOGP],
            clip_rho=training.vtrace_clip_rho_threshold,
            clip_pg_rho=training.vtrace_clip_pg_rho_threshold,
        )
    advantages, targets = estimate(*steps, *discounts.critic)
    if discounts.policy != discounts.critic:
        shorter = steps.for_shorter(discounts.policy, columns[TERMINATED])
        advantages, _ = estimate(*shorter, *discounts.policy)
    if SET_BY_CALLBACK in columns:
        if scaling.is_on and columns[SET_BY_CALLBACK].any():
            raise TrialError(
                "A callback or connector changes advantages or value targets, which RLlib works "
                "out as if nothing were normalised. Set training.normalize_values and "
                "normalize_rewards to false."
            )
        advantages = np.where(columns[SET_BY_CALLBACK], columns[ADVANTAGES], advantages)
        targets = np.where(columns[SET_BY_CALLBACK], columns[VALUE_TARGETS], targets)
    scaling.add_value_targets(targets)
    if algorithm == "PPO" or training.normalize_values:
        advantages = (advantages - advantages.mean()) / max(1e-4 * scaling.unit, advantages.std())
    if algorithm == "PPO" and TARGET_LOGP in columns:
        # PPO's loss then clips against the target, and this weight makes up for who sampled: the
        # decoupled objective of Hilton et al., 2022. GAE's traces stay whole: cut as in V-trace,
        # they reach so much less far than lambda says that LunarLander is slow to learn to land.
        advantages *= np.exp(np.minimum(columns[TARGET_LOGP] - columns[LOGP], _LOG_MAX_RATIO))
    return rollout.with_columns(
        columns
        | {
            REWARDS: columns[REWARDS].astype(np.float32),
            ADVANTAGES: advantages.astype(np.float32),
            VALUES: scaling.in_critic_units(columns[VALUES]),
            VALUE_TARGETS: scaling.in_critic_units(targets),
        }
    )


def returns_so_far(rollout: Rollout, gamma: float) -> np.ndarray:
    """At each row, the sum of its trajectory's rewards up to there, the earlier ones discounted."""
    columns = rollout.columns
    starts = np.roll(columns[TERMINATED] | columns[TRUNCATED], 1)
    return _discounted_sums(columns[REWARDS][::-1].astype(np.float64), gamma * ~starts[::-1])[::-1]


def gae(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    ends: np.ndarray,
    gamma: float,
    lambda_: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Generalised advantage estimation (Schulman et al., 2016): advantages and value targets.

    `ends` marks each trajectory's last row. `next_values` is 0 after a termination.
    """
    deltas = rewards + gamma * next_values.astype(np.float64) - values
    advantages = _discounted_sums(deltas, gamma * lambda_ * ~ends)
    return advantages, values + advantages


def vtrace(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    ends: np.ndarray,
    gamma: float,
    lambda_: float = 1.0,
    *,
    log_rhos: np.ndarray,
    clip_rho: float,
    clip_pg_rho: float,
) -> tuple[np.ndarray, np.ndarray]:
    """V-trace (Espeholt et al., 2018): policy-gradient advantages and value targets.

    `log_rhos` is the log of each action's probability under the target policy over that under the
    behaviour policy. The other arrays are as for `gae`.
    """
    with np.errstate(over="ignore"):
        rhos = np.exp(log_rhos.astype(np.float64))
    deltas = rewards + gamma * next_values.astype(np.float64) - values
    corrections = _discounted_sums(
        np.minimum(rhos, clip_rho) * deltas, gamma * lambda_ * np.minimum(rhos, 1) * ~ends
    )
    next_corrections = np.roll(corrections, -1) * ~ends
    advantages = np.minimum(rhos, clip_pg_rho) * (deltas + gamma * lambda_ * next_corrections)
    return advantages, values + corrections


def _discounted_sums(terms: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """Solve `sums[t] = terms[t] + discounts[t] * sums[t + 1]`. The last discount must be 0.

    Each pass doubles the number of terms in every sum, so there is no Python loop over steps.
    """
    sums, discounts, reach = terms.copy(), discounts.copy(), 1
    while reach < len(sums) and discounts.any():
        sums[:-reach] += discounts[:-reach] * sums[reach:]
        discounts[:-reach] = discounts[:-reach] * discounts[reach:]
        reach *= 2
    return sums
