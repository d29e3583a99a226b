"""RLlib's distributions, joined to read our flat actions."""

from typing import Any

import tensorflow as tf
from ray.rllib.models.tf.tf_action_dist import Categorical, DiagGaussian, TFActionDistribution

from harness.spaces.actions import ActionCodec


class FlatDistribution(TFActionDistribution):
    codec: ActionCodec

    def __init__(self, inputs: Any, model: Any) -> None:
        codec = self.codec
        sizes = codec.discrete_sizes + [2 * codec.continuous_size] * bool(codec.continuous_size)
        pieces = tf.split(inputs, sizes, axis=1)
        self._choices = [Categorical(piece, model) for piece in pieces[: len(codec.discrete_sizes)]]
        self._reals = [DiagGaussian(pieces[-1], model)] if codec.continuous_size else []
        super().__init__(inputs, model)

    @classmethod
    def of(cls, codec: ActionCodec) -> type:
        return type(cls.__name__, (cls,), {"codec": codec})

    @classmethod
    def required_model_output_shape(cls, action_space: Any, model_config: Any) -> int:
        return cls.codec.logits

    def logp(self, x: Any) -> Any:
        rows = tf.reshape(x, [-1, self.codec.width])
        terms = [part.logp(rows[:, index]) for index, part in enumerate(self._choices)]
        terms += [part.logp(rows[:, len(self._choices) :]) for part in self._reals]
        return tf.add_n(terms)

    def entropy(self) -> Any:
        return tf.add_n([part.entropy() for part in self._choices + self._reals])

    def kl(self, other: Any) -> Any:
        pairs = zip(self._choices + self._reals, other._choices + other._reals, strict=True)
        return tf.add_n([ours.kl(theirs) for ours, theirs in pairs])

    def multi_kl(self, other: Any) -> Any:
        # For MultiDiscrete, APPO averages over the first axis: time, unless this is a list.
        is_multi = len(self._choices) > 1 and not self._reals
        return [self.kl(other)] if is_multi else self.kl(other)

    def deterministic_sample(self) -> Any:
        return self._joined([part.deterministic_sample() for part in self._choices + self._reals])

    def _build_sample_op(self) -> Any:
        return self._joined([part.sample() for part in self._choices + self._reals])

    def _joined(self, samples: list[Any]) -> Any:
        if self.codec.width == 1 and self._choices:
            return samples[0]
        columns = [s if len(s.shape) == 2 else s[:, None] for s in samples]
        return tf.concat([tf.cast(column, self.codec.dtype) for column in columns], axis=1)
