"""Builds the user's TFModelV2, with the nested observations and training flag that it expects."""

from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces
from ray.rllib.models.catalog import ModelCatalog
from ray.rllib.models.repeated_values import RepeatedValues

from harness import usercode
from harness.envs.layout import PolicySpaces
from harness.spaces.masks import MASKED_LOGIT


class _InputDict(dict[str, Any]):
    """An input dict with the attribute that SampleBatch has."""

    is_training = False


def custom_model(reference: str, policy: PolicySpaces, model_config: Any, name: str) -> Any:
    users_class, codec = usercode.load(reference, "model.custom"), policy.observations
    is_raw, is_nested = codec.encoding.is_raw, not isinstance(codec.space, spaces.Box)
    width = codec.size if is_raw else policy.size
    observation_space: Any = policy.flat_space
    if is_raw:
        observation_space = spaces.Box(-np.inf, np.inf, (width,)) if is_nested else codec.space
    if is_nested:
        observation_space.original_space = codec.space

    # A subclass, because RLlib's LSTM wrapper and its sampler call `forward` themselves.
    class CustomModel(users_class):  # type: ignore[misc, valid-type]
        is_learning = False

        def forward(self, input_dict: Any, state: Any, seq_lens: Any) -> Any:
            inputs = _InputDict(input_dict.items())
            inputs.is_training = inputs["is_training"] = self.is_learning
            rows = tf.reshape(input_dict["obs"], [-1, policy.size])
            inputs["obs_flat"] = rows = rows[:, :width] if width < policy.size else rows
            if is_nested or is_raw:
                inputs["obs"] = codec.unflatten(rows, tf.reshape, _repeated)
            if is_raw and not is_nested and np.issubdtype(observation_space.dtype, np.integer):
                inputs["obs"] = tf.cast(inputs["obs"], observation_space.dtype)
            return users_class.forward(self, inputs, state, seq_lens)

    model_class = _with_raw_inputs(CustomModel, policy) if is_raw else CustomModel
    model_class.__name__ = users_class.__name__
    return ModelCatalog.get_model_v2(
        observation_space,
        policy.actions.space if is_raw else policy.actions.flat_space,
        policy.actions.logits,
        # With RLlib's default, the models inside the user's flatten their own inputs.
        {**model_config, "custom_model": model_class, "_disable_preprocessor_api": not is_raw},
        framework="tf2",
        name=name,
    )


def _with_raw_inputs(base: Any, policy: PolicySpaces) -> type:
    """A model whose outputs are in RLlib's order, and whose LSTM gets what the row has appended."""
    size, order = policy.observations.size, policy.actions.rllib_order()

    class RawModel(base):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)
            self.model_config: Any = self.model_config | {"_disable_preprocessor_api": True}
            self.view_requirements["obs"].space = policy.flat_space
            if self.model_config["use_lstm"]:
                self.num_outputs: Any = (self.num_outputs or size) + policy.size - size

        def forward(self, input_dict: Any, state: Any, seq_lens: Any) -> Any:
            outputs, state = super().forward(input_dict, state, seq_lens)
            if self.model_config["use_lstm"]:
                appended = tf.reshape(input_dict["obs"], [-1, policy.size])[:, size:]
                return tf.concat([outputs, appended], axis=1), state
            outputs = tf.maximum(outputs, MASKED_LOGIT)
            if order != sorted(order) and outputs.shape[-1] == len(order):
                outputs = tf.gather(outputs, order, axis=1)
            return outputs, state

    return RawModel


def _repeated(items: Any, present: Any, max_len: int) -> Any:
    return RepeatedValues(items, tf.reduce_sum(tf.cast(present > 0, tf.float32), -1), max_len)
