"""Builds a policy's RLModule, ours or the user's, with all that the algorithm asks of it."""

import copy
from typing import Any

import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import TargetNetworkAPI, ValueFunctionAPI
from ray.rllib.core.rl_module.apis.target_network_api import TARGET_NETWORK_ACTION_DIST_INPUTS
from ray.rllib.core.rl_module.torch import TorchRLModule

from harness import usercode
from harness.algorithms.interfaces import TrialSpec
from harness.backends.torch.distribution import FlatDistribution
from harness.backends.torch.network import Network
from harness.errors import TrialError
from harness.spaces.masks import MASK, MASKED_LOGIT

SELF = "harness_policy"
"""The key in `model_config` that says which policy of which job a module is."""


class _CopyAsTarget(TargetNetworkAPI):
    """Gives APPO a target network for a module that has none: a copy of the whole module."""

    def make_target_networks(self: Any) -> None:
        # In a list it is no submodule, and so stays out of the optimiser and the weights.
        self._targets = [copy.deepcopy(self).requires_grad_(False)]
        for layer in self._targets[0].modules():
            if isinstance(layer, torch.nn.RNNBase):
                # A copy's weights are scattered, and cuDNN would gather them at every call.
                layer.flatten_parameters()

    def get_target_network_pairs(self: Any) -> Any:
        return [(self, self._targets[0])]

    def forward_target(self: Any, batch: dict[str, Any]) -> dict[str, Any]:
        logits = self._targets[0].forward_train(batch)[Columns.ACTION_DIST_INPUTS]
        return {TARGET_NETWORK_ACTION_DIST_INPUTS: logits}


def _masking(base: Any) -> type:
    """Applies the mask for the loss. An actor applies it itself."""

    def applied(method: str, key: str) -> Any:
        def forward(self: Any, batch: dict[str, Any], **others: Any) -> dict[str, Any]:
            outputs: dict[str, Any] = getattr(base, method)(self, batch, **others)
            if MASK in batch:
                outputs[key] = outputs[key].where(batch[MASK], MASKED_LOGIT)
            return outputs

        return forward

    keys = {
        "forward_train": Columns.ACTION_DIST_INPUTS,
        "forward_target": TARGET_NETWORK_ACTION_DIST_INPUTS,
    }
    methods = {name: applied(name, key) for name, key in keys.items() if hasattr(base, name)}
    return type(base.__name__, (base,), methods)


def module_arguments(spec: TrialSpec, policy: str) -> dict[str, Any]:
    layout, model = spec.layout.policies[policy], spec.experiment.settings_of(policy).model
    config = model.model_dump(mode="json") | model.custom_model_config | {SELF: (spec, policy)}
    return {
        "observation_space": layout.flat_space,
        "action_space": layout.actions.flat_space,
        "model_config": config,
    }


class AnyModule(TorchRLModule, ValueFunctionAPI, TargetNetworkAPI):
    """What RLlib is told to build. It is never instantiated: it returns the policy's own class,
    loaded by path in each process, since a remote runner could not unpickle the user's."""

    def __new__(cls, **arguments: Any) -> Any:
        spec: TrialSpec
        spec, name = arguments["model_config"][SELF]
        layout, model = spec.layout.policies[name], spec.experiment.settings_of(name).model
        kind = usercode.load(model.custom, "model.custom") if model.custom else Network
        if not issubclass(kind, ValueFunctionAPI):
            raise TrialError(f"model.custom: {kind.__name__} must implement ValueFunctionAPI.")
        if spec.experiment.algorithm == "APPO" and not issubclass(kind, TargetNetworkAPI):
            kind = type(kind.__name__, (kind, _CopyAsTarget), {})
        if layout.masked:
            kind = _masking(kind)
        # Runners estimate values too, so none may have a module stripped for inference.
        arguments["inference_only"] = False
        try:
            module = kind(**arguments) if model.custom else kind(layout, model, **arguments)
        except AttributeError as error:
            # RLlib takes this class of error for an outdated constructor, and hides it.
            raise RuntimeError from error
        if module.action_dist_cls is None:
            module.action_dist_cls = FlatDistribution.of(layout.actions)
        return module
