"""The losses of PPO and APPO, for any library. Every array has one number for each row."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from harness.config import Training
from harness.models.ops import Array, Ops
from harness.sampling.rollout import ADVANTAGES, LOGP, TARGET_LOGP, VALUE_TARGETS

MAX_IMPORTANCE_RATIO = 2.0
_TINY = 1e-30

Mean = Callable[[Array], Array]
"""Averages over a minibatch's rows, leaving out those that are padding."""


class Coefficients(NamedTuple):
    """The settings of an update that change during training."""

    lr: float
    entropy: float
    kl: float


class PolicyOutputs(NamedTuple):
    """What the network that is being trained gives for a minibatch."""

    logp: Array
    values: Array
    entropy: Array
    kl: Array | None
    """From the behaviour policy for PPO, and from the target network for APPO."""


class Losses(NamedTuple):
    """The names are those of a result."""

    total_loss: Array
    policy_loss: Array
    vf_loss: Array
    entropy: Array
    kl: Array
    approx_kl: Array
    """Schulman's estimate of the KL divergence, from the ratio: `ratio - 1 - log(ratio)`."""
    clip_fraction: Array
    """The share of rows whose ratio is outside the clip range."""
    vf_clip_fraction: Array
    """The share of rows whose value error is at the cap, and so gives no gradient."""


def ppo_loss(
    ops: Ops,
    outputs: PolicyOutputs,
    batch: Mapping[str, Array],
    mean: Mean,
    training: Training,
    coefficients: Coefficients,
) -> Losses:
    """Schulman et al., 2017, with RLlib's cap on the squared value error."""
    old_logp = batch[TARGET_LOGP if TARGET_LOGP in batch else LOGP]
    ratio, error = ops.exp(outputs.logp - old_logp), outputs.values - batch[VALUE_TARGETS]
    value = error * error, training.vf_clip_param or math.inf
    return _combine(ops, ratio, batch[ADVANTAGES], *value, outputs, mean, training, coefficients)


def appo_loss(
    ops: Ops,
    outputs: PolicyOutputs,
    batch: Mapping[str, Array],
    mean: Mean,
    training: Training,
    coefficients: Coefficients,
) -> Losses:
    """IMPACT (Luo et al., 2020), on the advantages and value targets of V-trace.

    In probabilities of the action, ratio = current / max(target, behaviour / 2).
    """
    importance = ops.clip(ops.exp(batch[LOGP] - batch[TARGET_LOGP]), 0.0, MAX_IMPORTANCE_RATIO)
    ratio = importance * ops.exp(outputs.logp - batch[LOGP])
    error = outputs.values - batch[VALUE_TARGETS]
    value = 0.5 * error * error, math.inf
    return _combine(ops, ratio, batch[ADVANTAGES], *value, outputs, mean, training, coefficients)


def _combine(
    ops: Ops,
    ratio: Array,
    advantages: Array,
    value_error: Array,
    value_cap: float,
    outputs: PolicyOutputs,
    mean: Mean,
    training: Training,
    coefficients: Coefficients,
) -> Losses:
    clip = training.clip_param
    clipped = ops.clip(ratio, 1 - clip, 1 + clip)
    policy = -mean(ops.minimum(advantages * ratio, advantages * clipped))
    value, entropy = mean(ops.clip(value_error, 0.0, value_cap)), mean(outputs.entropy)
    total = policy + training.vf_loss_coeff * value - coefficients.entropy * entropy
    if outputs.kl is None:
        kl = 0.0 * entropy
    else:
        kl = mean(outputs.kl)
        total = total + coefficients.kl * kl
    change = ratio - 1
    approx_kl = mean(change - ops.log(ops.clip(ratio, _TINY, math.inf)))
    fractions = ops.greater(change * change, clip * clip), ops.greater(value_error, value_cap)
    return Losses(total, policy, value, entropy, kl, approx_kl, *map(mean, fractions))
