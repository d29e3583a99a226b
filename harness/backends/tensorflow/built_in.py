"""The built-in network as a TFModelV2, for callbacks and RLlib's sampler."""

from typing import Any

import numpy as np
import tensorflow as tf
from ray.rllib.models.tf.tf_modelv2 import TFModelV2

from harness.backends.tensorflow.ops import ops
from harness.envs.vector.global_state import GLOBAL_STATE
from harness.models.network import ForwardPass, Lengths
from harness.models.spec import NetworkSpec
from harness.sampling.rollout import OBS


class BuiltInModelV2(TFModelV2):
    precision = "float32"

    def __init__(
        self, spec: NetworkSpec, rng: np.random.Generator, model_config: Any, name: str
    ) -> None:
        spaces, actions = spec.spaces, spec.spaces.actions
        super().__init__(spaces.flat_space, actions.flat_space, actions.logits, model_config, name)
        self.spec = spec
        self._weights = {k: tf.Variable(v, name=k) for k, v in spec.initial_weights(rng).items()}

    def get_initial_state(self) -> list[np.ndarray]:
        return [np.zeros(self.spec.state_size, np.float32) for _ in self.spec.state_keys]

    def forward(self, input_dict: Any, state: list[Any], seq_lens: Any) -> tuple[Any, list[Any]]:
        spec = self.spec
        rows = {OBS: tf.reshape(input_dict[OBS], (-1, spec.spaces.size))}
        if spec.critic_inputs:
            rows[GLOBAL_STATE] = input_dict[GLOBAL_STATE]
        # RLlib's sequences come first and then time, and the network's the other way round.
        count = tf.shape(state[0])[0] if state else 1
        inputs = {key: _transposed(each, count, -1)[None] for key, each in rows.items()}
        for key, part in zip(spec.state_keys, state, strict=True):
            inputs[key] = tf.reshape(part, (1, -1, spec.state_size))
        weights = {k: tf.reshape(v, (1, *spec.matrix_shapes[k])) for k, v in self._weights.items()}
        forward = ForwardPass(ops, spec, weights, inputs, Lengths(-1), self.precision)
        self._values = _transposed(forward.values(), -1, count)[:, 0]
        after = [each[0] for each in forward.state_after().values()]
        return _transposed(forward.logits(), -1, count), after

    def value_function(self) -> Any:
        return self._values

    def variables(self, as_dict: bool = False) -> Any:
        return dict(self._weights) if as_dict else list(self._weights.values())


def _transposed(rows: Any, first: Any, second: Any) -> Any:
    """Rows in a grid of those sizes, read down its columns."""
    width = rows.shape[-1]
    return tf.reshape(
        tf.transpose(tf.reshape(rows, (first, second, width)), (1, 0, 2)), (-1, width)
    )
