"""Builds a policy's model, ours or the user's, and names its variables."""

from typing import Any

import numpy as np
import tensorflow as tf
from ray.rllib.models.catalog import MODEL_DEFAULTS

from harness.backends.tensorflow.built_in import BuiltInModelV2
from harness.backends.tensorflow.custom_model import custom_model
from harness.config import Model
from harness.config.policy import NOT_IN_RLLIB
from harness.plan.trial import TrialSpec
from harness.runs.checkpoint import Arrays
from harness.runs.files import sources

# RLlib's LSTM wrapper would append these, and the vector environment already has.
_ALREADY_APPLIED = {"lstm_use_prev_action", "lstm_use_prev_reward"}


def model_config(model: Model) -> dict[str, Any]:
    """The settings as a TFModelV2 expects them. Its observations are already encoded."""
    ours = model.model_dump(mode="json", exclude=_ALREADY_APPLIED | NOT_IN_RLLIB)
    ours["custom_model_config"] = sources.arguments(ours["custom_model_config"])
    ours["use_lstm"] = model.rnn == "lstm"
    return MODEL_DEFAULTS | ours | {"_disable_preprocessor_api": True}


def build_model(spec: TrialSpec, policy: str, name: str = "policy") -> Any:
    spaces, settings = spec.layout.policies[policy], spec.experiment.settings_of(policy).model
    if not settings.custom:
        rng = spec.initial_weights_rng(policy)
        return BuiltInModelV2(spec.network_of(policy), rng, model_config(settings), name)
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


def variables_of(model: Any) -> dict[str, Any]:
    """By their keys in a checkpoint: positions for a custom model, as Keras's names vary."""
    if isinstance(model, BuiltInModelV2):
        return model.variables(as_dict=True)
    return {f"{index:04d}": each for index, each in enumerate(model.variables())}


def assign(model: Any, weights: Arrays) -> None:
    if len(variables := variables_of(model)) != len(weights):
        raise ValueError(f"it has {len(weights)} arrays, not {len(variables)}")
    for key, variable in variables.items():
        variable.assign(weights[key])
