"""A policy's module with no algorithm around it, on the CPU."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns

from harness.algorithms.interfaces import TrialSpec
from harness.backends.torch.actor import Actor
from harness.backends.torch.learner import tensors
from harness.backends.torch.module import AnyModule, module_arguments
from harness.errors import ConfigError
from harness.models.numpy_mlp import NumpyMlpActor, is_dense
from harness.runs.checkpoint import Arrays
from harness.sampling import actor


class Standalone:
    def __init__(self, spec: TrialSpec, policy: str, rng: np.random.Generator) -> None:
        self._layout, self._rng, self._name = spec.layout.policies[policy], rng, policy
        self._settings = spec.experiment.settings_of(policy).model
        self._module: Any = AnyModule(**module_arguments(spec, policy))

    def load(self, weights: Arrays) -> None:
        self._module.load_state_dict(tensors(weights))

    def actor(self) -> actor.Actor:
        if not is_dense(self._settings, self._layout):
            return Actor(self._module, self._layout, self._rng)
        actor = NumpyMlpActor(self._settings, self._layout, self._rng)
        actor.weights = self._module.dense_weights()
        return actor

    def to_onnx(self, path: Path) -> None:
        actor = Actor(self._module, self._layout, self._rng)
        state = [torch.from_numpy(np.stack([part, part])) for part in actor.initial_state]
        example = torch.zeros(2, self._layout.size), *state
        graph = _Graph(self._module, actor, self._layout.critic_inputs).eval()
        if Columns.ACTION_DIST_INPUTS not in graph.outputs(*example):
            raise ConfigError(
                f"The module of policy {self._name} gives actions and no logits, so an export "
                "cannot describe it."
            )
        inputs = ["rows", *(f"state_in_{n}" for n in range(len(state)))]
        outputs = ["logits", *(f"state_out_{n}" for n in range(len(state)))]
        # The tracing exporter: the newer one needs another package.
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


class _Graph(torch.nn.Module):
    def __init__(self, module: Any, actor: Actor, critic_inputs: int) -> None:
        super().__init__()
        self.module, self._actor, self._critic_inputs = module, actor, critic_inputs

    def outputs(self, rows: Any, *state: Any) -> dict[str, Any]:
        view = rows.new_zeros((rows.shape[0], self._critic_inputs)) if self._critic_inputs else None
        return self._actor.run(rows, state, view, explore=False)[1]

    def forward(self, rows: Any, *state: Any) -> tuple[Any, ...]:
        outputs = self.outputs(rows, *state)
        after = tree.flatten(outputs[Columns.STATE_OUT]) if state else []
        return outputs[Columns.ACTION_DIST_INPUTS].reshape(rows.shape[0], -1), *after
