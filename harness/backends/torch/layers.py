"""PyTorch's layer for each kind in models/layers.py, with the initial weights from there."""

import torch
from torch import Tensor, nn

from harness.models.layers import Conv, Dense, Gru, Layer, LayerNorm, Lstm, Weights, as_in_pytorch


class Head(nn.Linear):
    """An output layer, which stays in float32 when the others are in bfloat16."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(kind := inputs.device.type):
            return super().forward(inputs)
        with torch.autocast(kind, enabled=False):
            return super().forward(inputs.float())


ACTIVATIONS = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "swish": nn.SiLU,
    "linear": nn.Identity,
}


def dense(spec: Dense, weights: Weights) -> nn.Module:
    return _with_weights(nn.Linear(spec.inputs, spec.outputs), spec, weights)


def head(spec: Dense, weights: Weights) -> nn.Module:
    return _with_weights(Head(spec.inputs, spec.outputs), spec, weights)


def layer_norm(spec: LayerNorm, weights: Weights) -> nn.Module:
    return _with_weights(nn.LayerNorm(spec.outputs, spec.epsilon), spec, weights)


def conv(spec: Conv, weights: Weights) -> nn.Module:
    layer = nn.Conv2d(spec.inputs, spec.outputs, spec.kernel, spec.stride, spec.padding)
    return _with_weights(layer, spec, weights)


def lstm(spec: Lstm, weights: Weights) -> nn.Module:
    return _with_weights(nn.LSTM(spec.inputs, spec.outputs, batch_first=True), spec, weights)


def gru(spec: Gru, weights: Weights) -> nn.Module:
    return _with_weights(nn.GRU(spec.inputs, spec.outputs, batch_first=True), spec, weights)


@torch.no_grad()
def _with_weights(layer: nn.Module, spec: Layer, weights: Weights) -> nn.Module:
    for parameter, array in zip(layer.parameters(), as_in_pytorch(spec, weights), strict=True):
        parameter.copy_(torch.from_numpy(array))
    return layer
