"""A stack's arithmetic in PyTorch, with each gradient step a CUDA graph."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from harness.backends.torch import ops
from harness.backends.torch.cuda_graph import GraphedSteps, Step
from harness.backends.torch.tensors import device_name, to_device
from harness.learning.stack.batch import Steps
from harness.learning.stack.learner import Updated
from harness.learning.stack.step import ADAM_STATE, MEANS, MINIBATCH, SQUARES, WEIGHTS, StackStep
from harness.models.size import size_of
from harness.runs.checkpoint import Arrays
from harness.sampling.rollout import Columns


class TorchDevice:
    def __init__(self, step: StackStep, device: torch.device, *, has_graphs: bool) -> None:
        self._step, self._device, self.name = step, device, device_name(device)
        row = size_of(step.parameters.spec).activations * torch.float32.itemsize
        self.graphs = GraphedSteps(row) if has_graphs else None

    @property
    def failure(self) -> str | None:
        return self.graphs.failure if self.graphs else None

    @torch.no_grad()
    def evaluate(self, weights: Arrays, columns: Columns, steps: Steps) -> list[np.ndarray]:
        chosen = {key: each[0] for key, each in self._upload(steps.inputs()).items()}
        batch = self._step.minibatch(Tensor.__getitem__, self._upload(columns), chosen)
        outputs = self._step.evaluate(ops, self._upload(weights) | batch, steps.time_steps)
        return [each.cpu().numpy().reshape(*steps.rows.shape[2:], -1) for each in outputs]

    def update(
        self, state: Arrays, columns: Columns, steps: Steps, on_step: Callable[[], None]
    ) -> Updated:
        tensors, batch = self._upload(state), self._upload(columns)
        minibatches = self._minibatches(steps)

        def step(*chosen: Tensor) -> Tensor:
            inputs = self._step.minibatch(
                Tensor.__getitem__, batch, dict(zip(MINIBATCH, chosen, strict=True))
            )
            *after, stats = self._step.whole_step(ops, tensors | inputs, steps.time_steps)
            for key, values in zip(ADAM_STATE, after, strict=True):
                tensors[key].copy_(values)
            return stats

        def all_steps(step: Step) -> tuple[np.ndarray, np.ndarray]:
            def take(some: Steps) -> np.ndarray:
                stats, own = [], minibatches if len(some) == len(steps) else self._minibatches(some)
                for chosen in zip(*own, strict=True):
                    stats.append(step(*chosen))
                    on_step()
                return torch.stack(stats).sum(0).cpu().numpy()

            return steps.run(take)

        if self.graphs:
            taken = self.graphs.run(
                all_steps, step, minibatches, [[tensors[k]] for k in ADAM_STATE]
            )
        else:
            taken = all_steps(step)
        weights, means, squares = (tensors[key].cpu().numpy() for key in (WEIGHTS, MEANS, SQUARES))
        return Updated(weights, means, squares, *taken)

    def _minibatches(self, steps: Steps) -> list[Tensor]:
        inputs = self._upload(steps.inputs())
        return [inputs[key] for key in MINIBATCH]

    def _upload(self, arrays: Arrays) -> dict[str, Tensor]:
        return {key: to_device(array, self._device) for key, array in arrays.items()}
