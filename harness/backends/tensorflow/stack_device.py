"""A stack's arithmetic in TensorFlow. One graph takes all the steps, with XLA if that is faster."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from harness.backends.tensorflow import ops
from harness.errors import FastPathError
from harness.learning.interfaces import LOSS_STATS
from harness.learning.stack.batch import Steps
from harness.learning.stack.learner import Updated
from harness.learning.stack.step import ADAM_STATE, MEANS, SQUARES, WEIGHTS, StackStep
from harness.runners.gpu_acting import is_close
from harness.runs.checkpoint import Arrays
from harness.sampling.rollout import Columns

Tensors = dict[str, Any]
MAX_COMPILED_SHAPES = 3
"""XLA takes seconds for each shape of minibatch. Later shapes go without it."""
MIN_GAIN, _TIMED_STEPS = 1.1, 16


class TensorFlowDevice:
    def __init__(self, step: StackStep, *, may_compile: bool) -> None:
        self._step = step
        self.failure: str | None = None
        # An unrolled recurrent layer would take half a minute to compile.
        self.uses_xla: bool | None = None if may_compile and not step.state_keys else False
        """None until it has been tried."""
        self._compiled_shapes: set[tuple[int, ...]] = set()
        self._traces: dict[tuple[Any, ...], Any] = {}
        spec = tf.DeviceSpec.from_string(tf.identity(0.0).device)
        self.name = f"gpu:{spec.device_index}" if spec.device_type == "GPU" else "cpu"

    def evaluate(self, weights: Arrays, columns: Columns, steps: Steps) -> list[np.ndarray]:
        chosen = {key: each[0] for key, each in steps.inputs().items()}
        outputs = self._call(self._evaluate, (weights, columns, chosen), steps.time_steps)
        return [each.numpy().reshape(*steps.rows.shape[2:], -1) for each in outputs]

    def update(
        self, state: Arrays, columns: Columns, steps: Steps, on_step: Callable[[], None]
    ) -> Updated:
        tensors, batch = tf.nest.map_structure(tf.identity, (state, columns))
        if self.uses_xla is not False:
            steps = steps.rounded_up()
        if self.uses_xla is None:
            self.uses_xla = self._is_xla_better(tensors, batch, steps.part(slice(_TIMED_STEPS)))
        if self.uses_xla and len(self._compiled_shapes) < MAX_COMPILED_SHAPES:
            self._compiled_shapes.add(steps.rows.shape[1:])
        use_xla = steps.rows.shape[1:] in self._compiled_shapes

        def take(some: Steps) -> np.ndarray:
            after, sums = self._take(tensors, batch, some, use_xla)
            tensors.update(after)
            for _ in range(len(some)):
                on_step()
            return sums

        taken = steps.run(take)
        weights, means, squares = (tensors[key].numpy() for key in (WEIGHTS, MEANS, SQUARES))
        return Updated(weights, means, squares, *taken)

    def _is_xla_better(self, state: Tensors, columns: Tensors, steps: Steps) -> bool:
        def tried(use_xla: bool) -> tuple[list[np.ndarray], float]:
            after, sums = self._take(state, columns, steps.part(slice(1)), use_xla)
            started = time.perf_counter()
            self._take(state, columns, steps, use_xla)
            # Adam's step ignores the scale of a gradient, but its moments do not.
            return [
                after[MEANS].numpy(),
                after[SQUARES].numpy(),
                sums,
            ], time.perf_counter() - started

        expected, plain_seconds = tried(use_xla=False)
        try:
            found, seconds = tried(use_xla=True)
            if not all(map(is_close, found, expected)):
                raise FastPathError("its result differs from a plain step's")
        except (tf.errors.OpError, FastPathError) as error:
            self.failure = f"XLA, as {FastPathError.of(error)}"
            return False
        return plain_seconds > MIN_GAIN * seconds

    def _take(
        self, state: Tensors, columns: Tensors, steps: Steps, use_xla: bool
    ) -> tuple[Tensors, np.ndarray]:
        arguments = state, columns, steps.inputs()
        after, sums = self._call(self._all_steps, arguments, steps.time_steps, use_xla)
        return after, sums.numpy()

    def _call(self, method: Callable[..., Any], tables: tuple[Tensors, ...], *options: Any) -> Any:
        key = method.__name__, options, *tables[1]  # A policy's first mask adds a column.
        if key not in self._traces:
            signature = tf.nest.map_structure(_tensor_spec, tables)
            self._traces[key] = tf.function(
                lambda *traced: method(*traced, *options), signature, autograph=False
            )
        return self._traces[key](*tables)

    def _evaluate(
        self, weights: Tensors, columns: Tensors, chosen: Tensors, time_steps: int
    ) -> Any:
        batch = self._step.minibatch(tf.gather, columns, chosen)
        return self._step.evaluate(ops, weights | batch, time_steps)

    def _all_steps(
        self, state: Tensors, columns: Tensors, chosen: Tensors, time_steps: int, use_xla: bool
    ) -> tuple[Tensors, Any]:
        whole_step = partial(self._step.whole_step, ops, time_steps=time_steps)
        # Only the step is compiled, so the size of the whole batch is free to change.
        step = tf.function(whole_step, jit_compile=True, autograph=False) if use_xla else whole_step

        def body(index: Any, adam: list[Any], sums: Any) -> tuple[Any, list[Any], Any]:
            batch = self._step.minibatch(
                tf.gather, columns, {k: v[index] for k, v in chosen.items()}
            )
            *after, stats = step(state | dict(zip(ADAM_STATE, adam, strict=True)) | batch)
            shapes = [each.shape for each in (*adam, sums)]
            *after, sums = map(tf.ensure_shape, (*after, sums + stats), shapes)
            return index + 1, after, sums

        count = tf.shape(next(iter(chosen.values())))[0]
        zeros = tf.zeros((tf.shape(state[WEIGHTS])[0], len(LOSS_STATS)))
        start = 0, [state[key] for key in ADAM_STATE], zeros
        _, adam, sums = tf.while_loop(
            lambda index, *_: index < count, body, start, parallel_iterations=1
        )
        return dict(zip(ADAM_STATE, adam, strict=True)), sums


def _tensor_spec(array: Any) -> Any:
    """Only the width of a matrix of floats is sure to stay the same."""
    last = array.shape[-1] if tf.as_dtype(array.dtype).is_floating else None
    return tf.TensorSpec((*[None] * (len(array.shape) - 1), last), array.dtype)
