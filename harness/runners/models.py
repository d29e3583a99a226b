"""A rollout worker's copies of the policies."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from harness.learning.interfaces import Backend, InferenceModel
from harness.models.actor import Actor
from harness.models.stacked_actor import StackedModel
from harness.plan.trial import TrialSpec
from harness.runners.gpu_acting import ModelOnGpu
from harness.runs.checkpoint import Arrays
from harness.selfplay.opponents import ActorSource


class WorkerModels:
    def __init__(
        self, spec: TrialSpec, backend: Backend, in_framework: Mapping[str, InferenceModel]
    ) -> None:
        self._spec, self._backend = spec, backend
        self._stacks = {names: self._stacked(*names) for names in spec.paths.stacks}
        found: dict[str, ActorSource] = dict(in_framework)
        for names, model in self._stacks.items():
            found |= {name: model.member(index) for index, name in enumerate(names)}
        self.failures: set[str] = set()
        """The fast paths that the worker has given up, each with the cause."""
        for name in spec.paths.acting_on_gpu:
            build = partial(backend.build_inference_model, spec, name, on_gpu=True)
            found[name] = ModelOnGpu(found[name], build, partial(self._give_up_gpu, name))
        self._models = {name: found[name] for name in spec.layout.policies}

    def __getitem__(self, policy: str) -> ActorSource:
        return self._models[policy]

    def set_weights(self, weights: Mapping[str, Arrays]) -> None:
        for name, arrays in weights.items():
            self._models[name].set_weights(arrays)

    def actors(self, rng: np.random.Generator) -> dict[str, Actor]:
        return {name: model.make_actor(rng) for name, model in self._models.items()}

    def actors_by_group(self, rng: np.random.Generator) -> dict[str, Actor]:
        """Policies that act as one have one actor, under the first one's name."""
        models = dict(self._models)
        for names in self._spec.paths.acting_together:
            models[names[0]] = self._stacks[names]
            for name in names[1:]:
                del models[name]
        return {name: model.make_actor(rng) for name, model in models.items()}

    def build_another(self, policy: str) -> ActorSource:
        """On the CPU, for other weights."""
        if policy in self._spec.paths.stacked:
            return self._stacked(policy)
        return self._backend.build_inference_model(self._spec, policy)

    def on_gpu(self) -> dict[str, ModelOnGpu]:
        return {name: each for name, each in self._models.items() if isinstance(each, ModelOnGpu)}

    def _give_up_gpu(self, policy: str, cause: str) -> None:
        self.failures.add(f"acting on the GPU for policy {policy}, as {cause}")

    def _stacked(self, *names: str) -> StackedModel:
        actions = self._spec.layout.policies[names[0]].actions
        return StackedModel(self._spec.parameters_of(names[0]), actions, len(names))
