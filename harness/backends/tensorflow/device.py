"""TensorFlow on its default device. A program is traced once, for any number of rows."""

import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from harness.backends.tensorflow.ops import cudnn_failure, has_gpu, is_fused, ops
from harness.learning.networks import Tables
from harness.learning.step import STATS, minibatch
from harness.models.network import Lengths
from harness.models.ops import Inputs, Program
from harness.models.spec import NetworkSpec
from harness.sampling.rollout import Store
from harness.spaces.pixels import PIXELS

Tensors = dict[str, Any]


class TensorFlowDevice:
    compiler = "XLA"

    def __init__(self, *, is_traced: bool) -> None:
        self.is_traced, self.traces = is_traced, dict[Hashable, Any]()
        place = tf.DeviceSpec.from_string(tf.identity(0.0).device)
        self.name = f"gpu:{place.device_index}" if place.device_type == "GPU" else "cpu"
        self._pixels: Any = None
        self._is_on_host = (place.device_type, place.device_index) == ("CPU", 0)

    def upload(self, array: np.ndarray) -> Tensor:
        return tf.identity(array)

    def download(self, array: Tensor) -> np.ndarray:
        return array.numpy()

    def take(self, matrix: Tensor, rows: Tensor) -> Tensor:
        return tf.gather(matrix, rows)

    def upload_store(self, store: Store) -> Tensors:
        """It holds only images. TensorFlow would copy them even to the CPU, so there they stay."""
        if store and self._is_on_host:
            self._pixels, self._width = weakref.ref(store[PIXELS]), store[PIXELS].shape[1]
            return {}
        return {key: self.upload(_in_pairs(each)) for key, each in store.items()}

    def take_stored(self, store: Inputs, rows: Tensor) -> Tensors:
        if store:
            taken = tf.bitcast(tf.gather(store[PIXELS], rows), tf.uint8)
            width = 2 * store[PIXELS].shape[1]
        else:
            taken = tf.numpy_function(lambda own: self._pixels()[own], [rows], tf.uint8)
            width = self._width
        return {PIXELS: tf.reshape(taken, (rows.shape[0], -1, width))}

    def run(self, program: Program, inputs: Inputs, *options: Hashable) -> Tensors:
        def work(inputs: Tensors) -> Tensors:
            return program(ops, inputs, *options)

        return self._call((program, options), work, [dict(inputs)], [_of_rows])

    def loop(
        self,
        program: Program,
        state: Inputs,
        tables: Tables,
        chosen: Inputs,
        steps: range,
        lengths: Lengths,
        *,
        is_compiled: bool,
    ) -> Tensors:
        def step(inputs: Tensors) -> Tensors:
            return program(ops, inputs, lengths)

        def work(state: Tensors, chosen: Tensors, span: Tensors, *tables: Tensors) -> Tensors:
            # Only the step is compiled, so the size of the whole batch is free to change.
            run = tf.function(step, jit_compile=True, autograph=False) if is_compiled else step

            def body(index: Tensor, state: Tensors) -> tuple[Tensor, Tensors]:
                own = minibatch(self, Tables(*tables), {k: v[index] for k, v in chosen.items()})
                after = {k: state[k] + v if k == STATS else v for k, v in run(state | own).items()}
                shaped = {key: tf.ensure_shape(v, state[key].shape) for key, v in after.items()}
                return index + 1, state | shaped

            first, stop = (span["start"], state), span["stop"]
            _, last = tf.while_loop(lambda n, _: n < stop, body, first, parallel_iterations=1)
            return last

        span = {"start": tf.constant(steps.start), "stop": tf.constant(steps.stop)}
        arguments = [dict(state), dict(chosen), span, tables.columns, tables.states, tables.store]
        shapes = [_of_rows, _of_steps, tuple, *[_of_table] * 3]
        return self._call((program, lengths, is_compiled), work, arguments, shapes)

    def can_compile(self, network: NetworkSpec, policies: int, rows: int) -> bool:
        """XLA cannot call cuDNN's recurrent layers, which are the faster."""
        return self.is_traced and not (network.state_size and is_fused(policies))

    def failure_for(self, network: NetworkSpec) -> str | None:
        return cudnn_failure() if network.state_size and has_gpu() else None

    def threads_for(self, work: int) -> AbstractContextManager[None]:
        return nullcontext()

    def _call(
        self,
        key: Hashable,
        work: Callable[..., Tensors],
        arguments: list[Tensors],
        shapes: list[Any],
    ) -> Tensors:
        """For each of the arguments, `shapes` has a function that frees the sizes that change."""
        if not self.is_traced:
            return work(*arguments)
        key = key, *map(tuple, arguments)  # A mask can first appear in mid-run.
        if key not in self.traces:
            signature = [
                {name: tf.TensorSpec(free(x.shape), x.dtype) for name, x in each.items()}
                for each, free in zip(arguments, shapes, strict=True)
            ]
            self.traces[key] = tf.function(work, autograph=False).get_concrete_function(*signature)
        return self.traces[key](*arguments)


def _of_rows(shape: Any) -> tuple[int | None, ...]:
    return shape[0], *[None] * (len(shape) - 2), shape[-1]


def _of_steps(shape: Any) -> tuple[int | None, ...]:
    return None, shape[1], None, *shape[3:]


def _of_table(shape: Any) -> tuple[int | None, ...]:
    return None, shape[1]


def _in_pairs(pixels: np.ndarray) -> np.ndarray:
    """Two bytes as one float16, as TensorFlow has no GPU kernel that gathers single bytes."""
    is_odd = pixels.shape[1] % 2
    return (np.pad(pixels, [(0, 0), (0, 1)]) if is_odd else pixels).view(np.float16)
