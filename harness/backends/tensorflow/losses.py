"""The losses of PPO and APPO. torch/losses.py has the same functions.

Every tensor has one number for each row, and `weights` is 0 for a row of padding.
"""

from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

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
    ratio = tf.exp(outputs.logp - batch[LOGP])
    policy_loss = -clipped_surrogate(ratio, batch[ADVANTAGES], training.clip_param)
    value_loss = tf.minimum(
        tf.square(outputs.values - batch[VALUE_TARGETS]), training.vf_clip_param
    )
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
    importance = tf.minimum(tf.exp(batch[LOGP] - batch[TARGET_LOGP]), MAX_IMPORTANCE_RATIO)
    ratio = importance * tf.exp(outputs.logp - batch[LOGP])
    policy_loss = -clipped_surrogate(ratio, batch[ADVANTAGES], training.clip_param)
    value_loss = 0.5 * tf.square(outputs.values - batch[VALUE_TARGETS])
    return _combine(policy_loss, value_loss, outputs, weights, training, coefficients)


def clipped_surrogate(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    return tf.minimum(advantages * ratio, advantages * tf.clip_by_value(ratio, 1 - clip, 1 + clip))


def _combine(
    policy_loss: Tensor,
    value_loss: Tensor,
    outputs: PolicyOutputs,
    weights: Tensor,
    training: Training,
    coefficients: Coefficients,
) -> Losses:
    terms = tf.stack([policy_loss, value_loss, outputs.entropy, outputs.kl])
    means = tf.reduce_sum(terms * (weights / tf.reduce_sum(weights)), axis=1)
    policy, value, entropy, kl = tf.unstack(means, 4)
    total = policy + training.vf_loss_coeff * value - coefficients.entropy * entropy
    return Losses(total + coefficients.kl * kl, policy, value, entropy, kl)
