"""Builds a policy's model, ours or the user's."""

from typing import Any

import numpy as np
import tensorflow as tf

from harness.backends.tensorflow.custom_model import custom_model
from harness.backends.tensorflow.network import Network
from harness.config import Model
from harness.envs.spec import PolicySpaces
from harness.spaces.masks import MASK, MASKED_LOGIT

# RLlib's model config has no such keys, but for the last two, which our rows have seen to.
_OURS_ALONE = {"custom", "encoder", "attention_size", "neighbour_action", "critic"}
_OURS_ALONE |= {"lstm_use_prev_action", "lstm_use_prev_reward"}


def model_config(model: Model) -> dict[str, Any]:
    return model.model_dump(mode="json", exclude=_OURS_ALONE) | {"_disable_preprocessor_api": True}


def build_model(layout: PolicySpaces, settings: Model, config: dict[str, Any], name: str) -> Any:
    model = (custom_model if settings.custom else Network)(layout, settings, config, name)
    if settings.custom:
        # Keras layers may make their variables on the first call.
        state = [tf.constant(np.asarray(part)[None]) for part in model.get_initial_state()]
        actions = layout.actions.flat_space
        inputs = {
            "obs": tf.zeros((1, *layout.flat_space.shape)),
            "prev_actions": tf.zeros((1, *(actions.shape or ())), actions.dtype),
            "prev_rewards": tf.zeros(1),
        }
        model(inputs, state, tf.ones(1, tf.int32))
        model.value_function()
    if layout.masked:
        model.__class__ = _masking(type(model))
    return model


def _masking(base: Any) -> type:
    def call(self: Any, input_dict: Any, *others: Any, **named: Any) -> tuple[Any, Any]:
        logits, state = base.__call__(self, input_dict, *others, **named)
        if MASK in input_dict:
            logits = tf.where(input_dict[MASK], logits, MASKED_LOGIT)
        return logits, state

    return type(base.__name__, (base,), {"__call__": call})
