"""The losses of PPO and APPO. tensorflow/losses.py has the same functions.

Every tensor has one number for each row, and `weights` is 0 for a row of padding.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from harness.algorithms.interfaces import Coefficients
from harness.config import Training
from harness.sampling.rollout import ADVANTAGES, LOGP, TARGET_LOGP, VALUE_TARGETS

MAX_IMPORTANCE_RATIO = 2.0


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


def ppo_loss(
    outputs: PolicyOutputs,
    batch: Mapping[str, Tensor],
    weights: Tensor,
    training: Training,
    coefficients: Coefficients,
) -> Losses:
    """Schulman et al., 2017, with RLlib's cap on the squared value error."""
    ratio = (outputs.logp - batch[LOGP]).exp()
    policy_loss = -clipped_surrogate(ratio, batch[ADVANTAGES], training.clip_param)
    value_loss = (outputs.values - batch[VALUE_TARGETS]).square().clamp(max=training.vf_clip_param)
    return _combine(policy_loss, value_loss, outputs, weights, training, coefficients)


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
    policy_loss = -clipped_surrogate(ratio, batch[ADVANTAGES], training.clip_param)
    value_loss = 0.5 * (outputs.values - batch[VALUE_TARGETS]).square()
    return _combine(policy_loss, value_loss, outputs, weights, training, coefficients)


def clipped_surrogate(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    return torch.minimum(advantages * ratio, advantages * ratio.clamp(1 - clip, 1 + clip))


def _combine(
    policy_loss: Tensor,
    value_loss: Tensor,
    outputs: PolicyOutputs,
    weights: Tensor,
    training: Training,
    coefficients: Coefficients,
) -> Losses:
    terms = torch.stack([policy_loss, value_loss, outputs.entropy, outputs.kl]).flatten(1)
    policy, value, entropy, kl = (terms * (weights / weights.sum()).flatten()).sum(1)
    total = policy + training.vf_loss_coeff * value - coefficients.entropy * entropy
    return Losses(total + coefficients.kl * kl, policy, value, entropy, kl)
