"""The LSTM and the GRU: one step at a time, and their weights as the fused kernels take them."""

import math
from collections.abc import Callable, Sequence

from harness.models.layers import Gru, Lstm
from harness.models.ops import Array, Ops

MAX_FUSED_POLICIES = 4
"""A fused kernel runs one policy at a time. More policies are faster side by side, without it."""

Cell = Callable[[Array, Sequence[Array]], Sequence[Array]]
"""From a step's rows and the state to the next state, whose first part is the output."""


def cell(ops: Ops, layer: Lstm | Gru, weights: Sequence[Array], state: Sequence[Array]) -> Cell:
    kernel, recurrent, bias = weights
    if isinstance(layer, Lstm):
        # One product gives the gates, with the bias as the weights of an input that is always 1.
        joined, ones = ops.concat(weights, 1), 1 - ops.greater(ops.sum(state[0], -1), math.inf)

        def lstm(rows: Array, state: Sequence[Array]) -> Sequence[Array]:
            h, c = state
            gates = ops.matmul(ops.concat([rows, h, ones], -1), joined)
            admit, keep, candidate, show = ops.split(gates, 4, -1)
            c = ops.sigmoid(keep) * c + ops.sigmoid(admit) * ops.tanh(candidate)
            return [ops.sigmoid(show) * ops.tanh(c), c]

        return lstm

    bias, recurrent_bias = ops.split(bias, 2, 1)

    def gru(rows: Array, state: Sequence[Array]) -> Sequence[Array]:
        (h,) = state
        *new_gates, new = ops.split(ops.matmul(rows, kernel, bias), 3, -1)
        *old_gates, old = ops.split(ops.matmul(h, recurrent, recurrent_bias), 3, -1)
        update, reset = (ops.sigmoid(a + b) for a, b in zip(new_gates, old_gates, strict=True))
        candidate = ops.tanh(new + reset * old)
        return [candidate + update * (h - candidate)]

    return gru


def unrolled(
    ops: Ops,
    layer: Lstm | Gru,
    weights: Sequence[Array],
    rows: Array,
    state: Sequence[Array],
    time_steps: int,
) -> tuple[Array, Sequence[Array]]:
    """The output for each row, and the last state. The rows are by time, and then by sequence."""
    step, outputs = cell(ops, layer, weights, state), []
    for each in ops.split(rows, time_steps, 1):
        state = step(each, state)
        outputs.append(state[0])
    return ops.concat(outputs, 1), state


def for_cudnn(ops: Ops, layer: Lstm | Gru, weights: Sequence[Array]) -> Array:
    """A vector for each policy: the two kernels, transposed, and then a bias for each of them."""
    kernel, recurrent, bias = weights
    if isinstance(layer, Lstm):
        bias = ops.concat([bias, 0 * bias], 1)
    else:  # cuDNN has the reset gate before the update gate.
        thirds = (ops.split(each, 3, -1) for each in weights)
        kernel, recurrent, bias = (ops.concat([b, a, c], -1) for a, b, c in thirds)
    parts = ops.transpose(kernel), ops.transpose(recurrent), bias
    return ops.concat([ops.reshape(each, (kernel.shape[0], -1)) for each in parts], 1)
