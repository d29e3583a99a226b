"""PyTorch's implementation of Ops."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

exp, log, sqrt, tanh, sigmoid = torch.exp, torch.log, torch.sqrt, torch.tanh, torch.sigmoid
relu, elu, minimum, clip = torch.relu, torch.nn.functional.elu, torch.minimum, torch.clamp
reshape, concat = torch.reshape, torch.cat


def log_softmax(x: Tensor) -> Tensor:
    return x.log_softmax(-1)


def greater(x: Tensor, limit: float) -> Tensor:
    return (x > limit).float()


def one_hot(x: Tensor, size: int) -> Tensor:
    return (x == torch.arange(size, device=x.device)).float()


def sum(x: Tensor, axis: int) -> Tensor:
    return x.sum(axis, keepdim=True)


def matmul(a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
    return a.bmm(b.mT if transpose_b else b)


def split(x: Tensor, sizes: Sequence[int] | int, axis: int) -> Sequence[Tensor]:
    return x.chunk(sizes, axis) if isinstance(sizes, int) else x.split(sizes, axis)


def gradient(
    function: Callable[[Tensor], tuple[Tensor, Tensor]], x: Tensor
) -> tuple[Tensor, Tensor]:
    total, other = function(x := x.detach().requires_grad_())
    return torch.autograd.grad(total.sum(), x)[0], other.detach()
