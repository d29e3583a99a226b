"""A rollout worker's copies of the policies."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

import numpy as np

from harness.errors import FastPathError
from harness.models.acting import BuiltInModel
from harness.models.actor import ActingModel, Actor
from harness.models.ops import Device
from harness.plan.trial import TrialSpec
from harness.runners.gpu_acting import ModelOnGpu
from harness.runs.checkpoint import Arrays
from harness.sampling.sampler import Sampler


class Backend(Protocol):
    """What a worker may need of a framework. Each one's backend.py has these functions."""

    def seed(self, seed: int) -> None: ...

    def acting(self) -> AbstractContextManager[None]:
        """A context for the forward passes of sampling."""

    def device(self, spec: TrialSpec, on_gpu: bool) -> Device: ...

    def build_custom_model(
        self, spec: TrialSpec, policy: str, on_gpu: bool = False
    ) -> ActingModel: ...

    def tensor_sampler(self, spec: TrialSpec, *arguments: Any) -> Sampler:
        """Only PyTorch has one: see TensorSampler."""


class WorkerModels:
    def __init__(
        self, spec: TrialSpec, backend: Backend | None, in_framework: Mapping[str, ActingModel]
    ) -> None:
        self._spec, self._backend = spec, backend
        self._stacks = {
            names: BuiltInModel(spec.network_of(names[0]), len(names))
            for names in spec.paths.acting_together
        }
        found = dict(in_framework)
        # RLlib's copies of the built-in network get the weights too, for callbacks to use.
        hosted = [] if spec.plan.sampler == "rllib" else list(in_framework)
        self._for_rllib = {name: found.pop(name) for name in hosted if not self._is_custom(name)}
        for names, model in self._stacks.items():
            found |= {name: model.member(index) for index, name in enumerate(names)}
        self._models = {n: found.get(n) or self.build_another(n) for n in spec.layout.policies}
        self.failures: set[str] = set()
        """The fast paths that the worker has given up, each with the cause."""
        for name in spec.paths.acting_on_gpu:
            build, report = partial(self._build_on_gpu, name), partial(self._give_up_gpu, name)
            self._models[name] = ModelOnGpu(self._models[name], build, report)

    def __getitem__(self, policy: str) -> ActingModel:
        return self._models[policy]

    def set_weights(self, weights: Mapping[str, Arrays]) -> None:
        for name, model in (*self._models.items(), *self._for_rllib.items()):
            model.set_weights(weights[name])

    def actors(self, rng: np.random.Generator) -> dict[str, Actor]:
        return {name: model.make_actor(rng) for name, model in self._models.items()}

    def actors_by_group(self, rng: np.random.Generator) -> dict[str, Actor]:
        """Policies that act as one have one actor, under the first one's name."""
        others = {name for names in self._stacks for name in names[1:]}
        models = self._models | {names[0]: model for names, model in self._stacks.items()}
        return {name: model.make_actor(rng) for name, model in models.items() if name not in others}

    def build_another(self, policy: str) -> ActingModel:
        """On the CPU, for other weights."""
        if self._backend and self._is_custom(policy):
            return self._backend.build_custom_model(self._spec, policy)
        return BuiltInModel(self._spec.network_of(policy))

    def on_gpu(self) -> dict[str, ModelOnGpu]:
        return {name: each for name, each in self._models.items() if isinstance(each, ModelOnGpu)}

    def _build_on_gpu(self, policy: str) -> ActingModel:
        assert self._backend
        device = self._backend.device(self._spec, on_gpu=True)
        if device.name == "cpu":  # TensorFlow would use the CPU in silence.
            raise FastPathError("the framework sees no GPU in that process")
        if self._is_custom(policy):
            return self._backend.build_custom_model(self._spec, policy, on_gpu=True)
        return BuiltInModel(self._spec.network_of(policy), device=device)

    def _give_up_gpu(self, policy: str, cause: str) -> None:
        self.failures.add(f"acting on the GPU for policy {policy}, as {cause}")

    def _is_custom(self, policy: str) -> bool:
        return bool(self._spec.experiment.settings_of(policy).model.custom)
