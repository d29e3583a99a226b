"""PyTorch's implementation of Ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.models import recurrent as cells
from harness.models.distribution import Distribution
from harness.models.layers import Conv, Gru, Lstm


class TorchOps:
    exp, log, sqrt, tanh, sigmoid = torch.exp, torch.log, torch.sqrt, torch.tanh, torch.sigmoid
    relu, minimum, clip, lerp = torch.relu, torch.minimum, torch.clamp, torch.lerp
    reshape, concat = torch.reshape, torch.cat

    def elu(self, x: Tensor) -> Tensor:
        return torch.nn.functional.elu(x)

    def softmax(self, x: Tensor) -> Tensor:
        return _over_last_axis(torch.softmax, x)

    def log_softmax(self, x: Tensor) -> Tensor:
        return _over_last_axis(torch.log_softmax, x)

    def greater(self, x: Tensor, limit: float) -> Tensor:
        return (x > limit).float()

    def one_hot(self, x: Tensor, size: int) -> Tensor:
        return (x == torch.arange(size, device=x.device)).float()

    def cast(self, x: Tensor, dtype: str = "float32") -> Tensor:
        return x if x.dtype == (wanted := getattr(torch, dtype)) else x.to(wanted)

    def sum(self, x: Tensor, axis: int) -> Tensor:
        return x.sum(axis, keepdim=True)

    def matmul(self, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        return a.bmm(b) if bias is None else bias.baddbmm(a, b)

    def transpose(self, x: Tensor) -> Tensor:
        return x.mT

    def split(self, x: Tensor, sizes: Sequence[int] | int, axis: int) -> Sequence[Tensor]:
        if isinstance(sizes, int):
            return x.chunk(sizes, axis) if sizes > 1 else [x]
        return x.split(sizes, axis) if len(sizes) > 1 else [x]

    def pad(self, x: Tensor, before: int, after: int) -> Tensor:
        return torch.nn.functional.pad(x, (before, after)) if before or after else x

    def conv(self, layer: Conv, images: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        images, kernel = images.permute(0, 3, 1, 2), kernel.permute(3, 2, 0, 1)
        return torch.conv2d(images, kernel, bias, layer.stride, layer.padding).permute(0, 2, 3, 1)

    def recurrent(
        self,
        layer: Lstm | Gru,
        weights: Sequence[Tensor],
        rows: Tensor,
        state: Sequence[Tensor],
        time_steps: int,
    ) -> tuple[Tensor, Sequence[Tensor]]:
        if len(rows) > cells.MAX_FUSED_POLICIES:
            return cells.unrolled(ops, layer, weights, rows, state, time_steps)
        gates = layer.shapes["kernel"][1]
        shapes = [(gates, layer.inputs), (gates, layer.outputs), (gates,), (gates,)]
        fused, results = torch.lstm if isinstance(layer, Lstm) else torch.gru, []
        for policy, vector in enumerate(cells.for_cudnn(ops, layer, weights)):
            # cuDNN takes them as they are only if they fill one block of memory.
            parts = zip(vector.clone().split(list(map(math.prod, shapes))), shapes, strict=True)
            own = [part.view(shape) for part, shape in parts]
            first = [each[policy, None].contiguous() for each in state]
            sequences = rows[policy].reshape(time_steps, -1, layer.inputs)
            # It has biases, one layer and no dropout; it trains; one direction; time first.
            options = True, 1, 0.0, torch.is_grad_enabled(), False, False
            output, *last = fused(sequences, first if first[1:] else first[0], own, *options)
            results.append([output.reshape(1, -1, layer.outputs), *last])
        output, *last = map(torch.cat, zip(*results, strict=True))
        return output, last

    def gradient(
        self, function: Callable[[Tensor], tuple[Tensor, Tensor]], x: Tensor
    ) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            total, other = function(x := x.detach().requires_grad_())
            return torch.autograd.grad(total.sum(), x)[0], other.detach()


ops: Any = TorchOps()


def sample(distribution: Distribution, *, explore: bool) -> Tensor:
    """A flat action for each row, drawn on the logits' device."""
    parts = []
    for log_probs in distribution.log_probs:
        gumbel_noise = -torch.empty_like(log_probs).exponential_().log() if explore else 0
        parts.append((log_probs + gumbel_noise).argmax(-1, keepdim=True))
    if (mean := distribution.mean) is not None:
        parts.append(
            mean + distribution.log_std.exp() * torch.randn_like(mean) if explore else mean
        )
    return torch.cat(parts, -1)


def _over_last_axis(function: Callable[[Tensor, int], Tensor], x: Tensor) -> Tensor:
    """On the CPU, a softmax over a short last axis is slow."""
    is_slow = x.is_cpu and x.shape[-1] < 16
    return function(x.movedim(-1, 0), 0).movedim(0, -1) if is_slow else function(x, -1)
