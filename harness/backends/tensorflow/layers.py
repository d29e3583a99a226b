"""Keras's layer for each kind in models/layers.py, with the initial weights from there."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from harness.models.layers import Conv, Dense, Gru, LayerNorm, Lstm, Weights


def dense(
    spec: Dense, weights: Weights, activation: str = "linear", dtype: str | None = None
) -> Any:
    kernel, bias = map(_initializer, weights)
    return tf.keras.layers.Dense(
        spec.outputs, activation, kernel_initializer=kernel, bias_initializer=bias, dtype=dtype
    )


def layer_norm(spec: LayerNorm, weights: Weights) -> Any:
    scale, bias = map(_initializer, weights)
    return tf.keras.layers.LayerNormalization(
        epsilon=spec.epsilon, gamma_initializer=scale, beta_initializer=bias
    )


def conv(spec: Conv, weights: Weights) -> Any:
    """It does not pad: Keras's `same` padding is lopsided with a stride, unlike PyTorch's."""
    kernel, bias = map(_initializer, weights)
    return tf.keras.layers.Conv2D(
        spec.outputs,
        spec.kernel,
        spec.stride,
        activation=spec.activation,
        kernel_initializer=kernel,
        bias_initializer=bias,
    )


def rnn(spec: Lstm | Gru, weights: Weights) -> Any:
    kernel, recurrent, bias = map(_initializer, weights)
    # An LSTM's initial bias has the 1 on its forget gate already.
    lstm = partial(tf.keras.layers.LSTM, unit_forget_bias=False)
    layer = (lstm if isinstance(spec, Lstm) else tf.keras.layers.GRU)(
        spec.outputs,
        return_sequences=True,
        return_state=True,
        kernel_initializer=kernel,
        recurrent_initializer=recurrent,
        bias_initializer=bias,
    )
    layer.build((None, None, spec.inputs))
    return layer


def _initializer(array: np.ndarray) -> Callable[..., Any]:
    # Keras keeps its initializers, which must not keep a second copy of the weights.
    unused = [array]
    return lambda shape, dtype=None: tf.constant(unused.pop())
