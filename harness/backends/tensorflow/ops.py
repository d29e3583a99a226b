"""TensorFlow's implementation of Ops."""

from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow import Tensor

exp, log, sqrt, tanh, sigmoid = tf.exp, tf.math.log, tf.sqrt, tf.tanh, tf.sigmoid
relu, elu, log_softmax, minimum = tf.nn.relu, tf.nn.elu, tf.nn.log_softmax, tf.minimum
clip, reshape, split = tf.clip_by_value, tf.reshape, tf.split


def greater(x: Tensor, limit: float) -> Tensor:
    return tf.cast(x > limit, tf.float32)


def one_hot(x: Tensor, size: int) -> Tensor:
    return tf.cast(x == tf.range(size, dtype=tf.float32), tf.float32)


def sum(x: Tensor, axis: int) -> Tensor:
    return tf.reduce_sum(x, axis, keepdims=True)


def matmul(a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
    return tf.matmul(a, b, transpose_b=transpose_b)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    return tf.concat(list(parts), axis)


def gradient(
    function: Callable[[Tensor], tuple[Tensor, Tensor]], x: Tensor
) -> tuple[Tensor, Tensor]:
    with tf.GradientTape() as tape:
        tape.watch(x)
        total, other = function(x)
    return tape.gradient(total, x), other
