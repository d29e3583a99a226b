"""One policy's gradient steps. The batch goes to the device once, and one graph runs them all."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from harness.backends.tensorflow import ops
from harness.backends.tensorflow.custom_model import update_statistics
from harness.backends.tensorflow.distribution import FlatDistribution
from harness.backends.tensorflow.model import build_model, logits_of, values_of
from harness.backends.tensorflow.variables import assign, to_arrays
from harness.errors import TrialError
from harness.learning.interfaces import LOSS_STATS, Coefficients
from harness.learning.losses import Losses, PolicyOutputs, appo_loss, ppo_loss
from harness.learning.minibatches import Minibatches, TrainBatch
from harness.plan.trial import TrialSpec
from harness.runs.checkpoint import Arrays
from harness.sampling.rollout import (
    ACTIONS,
    LOGITS,
    OBS,
    STORE_ROW,
    TARGET_LOGITS,
    TARGET_LOGP,
    VALUES,
    Columns,
)
from harness.spaces.masks import MASK, MASKED_LOGIT
from harness.spaces.pixels import PIXELS

Tensors = dict[str, Any]
_IS_REAL = "loss_mask"
_APPROX_KL = LOSS_STATS.index("approx_kl")


class TensorFlowLearner:
    stack = fast_path_failure = None
    has_dropout = False
    """Keras applies dropout only where the model's own code asks for training mode."""

    def __init__(self, model: Any, spec: TrialSpec, policy: str) -> None:
        self.model, self._spaces = model, spec.layout.policies[policy]
        self._training = spec.experiment.settings_of(policy).training
        settings = spec.experiment.settings_of(policy).model
        self.max_seq_len = settings.max_seq_len if settings.custom else None
        self._trainable = model.trainable_variables()
        if not self._trainable:
            raise TrialError("The model has no trainable variables. Keep its layers as attributes.")
        is_appo = spec.experiment.algorithm == "APPO"
        self.target = build_model(spec, policy, "target", for_learning=True) if is_appo else None
        self.update_target(1.0)
        # The fused legacy Adam is the faster, and on a GPU it needs no XLA compiler.
        self.optimizer = tf.keras.optimizers.legacy.Adam(epsilon=1e-8)
        # A step on zero gradients changes no weight, and makes the optimiser's variables.
        self.optimizer.apply_gradients((tf.zeros_like(each), each) for each in self._trainable)
        self.optimizer.iterations.assign(0)
        self._host_store: dict[str, np.ndarray] = {}
        self._is_traced = spec.experiment.rllib.framework.eager_tracing
        self._traces: dict[tuple[Callable[..., Any], frozenset[str]], Any] = {}

    def evaluate(self, batch: TrainBatch) -> Columns:
        outputs = self._call(self._evaluate, batch).items()
        return {k: v.numpy().reshape(*batch.mask.shape, *v.shape[1:]) for k, v in outputs}

    def states_after(self, batch: TrainBatch) -> list[np.ndarray]:
        return [part.numpy() for part in self._call(self._states_after, batch)]

    def update(
        self, batch: TrainBatch, minibatches: Minibatches, coefficients: Coefficients
    ) -> dict[str, float]:
        self.optimizer.learning_rate = coefficients.lr
        means = self._call(self._update, batch, *minibatches, np.array(coefficients, np.float32))
        return dict(zip(LOSS_STATS, means.numpy().tolist(), strict=True))

    def loss(self, inputs: Tensors, weights: Any, coefficients: Coefficients) -> Losses:
        self.model.is_learning = True
        logits, _ = self.model(inputs)
        values = tf.reshape(self.model.value_function(), [-1])
        self.model.is_learning = False
        distribution = FlatDistribution(self._spaces.actions, _masked(logits, inputs))
        kl = None
        if self._training.use_kl_loss:
            old_logits = inputs[TARGET_LOGITS if self.target else LOGITS]
            kl = FlatDistribution(self._spaces.actions, old_logits).kl(distribution)
        logp = distribution.logp(inputs[ACTIONS])
        outputs = PolicyOutputs(logp, values, distribution.entropy(), kl)
        loss = appo_loss if self.target else ppo_loss
        shares = weights / tf.reduce_sum(weights)
        return loss(
            ops, outputs, inputs, lambda x: tf.reduce_sum(x * shares), self._training, coefficients
        )

    def gradient_steps(self) -> int:
        return int(self.optimizer.iterations.numpy())

    def update_target(self, tau: float) -> None:
        if not self.target:
            return
        for trained, target in zip(self.model.variables(), self.target.variables(), strict=True):
            mixes = tau < 1 and trained.dtype.is_floating
            target.assign(tau * trained + (1 - tau) * target if mixes else trained)

    def device(self) -> str:
        spec = tf.DeviceSpec.from_string(self._trainable[0].device)
        return f"gpu:{spec.device_index}" if spec.device_type == "GPU" else "cpu"

    def get_weights(self) -> Arrays:
        return to_arrays(self.model.variables())

    def get_state(self) -> dict[str, Arrays]:
        return {part: to_arrays(variables) for part, variables in self._variables().items()}

    def set_state(self, state: dict[str, Arrays]) -> None:
        for part, variables in self._variables().items():
            if part in state:
                assign(variables, state[part])
        if "target" not in state:
            self.update_target(1.0)

    def _variables(self) -> dict[str, Any]:
        variables = {"weights": self.model.variables(), "optimizer": self.optimizer.variables()}
        return variables | ({"target": self.target.variables()} if self.target else {})

    def _call(self, function: Callable[..., Any], batch: TrainBatch, *others: np.ndarray) -> Any:
        """Run `function(columns, states, store, *others)` as a graph, which is traced only once."""
        columns = batch.columns
        if batch.states and self.max_seq_len:
            columns = columns | {_IS_REAL: batch.mask.astype(np.float32)}
        # TensorFlow would copy the images even to the CPU, so there the graph asks NumPy for them.
        is_on_host = self._trainable[0].device.endswith("CPU:0")
        store = {} if is_on_host else {key: _in_pairs(each) for key, each in batch.store.items()}
        arguments = columns, batch.states, store, *others
        trace = function, frozenset(columns)  # A policy's first mask adds a column.
        if self._is_traced and trace not in self._traces:
            signature = [
                {key: _tensor_spec(each, batch.mask.ndim) for key, each in columns.items()},
                [_tensor_spec(part, 1) for part in batch.states],
                {key: _tensor_spec(each, 1) for key, each in store.items()},
                *(_tensor_spec(each, each.ndim) for each in others),
            ]
            self._traces[trace] = tf.function(function, signature, autograph=False)
        tensors = tf.nest.map_structure(tf.convert_to_tensor, arguments)
        self._host_store.update(batch.store)
        try:
            return self._traces.get(trace, function)(*tensors)
        finally:
            self._host_store.clear()

    def _evaluate(self, columns: Tensors, states: list[Any], store: Tensors) -> Tensors:
        inputs = self._model_inputs(columns, states, store)
        outputs = {VALUES: tf.reshape(values_of(self.model, inputs), [-1])}
        if self.target:
            logits = outputs[TARGET_LOGITS] = _masked(logits_of(self.target, inputs), inputs)
            outputs[TARGET_LOGP] = FlatDistribution(self._spaces.actions, logits).logp(
                inputs[ACTIONS]
            )
        return outputs

    def _states_after(self, columns: Tensors, states: list[Any], store: Tensors) -> list[Any]:
        return list(self.model(self._model_inputs(columns, states, store))[1])

    def _update(
        self,
        columns: Tensors,
        states: list[Any],
        store: Tensors,
        indices: Any,
        weights: Any,
        coefficients: Any,
    ) -> Any:
        """Returns the means of LOSS_STATS over the gradient steps."""
        coefficients = Coefficients(*tf.unstack(coefficients, len(Coefficients._fields)))

        def minibatch(step: Any) -> Tensors:
            chosen = indices[step]
            taken = tf.nest.map_structure(lambda each: tf.gather(each, chosen), (columns, states))
            return self._model_inputs(taken[0], taken[1], store)

        def gradient_step(step: Any, sums: Any) -> tuple[Any, Any]:
            inputs, row_weights = minibatch(step), weights[step]
            if _IS_REAL in columns:
                row_weights = row_weights[:, : tf.reduce_max(inputs["seq_lens"])]
            stats = self._gradient_step(inputs, tf.reshape(row_weights, [-1]), coefficients)
            return step + 1, sums + stats

        def statistics_step(step: Any, sums: Any) -> tuple[Any, Any]:
            update_statistics(self.model, minibatch(step))
            return step + 1, sums

        def loop(body: Any, step: Any, stop: Any, sums: Any) -> Any:
            return tf.while_loop(
                lambda step, _: step < stop, body, (step, sums), parallel_iterations=1
            )

        def epoch(step: Any, sums: Any, _: Any) -> tuple[Any, Any, Any]:
            per_epoch = count // self._training.num_epochs
            step, added = loop(gradient_step, step, step + per_epoch, zeros)
            return step, sums + added, added[_APPROX_KL] / tf.cast(per_epoch, tf.float32)

        first, count, zeros = tf.constant(0), tf.shape(indices)[0], tf.zeros(len(LOSS_STATS))
        if (target_kl := self._training.target_kl) and not self.target:
            steps, sums, _ = tf.while_loop(
                lambda step, _, kl: (step < count) & (kl <= target_kl),
                epoch,
                (first, zeros, tf.constant(0.0)),
                parallel_iterations=1,
            )
        else:
            steps, sums = loop(gradient_step, first, count, zeros)
        if len(self.model.variables()) > len(self._trainable):
            _, sums = loop(statistics_step, first, count, sums)
        return sums / tf.cast(steps, tf.float32)

    def _gradient_step(self, inputs: Tensors, weights: Any, coefficients: Coefficients) -> Any:
        with tf.GradientTape() as tape:
            losses = self.loss(inputs, weights, coefficients)
        gradients = tape.gradient(losses.total, self._trainable)
        if self._training.grad_clip:
            gradients, _ = tf.clip_by_global_norm(gradients, self._training.grad_clip)
        pairs = zip(gradients, self._trainable, strict=True)
        self.optimizer.apply_gradients((g, variable) for g, variable in pairs if g is not None)
        return tf.stack(losses)

    def _pixels(self, rows: Any, store: Tensors) -> Any:
        if store:
            taken = tf.bitcast(tf.gather(store[PIXELS], rows), tf.uint8)
            width = 2 * store[PIXELS].shape[1]
        else:
            on_host = self._host_store
            taken = tf.numpy_function(lambda chosen: on_host[PIXELS][chosen], [rows], tf.uint8)
            width = on_host[PIXELS].shape[1]
        return tf.cast(tf.reshape(taken, (*tf.unstack(tf.shape(rows)), width)), tf.float32)

    def _model_inputs(self, columns: Tensors, states: list[Any], store: Tensors) -> Tensors:
        """A TFModelV2 takes sequences end to end, in the shapes of its spaces."""
        if STORE_ROW in columns:
            columns = dict(columns)
            pixels = self._pixels(columns.pop(STORE_ROW), store)
            columns[OBS] = self._spaces.pixel_scaler(columns[OBS], pixels, tf.concat)
        inputs = dict(columns)
        if states:
            sequences, length = tf.unstack(tf.shape(columns[OBS])[:2], 2)
            # The built-in network needs no lengths: padding has no effect on the rows before it.
            seq_lens = tf.fill([sequences], length)
            if _IS_REAL in columns:
                # RLlib's models take the longest sequence's length for the padded length.
                seq_lens = tf.cast(tf.reduce_sum(columns[_IS_REAL], 1), tf.int32)
                columns = {key: v[:, : tf.reduce_max(seq_lens)] for key, v in columns.items()}
            inputs = {key: tf.reshape(v, [-1, *v.shape[2:]]) for key, v in columns.items()}
            inputs["seq_lens"] = seq_lens
            inputs |= {f"state_in_{index}": part for index, part in enumerate(states)}
        action_shape = self._spaces.actions.flat_space.shape or ()
        inputs[OBS] = tf.reshape(inputs[OBS], [-1, *self._spaces.flat_space.shape])
        inputs[ACTIONS] = tf.reshape(inputs[ACTIONS], [-1, *action_shape])
        return inputs


def _in_pairs(pixels: np.ndarray) -> np.ndarray:
    """Two bytes as one float16, as TensorFlow has no GPU kernel that gathers single bytes."""
    is_odd = pixels.shape[1] % 2
    return (np.pad(pixels, [(0, 0), (0, 1)]) if is_odd else pixels).view(np.float16)


def _tensor_spec(array: np.ndarray, free_axes: int) -> Any:
    """The numbers of rows and sequences change between iterations as agents come and go."""
    return tf.TensorSpec((*[None] * free_axes, *array.shape[free_axes:]), array.dtype)


def _masked(logits: Any, inputs: Tensors) -> Any:
    return tf.where(inputs[MASK], logits, MASKED_LOGIT) if MASK in inputs else logits
