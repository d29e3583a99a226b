"""A policy's module, for acting and for export."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns

from harness.backends.torch.actor import TorchActor
from harness.backends.torch.network import Network
from harness.backends.torch.tensors import to_tensors
from harness.errors import ConfigError
from harness.models.actor import Actor
from harness.models.parameters import Parameters
from harness.models.stacked_actor import StackedModel
from harness.plan.trial import TrialSpec
from harness.runs.checkpoint import Arrays


class TorchInferenceModel:
    def __init__(self, module: Any, spec: TrialSpec, policy: str) -> None:
        self.module, self._spaces, self._name = module, spec.layout.policies[policy], policy
        self._stacked, self._is_lenient = None, spec.experiment.env.is_lenient
        is_stackable = isinstance(module, Network) and module.spec.is_stackable
        if is_stackable and spec.has_fast_paths and next(module.parameters()).is_cpu:
            self._stacked = StackedModel(Parameters(module.spec, "torch"), self._spaces.actions)

    def set_weights(self, weights: Arrays) -> None:
        self.module.load_state_dict(to_tensors(weights))
        if self._stacked:
            self._stacked.set_weights(weights)

    def make_actor(self, rng: np.random.Generator) -> Actor:
        if self._stacked:
            return self._stacked.make_actor(rng)
        return TorchActor(self.module, self._spaces, rng, is_lenient=self._is_lenient)

    def to_onnx(self, path: Path) -> None:
        actor = TorchActor(self.module, self._spaces, np.random.default_rng())
        state = [torch.from_numpy(np.stack([part, part])) for part in actor.initial_state]
        example = torch.zeros(2, self._spaces.size), *state
        graph = _OnnxGraph(self.module, actor, self._spaces.critic_inputs).eval()
        if Columns.ACTION_DIST_INPUTS not in graph.outputs(*example):
            raise ConfigError(
                f"The module of policy {self._name} gives actions and no logits, so an export "
                "cannot describe it."
            )
        inputs = ["rows", *(f"state_in_{n}" for n in range(len(state)))]
        outputs = ["logits", *(f"state_out_{n}" for n in range(len(state)))]
        # This is the older, tracing exporter. The newer one needs another package.
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                graph,
                example,
                str(path),
                dynamo=False,
                opset_version=17,
                input_names=inputs,
                output_names=outputs,
                dynamic_axes={name: {0: "agents"} for name in inputs + outputs},
            )


class _OnnxGraph(torch.nn.Module):
    def __init__(self, module: Any, actor: TorchActor, critic_inputs: int) -> None:
        super().__init__()
        self.module, self._actor, self._critic_inputs = module, actor, critic_inputs

    def outputs(self, rows: Any, *state: Any) -> dict[str, Any]:
        global_state = (
            rows.new_zeros((rows.shape[0], self._critic_inputs)) if self._critic_inputs else None
        )
        return self._actor.forward(rows, state, global_state, explore=False)

    def forward(self, rows: Any, *state: Any) -> tuple[Any, ...]:
        outputs = self.outputs(rows, *state)
        after = tree.flatten(outputs[Columns.STATE_OUT]) if state else []
        return outputs[Columns.ACTION_DIST_INPUTS].reshape(rows.shape[0], -1), *after
