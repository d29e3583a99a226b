"""Builds the user's TFModelV2, and gives it what RLlib's Policy stack withholds."""

from typing import Any

import tensorflow as tf
from gymnasium import spaces
from ray.rllib.models.catalog import ModelCatalog
from ray.rllib.models.repeated_values import RepeatedValues

from harness import usercode
from harness.config import Model
from harness.envs.spec import PolicySpaces


class _Inputs(dict[str, Any]):
    """An input dict with the attribute that SampleBatch has."""

    is_training = False


def custom_model(layout: PolicySpaces, model: Model, model_config: Any, name: str) -> Any:
    assert model.custom
    base = usercode.load(model.custom, "model.custom")
    source = layout.observations.space

    def forward(self: Any, input_dict: Any, state: Any, seq_lens: Any) -> Any:
        inputs = _Inputs(input_dict.items())
        inputs.is_training = inputs["is_training"] = self.is_learning
        inputs["obs_flat"] = rows = tf.reshape(input_dict["obs"], [-1, layout.size])
        if not isinstance(source, spaces.Box):
            inputs["obs"] = layout.observations.unflatten(rows, tf.reshape, _repeated)
        return base.forward(self, inputs, state, seq_lens)

    wrapped = type(base.__name__, (base,), {"forward": forward, "is_learning": False})
    observation_space = layout.flat_space
    if not isinstance(source, spaces.Box):
        observation_space.original_space = source  # type: ignore[attr-defined]
    return ModelCatalog.get_model_v2(
        observation_space,
        layout.actions.flat_space,
        layout.actions.logits,
        {**model_config, "custom_model": wrapped},
        framework="tf2",
        name=name,
    )


def _repeated(items: Any, filled: Any, max_len: int) -> Any:
    return RepeatedValues(items, tf.reduce_sum(tf.cast(filled > 0, tf.float32), -1), max_len)


def update_statistics(model: Any, batch: dict[str, Any]) -> None:
    """Run the model for its side effects, with every Keras layer in training mode.

    Keras passes `training` down from a running layer to those that it calls, so BatchNormalization
    moves without being told to. The loss is not run this way: it would see the minibatch's
    statistics where the actor saw the moving ones, and take the difference for a policy change.
    """

    class Training(tf.keras.layers.Layer):
        @tf.autograph.experimental.do_not_convert
        def call(self, inputs: Any, training: bool | None = None) -> Any:
            model(batch)
            return inputs

    Training()(tf.constant(0.0), training=True)
