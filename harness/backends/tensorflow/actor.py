"""A policy's forward pass, traced once for any number of rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from harness.errors import TrialError
from harness.sampling.acting import Chooser, Decision


class Actor:
    def __init__(self, policy: Any, rng: np.random.Generator) -> None:
        self._model, layout = policy.model, policy.layout
        if extra := [k for k in self._model.view_requirements if k != "obs" and "state_" not in k]:
            raise TrialError(
                f"The model's view_requirements ask for {', '.join(extra)}, which only RLlib's "
                "sampler gives. Set `sampler: rllib`, without evaluation."
            )
        self.initial_state = [np.asarray(p, np.float32) for p in self._model.get_initial_state()]
        self._shape = layout.flat_space.shape
        self._choose = Chooser(layout.actions, rng)
        self._forward: Any = self._run
        if policy.config["eager_tracing"]:
            shapes = [(layout.size,), *(part.shape for part in self.initial_state)]
            signature = [tf.TensorSpec((None, *shape)) for shape in shapes]
            self._forward = tf.function(self._run, autograph=False).get_concrete_function(
                *signature
            )

    def act(self, rows: np.ndarray, state: Sequence[np.ndarray], explore: bool) -> Decision:
        outputs = self._forward(*map(tf.convert_to_tensor, (rows, *state)))
        logits, values, *after = (tensor.numpy() for tensor in outputs)
        return Decision(*self._choose(logits, explore), logits, values, after)

    def _run(self, rows: Any, *state: Any) -> list[Any]:
        inputs = {"obs": tf.reshape(rows, [-1, *self._shape])}
        self._model.one_step = True
        logits, after = self._model(inputs, list(state), tf.ones(tf.shape(rows)[:1], tf.int32))
        self._model.one_step = False
        return [logits, tf.reshape(self._model.value_function(), [-1]), *after]
