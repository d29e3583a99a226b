"""Gradient steps on RLlib's loss. A batch goes to the device once, and one graph runs them all."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from harness.algorithms.interfaces import LOSS_STATS
from harness.algorithms.minibatches import TrainBatch
from harness.backends.tensorflow.custom_model import update_statistics
from harness.config import Training
from harness.errors import TrialError
from harness.runs.checkpoint import Arrays
from harness.sampling import rollout as c


def read(variables: Sequence[Any]) -> Arrays:
    return {f"{index:04d}": variable.numpy() for index, variable in enumerate(variables)}


def assign(variables: Sequence[Any], arrays: Arrays) -> None:
    for variable, key in zip(variables, sorted(arrays), strict=True):
        variable.assign(arrays[key])


class Learner:
    def __init__(self, policy: Any, training: Training) -> None:
        self._policy, self._grad_clip = policy, training.grad_clip
        self._models = [model for model in (policy.model, policy.target_model) if model]
        self._trainable = policy.model.trainable_variables()
        if not self._trainable:
            raise TrialError("The model has no trainable variables. Keep its layers as attributes.")
        self._optimizer = policy._optimizer
        # A step on zero gradients changes no weight, and makes the optimiser's variables.
        self._optimizer.apply_gradients((tf.zeros_like(each), each) for each in self._trainable)
        self._optimizer.iterations.assign(0)
        self._compiled: Any = None
        if policy.target_model:
            self.update_target(1.0)

    def fit(self, batch: TrainBatch, minibatches: Sequence[np.ndarray]) -> dict[str, float]:
        arrays = dict(batch.arrays)
        arrays.update({f"state_in_{index}": part for index, part in enumerate(batch.states)})
        if batch.seq_lens is not None:
            arrays["seq_lens"] = batch.seq_lens
        order = np.concatenate(minibatches)
        edges = np.cumsum([0, *map(len, minibatches)], dtype=np.int32)
        if self._compiled is None:
            self._compiled = self._compile(arrays)
        totals = self._compiled(
            *tf.nest.map_structure(tf.convert_to_tensor, (arrays, order, edges))
        )
        return dict(zip(LOSS_STATS, (totals.numpy() / len(minibatches)).tolist(), strict=True))

    def gradient_steps(self) -> int:
        return int(self._optimizer.iterations.numpy())

    def set_coefficients(self, lr: float, entropy: float, kl: float) -> None:
        self._optimizer.learning_rate = lr
        self._policy.entropy_coeff.assign(entropy)
        self._policy.kl_coeff.assign(kl)

    def update_target(self, tau: float) -> None:
        for trained, target in zip(*(model.variables() for model in self._models), strict=True):
            mixes = tau < 1 and trained.dtype.is_floating
            target.assign(tau * trained + (1 - tau) * target if mixes else trained)

    def device(self) -> str:
        spec = tf.DeviceSpec.from_string(self._trainable[0].device)
        return f"gpu:{spec.device_index}" if spec.device_type == "GPU" else "cpu"

    def weights(self) -> Arrays:
        return read(self._policy.model.variables())

    def export(self) -> dict[str, Arrays]:
        return {part: read(variables) for part, variables in self._variables().items()}

    def load(self, parts: dict[str, Arrays]) -> None:
        for part, variables in self._variables().items():
            if part in parts:
                assign(variables, parts[part])
        if self._policy.target_model and "target" not in parts:
            self.update_target(1.0)

    def _variables(self) -> dict[str, Any]:
        models = zip(("weights", "target"), self._models, strict=False)
        return {part: m.variables() for part, m in models} | {
            "optimizer": self._optimizer.variables()
        }

    def _compile(self, arrays: Arrays) -> Any:
        """Leave the counts of units and steps open, so that no change in them traces again."""
        if not self._policy.config["eager_tracing"]:
            return self._run
        specs = {}
        for key, array in arrays.items():
            has_time = "seq_lens" in arrays and key != "seq_lens" and "state_in" not in key
            free = 1 + has_time
            specs[key] = tf.TensorSpec((*[None] * free, *array.shape[free:]), array.dtype)
        signature = [specs, tf.TensorSpec([None], tf.int64), tf.TensorSpec([None], tf.int32)]
        return tf.function(self._run, input_signature=signature, autograph=False)

    def _run(self, arrays: dict[str, Any], order: Any, edges: Any) -> Any:
        def summed(work: Any) -> Any:
            def step(index: Any, totals: Any) -> tuple[Any, Any]:
                units = order[edges[index] : edges[index + 1]]
                return index + 1, totals + work(self._minibatch(arrays, units))

            start = tf.constant(0), tf.zeros(len(LOSS_STATS))
            count = tf.size(edges) - 1
            return tf.while_loop(
                lambda index, _: index < count, step, start, parallel_iterations=1
            )[1]

        def observe(batch: dict[str, Any]) -> float:
            update_statistics(self._policy.model, batch)
            return 0.0

        totals = summed(self._descend)
        if len(self._policy.model.variables()) > len(self._trainable):
            summed(observe)
        return totals

    def _minibatch(self, arrays: dict[str, Any], units: Any) -> dict[str, Any]:
        batch = {key: tf.gather(array, units) for key, array in arrays.items()}
        if "seq_lens" in batch:
            # RLlib takes the longest sequence's length for the padded length.
            longest = tf.reduce_max(batch["seq_lens"])
            for key, array in batch.items():
                if key != "seq_lens" and "state_in" not in key:
                    batch[key] = tf.reshape(array[:, :longest], [-1, *array.shape[2:]])
        layout = self._policy.layout
        batch[c.OBS] = tf.reshape(batch[c.OBS], [-1, *layout.flat_space.shape])
        batch[c.ACTIONS] = tf.reshape(batch[c.ACTIONS], [-1, *layout.actions.flat_space.shape])
        return batch

    def _descend(self, batch: dict[str, Any]) -> Any:
        policy = self._policy
        policy._is_recurrent = "state_in_0" in batch
        for model in self._models:
            model.is_learning = True
        with tf.GradientTape() as tape:
            loss = policy.loss(policy.model, policy.dist_class, batch)
        for model in self._models:
            model.is_learning = False
        gradients = tape.gradient(loss, self._trainable)
        if self._grad_clip:
            gradients, _ = tf.clip_by_global_norm(gradients, self._grad_clip)
        pairs = zip(gradients, self._trainable, strict=True)
        self._optimizer.apply_gradients((g, variable) for g, variable in pairs if g is not None)
        losses = policy._mean_policy_loss, policy._mean_vf_loss
        return tf.stack([loss, *losses, policy._mean_entropy, policy._mean_kl_loss])
