"""A TFModelV2 in the form that the learner takes."""

from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from harness.backends.tensorflow.built_in import BuiltInModelV2
from harness.backends.tensorflow.device import TensorFlowDevice
from harness.backends.tensorflow.model import assign, build_model, variables_of
from harness.backends.tensorflow.ops import ops
from harness.errors import TrialError
from harness.learning.custom import CustomNetwork
from harness.learning.framework_learner import FrameworkLearner
from harness.learning.networks import TARGET, WEIGHTS, Forward, Loss
from harness.learning.step import SEQ_LENS
from harness.models.distribution import Distribution
from harness.models.network import Lengths
from harness.models.ops import Inputs, Ops
from harness.plan.trial import TrialSpec
from harness.runs.checkpoint import Arrays
from harness.sampling.rollout import ACTIONS, OBS
from harness.spaces.actions import ActionCodec
from harness.spaces.masks import MASK, MASKED_LOGIT
from harness.spaces.pixels import PIXELS


def learner_of(model: Any, spec: TrialSpec, policy: str) -> FrameworkLearner:
    device = TensorFlowDevice(is_traced=spec.experiment.rllib.framework.eager_tracing)
    network = KerasNetwork(model, spec, policy, device)
    if "GPU" not in model.trainable_variables()[0].device:
        device.name = "cpu"  # The trainer refuses that if a GPU was planned.
    return FrameworkLearner(spec, [policy], network, device)


class KerasNetwork(CustomNetwork):
    """It reports no dropout: Keras applies that only where the model asks for training mode."""

    def __init__(self, model: Any, spec: TrialSpec, policy: str, device: TensorFlowDevice) -> None:
        super().__init__(spec, policy, device, len(model.get_initial_state()))
        self._trained = model.trainable_variables()
        if not self._trained:
            raise TrialError("The model has no trainable variables. Keep its layers as attributes.")
        self.shapes = [tuple(each.shape) for each in self._trained]
        self.has_statistics = len(model.variables()) > len(self._trained)
        self.models = {WEIGHTS: model}
        if spec.experiment.algorithm == "APPO":
            self.models[TARGET] = build_model(spec, policy, "target")
            self.update_target(np.ones(1))
        for each in self.models.values() if isinstance(model, BuiltInModelV2) else ():
            self.spec = model.spec
            each.precision = spec.experiment.settings_of(policy).training.precision

    def forward(self, ops: Ops, inputs: Inputs, lengths: Lengths, part: str = WEIGHTS) -> Forward:
        model, batch = self.models[part], self._batch(inputs, lengths)
        logits, _ = model(batch)
        values = tf.reshape(model.value_function(), (-1, 1))
        # A model's reshapes can leave the width unknown until the graph runs.
        logits = tf.ensure_shape(logits, (None, self.spaces.actions.logits))
        if self.state_keys:
            logits, values = (
                _by_time(each, batch["seq_lens"], lengths.time_steps) for each in (logits, values)
            )
        logits, values = logits[None], values[None]
        if MASK in inputs:
            logits = tf.where(inputs[MASK], logits, MASKED_LOGIT)
        return _Pass(logits, values, self.spaces.actions)

    def gradient(
        self, ops: Ops, inputs: Inputs, lengths: Lengths, loss: Loss
    ) -> tuple[Tensor, Tensor]:
        self.models[WEIGHTS].is_learning = True
        with tf.GradientTape() as tape:
            total, stats = loss(self.forward(ops, inputs, lengths))
        self.models[WEIGHTS].is_learning = False
        gradients = tape.gradient(total, self._trained, unconnected_gradients="zero")
        return ops.concat([ops.cast(tf.reshape(each, (1, -1))) for each in gradients], 1), stats

    def moved(self, inputs: Inputs, change: Tensor) -> dict[str, Tensor]:
        parts = tf.split(change, [each.shape.num_elements() for each in self._trained], 1)
        for each, part in zip(self._trained, parts, strict=True):
            each.assign_sub(tf.cast(tf.reshape(part, each.shape), each.dtype), read_value=False)
            if each.constraint:  # As Keras's optimisers do.
                each.assign(each.constraint(each))
        return {}

    def states_after(self, ops: Ops, inputs: Inputs, lengths: Lengths) -> dict[str, Tensor]:
        _, state = self.models[WEIGHTS](self._batch(inputs, lengths))
        return dict(zip(self.state_keys, state, strict=True))

    def update_statistics(self, ops: Ops, inputs: Inputs, lengths: Lengths) -> dict[str, Tensor]:
        """Keras passes `training` down from a running layer to those that it calls."""
        model, batch = self.models[WEIGHTS], self._batch(inputs, lengths)

        class Training(tf.keras.layers.Layer):
            @tf.autograph.experimental.do_not_convert
            def call(self, inputs: Any, training: bool | None = None) -> Any:
                model(batch)
                return inputs

        Training()(tf.constant(0.0), training=True)
        return {}

    def get(self, part: str, policy: int) -> Arrays:
        return {key: each.numpy() for key, each in variables_of(self.models[part]).items()}

    def set(self, part: str, policy: int, arrays: Arrays) -> None:
        assign(self.models[part], arrays)

    def update_target(self, taus: np.ndarray) -> None:
        tau, variables = float(taus[0]), (each.variables() for each in self.models.values())
        for trained, target in zip(*variables, strict=True):
            mixes = tau < 1 and trained.dtype.is_floating
            target.assign(tau * trained + (1 - tau) * target if mixes else trained)

    def _batch(self, inputs: Inputs, lengths: Lengths) -> dict[str, Tensor]:
        """A TFModelV2 takes sequences end to end, in the shapes of its spaces."""
        columns = {key: inputs[key][0] for key in self.row_shapes if key in inputs}
        if PIXELS in inputs:
            pixels = ops.cast(inputs[PIXELS][0])
            columns[OBS] = self.spaces.pixel_scaler(columns[OBS], pixels, tf.concat)
        spaces = {OBS: self.spaces.flat_space, ACTIONS: self.spaces.actions.flat_space}
        shapes = self.row_shapes | {key: each.shape or () for key, each in spaces.items()}
        batch = {}
        if self.state_keys:
            batch["seq_lens"] = tf.cast(inputs[SEQ_LENS][0, :, 0], tf.int32)
            # RLlib's models take the longest sequence's length for the padded length.
            longest = tf.reduce_max(batch["seq_lens"])
        for key, rows in columns.items():
            if self.state_keys and key not in self.state_keys:
                by_time = tf.reshape(rows, (lengths.time_steps, -1, rows.shape[-1]))
                rows = tf.transpose(by_time[:longest], (1, 0, 2))
            batch[key] = tf.reshape(rows, (-1, *shapes[key]))
        return batch


class _Pass:
    def __init__(self, logits: Tensor, values: Tensor, actions: ActionCodec) -> None:
        self._logits, self._values, self._actions = logits, values, actions

    def logits(self) -> Tensor:
        return self._logits

    def values(self) -> Tensor:
        return self._values

    def distribution(self, logits: Tensor, *, is_behaviour: bool = False) -> Distribution:
        return Distribution(ops, self._actions, logits)


def _by_time(rows: Tensor, seq_lens: Tensor, time_steps: int) -> Tensor:
    """A model's outputs in the learner's order, padded with zeros to its length."""
    width = rows.shape[-1]
    grid = tf.transpose(tf.reshape(rows, (tf.shape(seq_lens)[0], -1, width)), (1, 0, 2))
    padded = tf.pad(grid, [(0, time_steps - tf.shape(grid)[0]), (0, 0), (0, 0)])
    return tf.reshape(padded, (-1, width))
