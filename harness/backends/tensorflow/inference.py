"""A policy's model, for acting and for export."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from harness.backends.tensorflow.actor import TensorFlowActor
from harness.backends.tensorflow.network import Network
from harness.backends.tensorflow.variables import assign
from harness.models.actor import Actor
from harness.models.parameters import Parameters
from harness.models.stacked_actor import StackedModel
from harness.plan.trial import TrialSpec
from harness.runs.checkpoint import Arrays


class TensorFlowInferenceModel:
    def __init__(self, model: Any, spec: TrialSpec, policy: str, device: str | None = None) -> None:
        """Without a `device`, it acts where TensorFlow chooses."""
        self.model, self._spaces, self._device = model, spec.layout.policies[policy], device
        self._traced = spec.experiment.rllib.framework.eager_tracing
        self._stacked = None
        is_stackable = isinstance(model, Network) and model.spec.is_stackable
        if is_stackable and spec.has_fast_paths and device != "GPU":
            self._stacked = StackedModel(Parameters(model.spec, "tensorflow"), self._spaces.actions)

    def set_weights(self, weights: Arrays) -> None:
        assign(self.model.variables(), weights)
        if self._stacked:
            self._stacked.set_weights(weights)

    def make_actor(self, rng: np.random.Generator) -> Actor:
        spaces = self._spaces
        if self._stacked:
            return self._stacked.make_actor(rng)
        return TensorFlowActor(self.model, spaces, rng, traced=self._traced, device=self._device)

    def to_onnx(self, path: Path) -> None:
        import onnx
        import tf2onnx

        spaces = self._spaces
        actor = TensorFlowActor(self.model, spaces, np.random.default_rng(), traced=False)
        inputs = {"rows": (spaces.size,)}
        inputs |= {f"state_in_{n}": part.shape for n, part in enumerate(actor.initial_state)}
        signature = [tf.TensorSpec((None, *shape), name=name) for name, shape in inputs.items()]

        def forward(rows: tf.Tensor, *state: tf.Tensor) -> dict[str, tf.Tensor]:
            logits, *after = actor.forward(
                tf.pad(rows, [[0, 0], [0, spaces.critic_inputs]]), *state
            )
            return {"logits": logits} | {f"state_out_{n}": part for n, part in enumerate(after)}

        function = tf.function(forward, input_signature=signature, autograph=False)
        onnx.save(tf2onnx.convert.from_function(function, signature, opset=17)[0], str(path))
