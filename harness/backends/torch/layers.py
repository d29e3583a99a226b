"""PyTorch's layer for each kind in models/layers.py, with the initial weights from there."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.models.layers import Conv, Dense, Gru, LayerNorm, Lstm, Weights


class _TanhBySigmoid(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor) -> Tensor:
        outputs = inputs.mul(2).sigmoid_().mul_(2).sub_(1)
        context.save_for_backward(outputs)
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(gradient, *context.saved_tensors)


class Tanh(nn.Module):
    """PyTorch's tanh comes from MKL. On an AMD CPU it takes a third of a small network's update."""

    def forward(self, inputs: Tensor) -> Tensor:
        is_large = not torch.jit.is_tracing() and inputs.is_cpu and inputs.numel() > 20_000
        return _TanhBySigmoid.apply(inputs) if is_large else inputs.tanh()


ACTIVATIONS = {
    "tanh": Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "swish": nn.SiLU,
    "linear": nn.Identity,
}


def dense(spec: Dense, weights: Weights) -> nn.Module:
    kernel, bias = weights
    return _with_weights(nn.Linear(spec.inputs, spec.outputs), kernel.T, bias)


def layer_norm(spec: LayerNorm, weights: Weights) -> nn.Module:
    return _with_weights(nn.LayerNorm(spec.outputs, spec.epsilon), *weights)


def conv(spec: Conv, weights: Weights) -> nn.Module:
    kernel, bias = weights
    layer = nn.Conv2d(spec.inputs, spec.outputs, spec.kernel, spec.stride, spec.padding)
    return _with_weights(layer, kernel.transpose(3, 2, 0, 1), bias)


def lstm(spec: Lstm, weights: Weights) -> nn.Module:
    """PyTorch's has two biases, which it adds."""
    kernel, recurrent, bias = weights
    layer = nn.LSTM(spec.inputs, spec.outputs, batch_first=True)
    return _with_weights(layer, kernel.T, recurrent.T, bias, np.zeros_like(bias))


def gru(spec: Gru, weights: Weights) -> nn.Module:
    """PyTorch's has the reset gate before the update gate."""
    order = np.arange(3 * spec.outputs).reshape(3, -1)[[1, 0, 2]].ravel()
    kernel, recurrent, biases = (array[:, order] for array in weights)
    layer = nn.GRU(spec.inputs, spec.outputs, batch_first=True)
    return _with_weights(layer, kernel.T, recurrent.T, *biases)


@torch.no_grad()
def _with_weights(layer: nn.Module, *arrays: np.ndarray) -> nn.Module:
    for parameter, array in zip(layer.parameters(), arrays, strict=True):
        parameter.copy_(torch.from_numpy(array))
    return layer
