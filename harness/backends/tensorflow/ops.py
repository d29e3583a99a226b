"""TensorFlow's implementation of Ops."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import Tensor

from harness.errors import FastPathError
from harness.models import recurrent as cells
from harness.models.layers import Conv, Gru, Lstm
from harness.runners.gpu_acting import is_close

Recurrent = tuple[Tensor, Sequence[Tensor]]


class TensorFlowOps:
    exp, log, sqrt = map(staticmethod, (tf.exp, tf.math.log, tf.sqrt))
    tanh, sigmoid, relu, elu = map(staticmethod, (tf.tanh, tf.sigmoid, tf.nn.relu, tf.nn.elu))
    softmax, log_softmax = map(staticmethod, (tf.nn.softmax, tf.nn.log_softmax))
    minimum, clip, reshape = map(staticmethod, (tf.minimum, tf.clip_by_value, tf.reshape))

    def lerp(self, start: Tensor, end: Tensor, share: Tensor) -> Tensor:
        return start + share * (end - start)

    def greater(self, x: Tensor, limit: float) -> Tensor:
        return tf.cast(x > limit, tf.float32)

    def one_hot(self, x: Tensor, size: int) -> Tensor:
        return tf.cast(x == np.arange(size, dtype=np.float32), tf.float32)

    def cast(self, x: Tensor, dtype: str = "float32") -> Tensor:
        return x if x.dtype.name == dtype else tf.cast(x, dtype)

    def sum(self, x: Tensor, axis: int) -> Tensor:
        return tf.reduce_sum(x, axis, keepdims=True)

    def matmul(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        if a.shape[0] != 1:
            return a @ b if bias is None else a @ b + bias
        # A plain product with a bias has faster kernels, and a simpler gradient.
        y = tf.reshape(a, (-1, a.shape[2])) @ tf.reshape(b, (-1, b.shape[2]))
        y = y if bias is None else tf.nn.bias_add(y, tf.reshape(bias, [-1]))
        return tf.reshape(y, (1, -1, b.shape[2]))

    def transpose(self, x: Tensor) -> Tensor:
        return tf.transpose(x, (0, 2, 1))

    def split(self, x: Tensor, sizes: Sequence[int] | int, axis: int) -> Sequence[Tensor]:
        count = sizes if isinstance(sizes, int) else len(sizes)
        return tf.split(x, sizes, axis) if count > 1 else [x]

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return tf.concat(list(parts), axis) if len(parts) > 1 else parts[0]

    def pad(self, x: Tensor, before: int, after: int) -> Tensor:
        return tf.pad(x, [(0, 0), (0, 0), (before, after)]) if before or after else x

    def conv(self, layer: Conv, images: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        # TensorFlow's `SAME` would be lopsided with a stride.
        padded = tf.pad(images, [(0, 0), *[(layer.padding,) * 2] * 2, (0, 0)])
        return tf.nn.bias_add(tf.nn.conv2d(padded, kernel, layer.stride, "VALID"), bias)

    def recurrent(
        self,
        layer: Lstm | Gru,
        weights: Sequence[Tensor],
        rows: Tensor,
        state: Sequence[Tensor],
        time_steps: int,
    ) -> Recurrent:
        """`time_steps` may be -1, where it is known only as the graph runs."""
        policies = rows.shape[0]
        rows = tf.reshape(rows, (policies, time_steps, tf.shape(state[0])[1], layer.inputs))
        if is_fused(policies):
            outputs, state = _with_cudnn(layer, weights, rows, state)
        else:
            step = cells.cell(ops, layer, weights, state)
            by_time = tf.transpose(rows, (1, 0, 2, 3))
            every = tf.scan(lambda before, each: step(each, before), by_time, list(state))
            outputs, state = tf.transpose(every[0], (1, 0, 2, 3)), [each[-1] for each in every]
        return tf.reshape(outputs, (policies, -1, layer.outputs)), state

    def gradient(
        self, function: Callable[[Tensor], tuple[Tensor, Tensor]], x: Tensor
    ) -> tuple[Tensor, Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(x)
            total, other = function(x)
        return tape.gradient(total, x), other


ops: Any = TensorFlowOps()


def has_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


def is_fused(policies: int) -> bool:
    """Whether so many policies' recurrent layers run in cuDNN."""
    return policies <= cells.MAX_FUSED_POLICIES and has_gpu() and not cudnn_failure()


@cache
def cudnn_failure() -> str | None:
    """Why cuDNN cannot be used, from trying it on a small layer of each kind."""
    rng = np.random.default_rng(0)

    def drawn(*shape: int) -> Tensor:
        return tf.constant(rng.standard_normal(shape, np.float32))

    with tf.init_scope():
        try:
            for layer in (Lstm(3, 4), Gru(3, 4)):
                weights = [drawn(1, *(1, *shape)[-2:]) for shape in layer.shapes.values()]
                rows, state = drawn(1, 5, 2, 3), [drawn(1, 2, 4) for _ in layer.state_parts]
                found, _ = _with_cudnn(layer, weights, rows, state)
                expected, _ = cells.unrolled(
                    ops, layer, weights, tf.reshape(rows, (1, -1, 3)), state, 5
                )
                if not is_close(found.numpy().ravel(), expected.numpy().ravel()):
                    raise FastPathError("its result differs from a plain step's")
        except (tf.errors.OpError, FastPathError) as error:
            return f"cuDNN, as {FastPathError.of(error)}"
    return None


def _with_cudnn(
    layer: Lstm | Gru, weights: Sequence[Tensor], rows: Tensor, state: Sequence[Tensor]
) -> Recurrent:
    """The axes of the rows and of the outputs are policies, time, sequences and features."""
    is_lstm, results = isinstance(layer, Lstm), []
    lengths = tf.fill(tf.shape(rows)[2:3], tf.shape(rows)[1])
    own = map(tf.unstack, (cells.for_cudnn(ops, layer, weights), rows, *state))
    for vector, sequences, h, *c in zip(*own, strict=True):
        output, *last = tf.raw_ops.CudnnRNNV3(
            input=sequences,
            input_h=h[None],
            input_c=c[0][None] if is_lstm else 0.0,
            params=vector,
            sequence_lengths=lengths,
            rnn_mode="lstm" if is_lstm else "gru",
            is_training=True,
            time_major=True,
        )
        results.append([output[None], *last[: len(state)]])
    outputs, *last = (tf.concat(each, 0) for each in zip(*results, strict=True))
    return outputs, last
