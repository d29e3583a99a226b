"""The built-in network as an RLModule, for callbacks, connectors and RLlib's sampler."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor

from harness.backends.torch.ops import ops
from harness.envs.vector.global_state import GLOBAL_STATE
from harness.models.network import ForwardPass, Lengths
from harness.models.spec import NetworkSpec


class BuiltInModule(TorchRLModule, ValueFunctionAPI):
    precision = "float32"

    def __init__(self, spec: NetworkSpec, rng: np.random.Generator, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.spec = spec
        for key, array in spec.initial_weights(rng).items():
            self.register_parameter(key, torch.nn.Parameter(torch.tensor(array)))

    def get_initial_state(self) -> dict[str, Any]:
        """RLlib flattens it in the order of its keys, which must be that of `state_keys`."""
        zeros = np.zeros(self.spec.state_size, np.float32)
        return {str(index): zeros for index in range(len(self.spec.state_keys))}

    def compute_values(self, batch: dict[str, Any], embeddings: Any = None) -> Tensor:
        if embeddings is None:
            forward, as_in_batch = self._pass(batch)
            embeddings = as_in_batch(forward.values())
        return embeddings[..., 0]

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        forward, as_in_batch = self._pass(batch)
        outputs = {Columns.ACTION_DIST_INPUTS: as_in_batch(forward.logits())}
        if torch.is_grad_enabled():
            outputs[Columns.EMBEDDINGS] = as_in_batch(forward.values())
        if state := forward.state_after().values():
            outputs[Columns.STATE_OUT] = {str(index): each[0] for index, each in enumerate(state)}
        return outputs

    def _pass(self, batch: dict[str, Any]) -> tuple[ForwardPass, Callable[[Tensor], Tensor]]:
        """RLlib's sequences come first and then time, and the network's the other way round."""
        spec, obs = self.spec, batch[Columns.OBS]
        leading = obs.shape[: obs.dim() - len(self.observation_space.shape)]
        count, steps = leading if spec.state_size else (leading.numel(), 1)
        inputs = {
            key: batch[key].reshape(count, steps, -1).transpose(0, 1).reshape(1, steps * count, -1)
            for key in batch.keys() & {Columns.OBS, GLOBAL_STATE}
        }
        for index, key in enumerate(spec.state_keys):
            inputs[key] = batch[Columns.STATE_IN][str(index)][None]

        def as_in_batch(rows: Tensor) -> Tensor:
            return rows.reshape(steps, count, -1).transpose(0, 1).reshape(*leading, -1)

        weights = {k: v.reshape(1, *spec.matrix_shapes[k]) for k, v in self.named_parameters()}
        return ForwardPass(ops, spec, weights, inputs, Lengths(steps), self.precision), as_in_batch
