"""Builds a policy's model, ours or the user's, and runs it for its logits or its values alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from ray.rllib.models.catalog import MODEL_DEFAULTS

from harness.backends.tensorflow.custom_model import custom_model
from harness.backends.tensorflow.network import Network
from harness.config import Model
from harness.config.policy import NOT_IN_RLLIB
from harness.models.spec import NetworkSpec
from harness.plan.trial import TrialSpec
from harness.runs.files import sources

# RLlib's LSTM wrapper would append these, and the vector environment already has.
_ALREADY_APPLIED = {"lstm_use_prev_action", "lstm_use_prev_reward"}


def model_config(model: Model) -> dict[str, Any]:
    """The settings as a TFModelV2 expects them. Its observations are already encoded."""
    ours = model.model_dump(mode="json", exclude=_ALREADY_APPLIED | NOT_IN_RLLIB)
    ours["custom_model_config"] = sources.arguments(ours["custom_model_config"])
    ours["use_lstm"] = model.rnn == "lstm"
    return MODEL_DEFAULTS | ours | {"_disable_preprocessor_api": True}


def build_model(
    spec: TrialSpec, policy: str, name: str = "policy", *, for_learning: bool = False
) -> Any:
    spaces, settings = spec.layout.policies[policy], spec.experiment.settings_of(policy).model
    if not settings.custom:
        network, rng = NetworkSpec.of(spaces, settings), spec.initial_weights_rng(policy)
        is_mixed = (
            for_learning and spec.experiment.settings_of(policy).training.precision != "float32"
        )
        with _dtype_policy("mixed_bfloat16" if is_mixed else "float32"):
            return Network(network, rng, spaces, model_config(settings), name)
    model = custom_model(settings.custom, spaces, model_config(settings), name)
    # Keras layers may make their variables on the first call.
    state = [tf.constant(np.asarray(part)[None]) for part in model.get_initial_state()]
    actions = spaces.actions.flat_space
    inputs = {
        "obs": tf.zeros((1, *spaces.flat_space.shape)),
        "prev_actions": tf.zeros((1, *(actions.shape or ())), actions.dtype),
        "prev_rewards": tf.zeros(1),
    }
    model(inputs, state, tf.ones(1, tf.int32))
    model.value_function()
    return model


@contextmanager
def _dtype_policy(name: str) -> Iterator[None]:
    before = tf.keras.mixed_precision.global_policy()
    tf.keras.mixed_precision.set_global_policy(name)
    try:
        yield
    finally:
        tf.keras.mixed_precision.set_global_policy(before)


def logits_of(model: Any, inputs: dict[str, Any]) -> Any:
    return model.compute_logits(inputs) if isinstance(model, Network) else model(inputs)[0]


def values_of(model: Any, inputs: dict[str, Any]) -> Any:
    if isinstance(model, Network):
        return model.compute_values(inputs)
    model(inputs)
    return model.value_function()
