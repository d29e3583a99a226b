"""APPO's target network: the module's own if it implements TargetNetworkAPI, or else a copy."""

import copy
from typing import Any

from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import TargetNetworkAPI
from ray.rllib.core.rl_module.apis.target_network_api import TARGET_NETWORK_ACTION_DIST_INPUTS
from torch import Tensor, nn

from harness.backends.torch.module import without_dropout
from harness.backends.torch.network import Network


class TargetNetwork:
    def __init__(self, module: Any) -> None:
        self._module = module
        if isinstance(module, TargetNetworkAPI):
            module.make_target_networks()
            self._pairs = module.get_target_network_pairs()
        else:
            self._pairs = [(module, copy.deepcopy(module).requires_grad_(False))]
        self.layers = nn.ModuleList(target for _, target in self._pairs)
        for layer in self.layers.modules():
            if isinstance(layer, nn.RNNBase):
                # A copy's weights are scattered, and cuDNN would gather them at every call.
                layer.flatten_parameters()

    def logits(self, batch: dict[str, Any]) -> Tensor:
        if isinstance(self._module, TargetNetworkAPI):
            return self._module.forward_target(batch)[TARGET_NETWORK_ACTION_DIST_INPUTS]
        (target,) = self.layers
        if isinstance(target, Network):
            return target.compute_logits(batch)
        with without_dropout(target):
            return target.forward_train(batch)[Columns.ACTION_DIST_INPUTS]

    def update(self, tau: float) -> None:
        for trained, target in self._pairs:
            targets = target.state_dict()
            for key, value in trained.state_dict().items():
                mixes = tau < 1 and value.is_floating_point()
                targets[key].copy_(targets[key].lerp(value, tau) if mixes else value)
