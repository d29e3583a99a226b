"""A model's forward pass, traced once for any number of rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from harness.envs.spec import PolicySpaces
from harness.envs.vector.global_state import VIEW
from harness.errors import TrialError
from harness.sampling.actor import ActionSampler, ActorOutput, Extras
from harness.spaces.masks import MASK


class Actor:
    def __init__(
        self, model: Any, layout: PolicySpaces, rng: np.random.Generator, *, traced: bool = True
    ) -> None:
        self._model, self._layout = model, layout
        if extra := [k for k in model.view_requirements if k != "obs" and "state_" not in k]:
            raise TrialError(
                f"The model's view_requirements ask for {', '.join(extra)}, which only RLlib's "
                "sampler gives. Set `sampler: rllib`, without evaluation."
            )
        self.initial_state = [np.asarray(part, np.float32) for part in model.get_initial_state()]
        self._choose = ActionSampler(layout.actions, rng)
        self._forward: Any = self.run
        if traced:
            shapes = [(layout.size + layout.critic_inputs,), *(p.shape for p in self.initial_state)]
            signature = [tf.TensorSpec((None, *shape)) for shape in shapes]
            self._forward = tf.function(self.run, autograph=False).get_concrete_function(*signature)

    def act(
        self, rows: np.ndarray, state: Sequence[np.ndarray], explore: bool, extras: Extras
    ) -> ActorOutput:
        rows = np.hstack([rows, extras[VIEW]]) if VIEW in extras else rows
        outputs = self._forward(*map(tf.convert_to_tensor, (rows, *state)))
        logits, values, *after = (tensor.numpy() for tensor in outputs)
        return ActorOutput(*self._choose(logits, explore, extras.get(MASK)), values, after)

    def run(self, rows: Any, *state: Any) -> list[Any]:
        """The logits, the values and the new state. A central critic's view ends each row."""
        layout, inputs = self._layout, {}
        if layout.critic_inputs:
            rows, inputs[VIEW] = tf.split(rows, [layout.size, layout.critic_inputs], 1)
        inputs["obs"] = tf.reshape(rows, [-1, *layout.flat_space.shape])
        self._model.one_step = True
        logits, after = self._model(inputs, list(state), tf.ones(tf.shape(rows)[:1], tf.int32))
        self._model.one_step = False
        return [logits, tf.reshape(self._model.value_function(), [-1]), *after]
