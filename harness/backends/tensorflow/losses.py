"""The losses of PPO and APPO. torch/losses.py has the same functions.

Every tensor has one number for each row, and `weights` is 0 for a row of padding.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf
from tensorflow import Tensor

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
    ratio = tf.exp(outputs.logp - batch[LOGP])
    error = tf.square(outputs.values - batch[VALUE_TARGETS])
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
    importance = tf.minimum(tf.exp(batch[LOGP] - batch[TARGET_LOGP]), MAX_IMPORTANCE_RATIO)
    ratio = importance * tf.exp(outputs.logp - batch[LOGP])
    error = 0.5 * tf.square(outputs.values - batch[VALUE_TARGETS])
    return _combine(
        ratio, batch[ADVANTAGES], error, math.inf, outputs, weights, training, coefficients
    )


def clipped_surrogate(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    return tf.minimum(advantages * ratio, advantages * tf.clip_by_value(ratio, 1 - clip, 1 + clip))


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
    shares = weights / tf.reduce_sum(weights)
    terms = tf.stack([policy_loss, tf.minimum(value_error, value_cap), outputs.entropy, outputs.kl])
    policy, value, entropy, kl = tf.unstack(tf.reduce_sum(terms * shares, axis=1), 4)
    total = policy + training.vf_loss_coeff * value - coefficients.entropy * entropy
    approx_kl = ratio - 1 - tf.math.log(tf.maximum(ratio, _TINY))
    clipped = tf.abs(ratio - 1) > training.clip_param, value_error > value_cap
    measured = tf.stack([approx_kl, *(tf.cast(each, tf.float32) for each in clipped)])
    measures = tf.unstack(tf.reduce_sum(measured * shares, axis=1), 3)
    return Losses(total + coefficients.kl * kl, policy, value, entropy, kl, *measures)
