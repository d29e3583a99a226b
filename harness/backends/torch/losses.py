"""The losses of PPO and APPO. tensorflow/losses.py has the same functions.

Every tensor has one number for each row, and `weights` is 0 for a row of padding.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from harness.algorithms.interfaces import Coefficients
from harness.config import Training
from harness.sampling.rollout import ADVANTAGES, LOGP, TARGET_LOGP, VALUE_TARGETS

MAX_IMPORTANCE_RATIO = 2.0
_TINY = 1e-30


class PolicyOutputs(NamedTuple):
    """What the network that is being trained gives for a minibatch."""

    logp: Tensor
    values: Tensor
    entropy: Tensor
    kl: Tensor
    """From the behaviour policy for PPO, and from the target network for APPO."""


class Losses(NamedTuple):
    total: Tensor
    policy: Tensor
    value: Tensor
    entropy: Tensor
    kl: Tensor
    approx_kl: Tensor
    """Schulman's estimate of the KL divergence, from the ratio: `ratio - 1 - log(ratio)`."""
    clip_fraction: Tensor
    """The share of rows whose ratio is outside the clip range."""
    vf_clip_fraction: Tensor
    """The share of rows whose value error is at the cap, and so gives no gradient."""


def ppo_loss(
    outputs: PolicyOutputs,
    batch: Mapping[str, Tensor],
    weights: Tensor,
    training: Training,
    coefficients: Coefficients,
) -> Losses:
    """Schulman et al., 2017, with RLlib's cap on the squared value error."""
    ratio = (outputs.logp - batch[LOGP]).exp()
    error = (outputs.values - batch[VALUE_TARGETS]).square()
    cap = training.vf_clip_param or math.inf
    return _combine(ratio, batch[ADVANTAGES], error, cap, outputs, weights, training, coefficients)


def appo_loss(
    outputs: PolicyOutputs,
    batch: Mapping[str, Tensor],
    weights: Tensor,
    training: Training,
    coefficients: Coefficients,
) -> Losses:
    """IMPACT (Luo et al., 2020), on the advantages and value targets of V-trace.

    In probabilities of the action, ratio = current / max(target, behaviour / 2).
    """
    importance = (batch[LOGP] - batch[TARGET_LOGP]).exp().clamp(max=MAX_IMPORTANCE_RATIO)
    ratio = importance * (outputs.logp - batch[LOGP]).exp()
    error = 0.5 * (outputs.values - batch[VALUE_TARGETS]).square()
    return _combine(
        ratio, batch[ADVANTAGES], error, math.inf, outputs, weights, training, coefficients
    )


def clipped_surrogate(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    return torch.minimum(advantages * ratio, advantages * ratio.clamp(1 - clip, 1 + clip))


def _combine(
    ratio: Tensor,
    advantages: Tensor,
    value_error: Tensor,
    value_cap: float,
    outputs: PolicyOutputs,
    weights: Tensor,
    training: Training,
    coefficients: Coefficients,
) -> Losses:
    policy_loss = -clipped_surrogate(ratio, advantages, training.clip_param)
    shares = (weights / weights.sum()).flatten()
    terms = torch.stack(
        [policy_loss, value_error.clamp(max=value_cap), outputs.entropy, outputs.kl]
    )
    policy, value, entropy, kl = (terms.flatten(1) * shares).sum(1)
    total = policy + training.vf_loss_coeff * value - coefficients.entropy * entropy
    with torch.no_grad():
        change = ratio - 1
        approx_kl = change - ratio.clamp(min=_TINY).log()
        measured = torch.stack(
            [approx_kl, change.abs() > training.clip_param, value_error > value_cap]
        )
        measures = (measured.flatten(1) * shares).sum(1)
    return Losses(total + coefficients.kl * kl, policy, value, entropy, kl, *measures)
