"""PyTorch's fused Adam, through its function rather than its class.

The class imports the compiler, which takes seconds, and its hooks take a fifth of a small step.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

_STATE_KEYS = ("step", "exp_avg", "exp_avg_sq")


class Adam:
    lr: float

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self.load({})

    @torch.no_grad()
    def step(self) -> None:
        """Move the parameters that have a gradient, and clear it."""
        rows = [(p, p.grad, *state) for p, state in self._states if p.grad is not None]
        parameters, gradients, steps, means, squares = map(list, zip(*rows, strict=True))
        adam(
            parameters,
            gradients,
            means,
            squares,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self.lr,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )
        for parameter in parameters:
            parameter.grad = None

    def state(self) -> dict[str, Tensor]:
        return {
            f"{index}.{part}": tensor
            for index, (_, state) in enumerate(self._states)
            for part, tensor in zip(_STATE_KEYS, state, strict=True)
        }

    def by_kind(self) -> list[Sequence[Tensor]]:
        """The weights, the counts of steps, the first moments and the second."""
        return [self._parameters, *zip(*(state for _, state in self._states), strict=True)]

    def load(self, stored: dict[str, Tensor]) -> None:
        """A parameter that has never had a gradient may be missing, and starts afresh."""
        self._states = [
            (p, (torch.zeros((), device=p.device), torch.zeros_like(p), torch.zeros_like(p)))
            for p in self._parameters
        ]
        ours = self.state()
        for name, tensor in stored.items():
            if name not in ours or ours[name].shape != tensor.shape:
                raise ValueError(f"the optimiser's {name} fits no parameter")
            ours[name].copy_(tensor)
