"""A policy's model with no algorithm around it, on the CPU."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from ray.rllib.models.catalog import MODEL_DEFAULTS

from harness.algorithms.interfaces import TrialSpec
from harness.backends.tensorflow.actor import Actor
from harness.backends.tensorflow.learner import assign
from harness.backends.tensorflow.model import build_model, model_config
from harness.models.numpy_mlp import NumpyMlpActor, is_dense
from harness.runs.checkpoint import Arrays
from harness.sampling import actor


class Standalone:
    def __init__(self, spec: TrialSpec, policy: str, rng: np.random.Generator) -> None:
        self._layout, self._rng = spec.layout.policies[policy], rng
        self._settings = spec.experiment.settings_of(policy).model
        config = MODEL_DEFAULTS | model_config(self._settings)
        with tf.device("CPU"):
            self._model = build_model(self._layout, self._settings, config, "policy")

    def load(self, weights: Arrays) -> None:
        assign(self._model.variables(), weights)

    def actor(self) -> actor.Actor:
        if not is_dense(self._settings, self._layout):
            return _OnCpu(self._model, self._layout, self._rng)
        actor = NumpyMlpActor(self._settings, self._layout, self._rng)
        actor.weights = self._model.dense_weights()
        return actor

    def to_onnx(self, path: Path) -> None:
        import onnx
        import tf2onnx

        layout, actor = self._layout, Actor(self._model, self._layout, self._rng, traced=False)
        inputs = {"rows": (layout.size,)}
        inputs |= {f"state_in_{n}": part.shape for n, part in enumerate(actor.initial_state)}
        signature = [tf.TensorSpec((None, *shape), name=name) for name, shape in inputs.items()]

        def forward(rows: tf.Tensor, *state: tf.Tensor) -> dict[str, tf.Tensor]:
            logits, _, *after = actor.run(tf.pad(rows, [[0, 0], [0, layout.critic_inputs]]), *state)
            return {"logits": logits} | {f"state_out_{n}": part for n, part in enumerate(after)}

        function = tf.function(forward, input_signature=signature, autograph=False)
        onnx.save(tf2onnx.convert.from_function(function, signature, opset=17)[0], str(path))


class _OnCpu(Actor):
    def act(
        self, rows: np.ndarray, state: Sequence[np.ndarray], explore: bool, extras: actor.Extras
    ) -> actor.ActorOutput:
        with tf.device("CPU"):
            return super().act(rows, state, explore, extras)
