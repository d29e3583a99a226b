"""Builds the user's TFModelV2, with the nested observations and training flag that it expects."""

from typing import Any

import tensorflow as tf
from gymnasium import spaces
from ray.rllib.models.catalog import ModelCatalog
from ray.rllib.models.repeated_values import RepeatedValues

from harness import usercode
from harness.envs.spec import PolicySpaces


class _InputDict(dict[str, Any]):
    """An input dict with the attribute that SampleBatch has."""

    is_training = False


def custom_model(reference: str, policy: PolicySpaces, model_config: Any, name: str) -> Any:
    users_class = usercode.load(reference, "model.custom")
    is_nested = not isinstance(policy.observations.space, spaces.Box)

    # A subclass, because RLlib's LSTM wrapper and its sampler call `forward` themselves.
    class CustomModel(users_class):  # type: ignore[misc, valid-type]
        is_learning = False

        def forward(self, input_dict: Any, state: Any, seq_lens: Any) -> Any:
            inputs = _InputDict(input_dict.items())
            inputs.is_training = inputs["is_training"] = self.is_learning
            inputs["obs_flat"] = rows = tf.reshape(input_dict["obs"], [-1, policy.size])
            if is_nested:
                inputs["obs"] = policy.observations.unflatten(rows, tf.reshape, _repeated)
            return users_class.forward(self, inputs, state, seq_lens)

    CustomModel.__name__ = users_class.__name__
    observation_space = policy.flat_space
    if is_nested:
        observation_space.original_space = policy.observations.space  # type: ignore[attr-defined]
    return ModelCatalog.get_model_v2(
        observation_space,
        policy.actions.flat_space,
        policy.actions.logits,
        {**model_config, "custom_model": CustomModel},
        framework="tf2",
        name=name,
    )


def _repeated(items: Any, present: Any, max_len: int) -> Any:
    return RepeatedValues(items, tf.reduce_sum(tf.cast(present > 0, tf.float32), -1), max_len)


def update_statistics(model: Any, batch: dict[str, Any]) -> None:
    """Run the model for its side effects, with every Keras layer in training mode.

    Keras passes `training` down from a running layer to those that it calls, so BatchNormalization
    updates its statistics without being told to. The loss is not run this way: it would use the
    minibatch's statistics where the actor used the moving ones, and see a change in the policy.
    """

    class Training(tf.keras.layers.Layer):
        @tf.autograph.experimental.do_not_convert
        def call(self, inputs: Any, training: bool | None = None) -> Any:
            model(batch)
            return inputs

    Training()(tf.constant(0.0), training=True)
