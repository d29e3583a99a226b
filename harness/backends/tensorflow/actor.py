"""Acts with a model, whose forward pass is traced once for any number of rows."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from harness.backends.tensorflow.network import Network
from harness.envs.layout import PolicySpaces
from harness.envs.vector.global_state import GLOBAL_STATE
from harness.errors import TrialError
from harness.models.actor import ActionSampler, ActorOutput, Extras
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
        if isinstance(self._model, Network):
            logits, after = self._model.act(inputs, list(state))
        else:
            logits, after = self._model(inputs, list(state), tf.ones(tf.shape(rows)[:1], tf.int32))
        return [logits, *after]
