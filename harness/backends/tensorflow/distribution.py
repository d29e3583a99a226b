"""The distribution of a flat action: independent categoricals, then a diagonal Gaussian."""

import tensorflow as tf
from tensorflow import Tensor

from harness.models.actor import HALF_LOG_TWO_PI, LOG_STD_LIMIT
from harness.spaces.actions import ActionCodec


class FlatDistribution:
    def __init__(self, codec: ActionCodec, logits: Tensor) -> None:
        self._codec = codec
        sizes = codec.discrete_sizes + [codec.continuous_size] * 2 * bool(codec.continuous_size)
        parts = tf.split(logits, sizes, axis=1) if len(sizes) > 1 else [logits]
        self._log_probs = [tf.nn.log_softmax(part) for part in parts[: len(codec.discrete_sizes)]]
        if codec.continuous_size:
            self._mean = parts[-2]
            self._log_std = tf.clip_by_value(parts[-1], -LOG_STD_LIMIT, LOG_STD_LIMIT)

    def sample(self, *, explore: bool) -> Tensor:
        parts = [
            tf.random.categorical(each, 1) if explore else tf.argmax(each, axis=1)[:, None]
            for each in self._log_probs
        ]
        if self._codec.continuous_size:
            noise = tf.random.normal(tf.shape(self._mean)) if explore else 0.0
            parts.append(self._mean + tf.exp(self._log_std) * noise)
        actions = tf.concat([tf.cast(part, self._codec.dtype) for part in parts], axis=1)
        return tf.reshape(actions, [-1, *(self._codec.flat_space.shape or ())])

    def logp(self, actions: Tensor) -> Tensor:
        actions, terms = tf.reshape(actions, [-1, self._codec.width]), []
        for index, size in enumerate(self._codec.discrete_sizes):
            taken = tf.one_hot(tf.cast(actions[:, index], tf.int64), size)
            terms.append(taken * self._log_probs[index])
        if self._codec.continuous_size:
            noise = (actions[:, len(self._log_probs) :] - self._mean) / tf.exp(self._log_std)
            terms.append(-(0.5 * tf.square(noise) + self._log_std + HALF_LOG_TWO_PI))
        return _row_sums(terms)

    def entropy(self) -> Tensor:
        terms = [-tf.exp(log_probs) * log_probs for log_probs in self._log_probs]
        if self._codec.continuous_size:
            terms.append(self._log_std + 0.5 + HALF_LOG_TWO_PI)
        return _row_sums(terms)

    def kl(self, other: "FlatDistribution") -> Tensor:
        pairs = zip(self._log_probs, other._log_probs, strict=True)
        terms = [tf.exp(ours) * (ours - theirs) for ours, theirs in pairs]
        if self._codec.continuous_size:
            gap = (self._mean - other._mean) / tf.exp(other._log_std)
            log_ratio = self._log_std - other._log_std
            terms.append(0.5 * (tf.exp(2 * log_ratio) + tf.square(gap) - 1) - log_ratio)
        return _row_sums(terms)


def _row_sums(terms: list[Tensor]) -> Tensor:
    return tf.add_n([tf.reduce_sum(term, axis=1) for term in terms])
