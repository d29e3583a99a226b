"""Acts with a TFModelV2, whose forward pass is traced once for any number of rows. Exports it."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from harness.backends.tensorflow.model import assign
from harness.envs.layout import PolicySpaces
from harness.envs.vector.global_state import GLOBAL_STATE
from harness.errors import TrialError
from harness.models.actor import ActionSampler, ActorOutput, Extras
from harness.plan.trial import TrialSpec
from harness.runs.checkpoint import Arrays
from harness.spaces.masks import MASK
from harness.spaces.pixels import PIXELS


class TensorFlowActor:
    def __init__(
        self,
        model: Any,
        spaces: PolicySpaces,
        rng: np.random.Generator,
        *,
        traced: bool,
        device: str | None = None,
    ) -> None:
        self._model, self._spaces, self._device = model, spaces, device
        if extra := [k for k in model.view_requirements if k != "obs" and "state_" not in k]:
            raise TrialError(
                f"The model's view_requirements ask for {', '.join(extra)}, which only RLlib's "
                "sampler gives. Set `sampler: rllib`, without evaluation."
            )
        self.initial_state = [np.asarray(part, np.float32) for part in model.get_initial_state()]
        self._sample = ActionSampler(spaces.actions, rng)
        self._is_traced = traced
        self._traces: dict[bool, Any] = {}

    def act(
        self, rows: np.ndarray, state: Sequence[np.ndarray], explore: bool, extras: Extras
    ) -> ActorOutput:
        rows = np.hstack([rows, extras[GLOBAL_STATE]]) if GLOBAL_STATE in extras else rows
        has_pixels = PIXELS in extras
        forward = self._forward_with_pixels if has_pixels else self.forward
        arrays = *([extras[PIXELS]] if has_pixels else []), rows, *state
        with tf.device(self._device) if self._device else nullcontext():
            if self._is_traced and has_pixels not in self._traces:
                signature = [tf.TensorSpec((None, *each.shape[1:]), each.dtype) for each in arrays]
                function = tf.function(forward, autograph=False)
                self._traces[has_pixels] = function.get_concrete_function(*signature)
            outputs = self._traces.get(has_pixels, forward)(*map(tf.convert_to_tensor, arrays))
        logits, *after = (tensor.numpy() for tensor in outputs)
        return ActorOutput(*self._sample(logits, explore, extras.get(MASK)), after)

    def _forward_with_pixels(self, pixels: Any, floats: Any, *state: Any) -> list[Any]:
        rows = self._spaces.pixel_scaler(floats, tf.cast(pixels, tf.float32), tf.concat)
        if size := self._spaces.critic_inputs:
            rows = tf.concat([rows, floats[:, -size:]], 1)
        return self.forward(rows, *state)

    def forward(self, rows: Any, *state: Any) -> list[Any]:
        """The logits, then the new state. A central critic's global state ends each row."""
        spaces, inputs = self._spaces, {}
        if spaces.critic_inputs:
            rows, inputs[GLOBAL_STATE] = tf.split(rows, [spaces.size, spaces.critic_inputs], 1)
        inputs["obs"] = tf.reshape(rows, [-1, *spaces.flat_space.shape])
        logits, after = self._model(inputs, list(state), tf.ones(tf.shape(rows)[:1], tf.int32))
        return [logits, *after]


class KerasModel:
    def __init__(self, model: Any, spec: TrialSpec, policy: str, device: str | None = None) -> None:
        """Without a `device`, it acts where TensorFlow chooses."""
        self.model, self._spaces, self._device = model, spec.layout.policies[policy], device
        self._traced = spec.experiment.rllib.framework.eager_tracing

    def set_weights(self, weights: Arrays) -> None:
        assign(self.model, weights)

    def make_actor(self, rng: np.random.Generator) -> TensorFlowActor:
        spaces = self._spaces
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
