"""Builds a policy's RLModule, ours or the user's, and sets the mode that it learns in."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from gymnasium.spaces import Box
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from torch import nn
from torch.overrides import TorchFunctionMode

from harness import usercode
from harness.backends.torch.built_in import BuiltInModule
from harness.backends.torch.distribution import FlatDistribution
from harness.backends.torch.raw_module import RawModule
from harness.errors import TrialError
from harness.models.spec import NetworkSpec
from harness.plan.trial import TrialSpec
from harness.runs.files import sources

_DROPOUT = nn.modules.dropout._DropoutNd


def build_module(spec: TrialSpec, policy: str, observation_space: Box | None = None) -> Any:
    """`observation_space` is what the user's connectors give, if there are any."""
    spaces, model = spec.layout.policies[policy], spec.experiment.settings_of(policy).model
    observation_space = observation_space or spaces.flat_space
    settings = model.model_dump(mode="json")
    settings["custom_model_config"] = sources.arguments(model.custom_model_config)
    arguments: dict[str, Any] = {
        "observation_space": observation_space,
        "action_space": spaces.actions.flat_space,
        "inference_only": False,
        "model_config": settings
        | {"use_lstm": model.rnn == "lstm"}  # As a module that was written for RLlib expects.
        | settings["custom_model_config"],
        "catalog_class": None,
    }
    if model.custom:
        custom_class = usercode.load(model.custom, "model.custom")
        if not issubclass(custom_class, ValueFunctionAPI):
            raise TrialError(
                f"model.custom: {custom_class.__name__} must implement ValueFunctionAPI."
            )
        if model.is_raw:
            own = {
                "observation_space": spaces.observations.space,
                "action_space": spaces.actions.space,
                "model_config": asdict(DefaultModelConfig()) | arguments["model_config"],
            }
            module = RawModule(custom_class(**arguments | own), spaces, **arguments)
        else:
            module = custom_class(**arguments)
    else:
        network = NetworkSpec.of(spaces, model, math.prod(observation_space.shape))
        module = BuiltInModule(network, spec.initial_weights_rng(policy), **arguments)
    if module.action_dist_cls is None:
        module.action_dist_cls = FlatDistribution.get_partial_dist_cls(
            space=spaces.actions.flat_space, codec=spaces.actions
        )
    return module


def has_recurrent_dropout(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.RNNBase) and layer.dropout for layer in module.modules())


class DropoutWatcher(TorchFunctionMode):
    """Notices a call of one of torch.nn.functional's dropouts, which the layers make too."""

    has_seen_dropout = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "dropout" in getattr(func, "__name__", "") and kwargs.get("p"):
            self.has_seen_dropout = True
        return func(*args, **kwargs)


@contextmanager
def without_dropout(module: nn.Module, *, update_statistics: bool = False) -> Iterator[None]:
    """Run a module as the actor does: no dropout, and BatchNorm with its running statistics.

    Otherwise the loss would take the difference for a change in the policy. With
    `update_statistics`, layers such as BatchNorm do learn from their inputs.
    """
    module.train(update_statistics)
    recurrent = {}
    for layer in module.modules():
        if isinstance(layer, _DROPOUT):
            layer.eval()
        elif isinstance(layer, nn.RNNBase):
            # cuDNN computes an RNN's gradient only in training mode.
            recurrent[layer], layer.dropout = layer.dropout, 0.0
            layer.train()
    frozen = [module, *([module.module] if isinstance(module, RawModule) else [])]
    for each in frozen:
        each.train = lambda mode=True: module  # RLlib's forward_train would call it.
    try:
        yield
    finally:
        for each in frozen:
            del each.train
        for layer, rate in recurrent.items():
            layer.dropout = rate
