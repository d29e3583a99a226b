"""A checkpoint's networks, built for acting on the CPU when they are first needed."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from harness import backends, usercode
from harness.config import Experiment
from harness.config.document import code_references
from harness.envs.layout import EnvLayout
from harness.learning.interfaces import InferenceModel, explain_weight_mismatch
from harness.models.actor import Actor, ZeroCriticInput
from harness.models.size import size_of
from harness.models.stacked_actor import StackedModel
from harness.plan.resources import TrialPlan
from harness.plan.trial import TrialSpec
from harness.rllib import log_filter
from harness.runs.checkpoint import Snapshot
from harness.runs.files import sources
from harness.selfplay.opponents import ActorSource

_SMALL_NETWORK = 10_000_000


class Networks:
    """They can be given one checkpoint after another, which spares TensorFlow its tracing."""

    def __init__(self, experiment: Experiment, layout: EnvLayout, seed: int | None) -> None:
        self._spec = TrialSpec(experiment, layout, TrialPlan(), 0)
        self.rngs = {
            name: np.random.default_rng(None if seed is None else [seed, number])
            for number, name in enumerate(layout.policies)
        }
        self._built: dict[str, tuple[ActorSource, Actor]] = {}

    def actors(self, snapshot: Snapshot) -> dict[str, Actor]:
        for name, spaces in self._spec.layout.policies.items():
            network, actor = self._built.get(name) or (self._build(name, snapshot), None)
            with explain_weight_mismatch(name):
                network.set_weights(snapshot.policies[name]["weights"])
            actor = actor or ZeroCriticInput(
                network.make_actor(self.rngs[name]), spaces.critic_inputs
            )
            self._built[name] = network, actor
        return {name: actor for name, (_, actor) in self._built.items()}

    def in_framework(self, snapshot: Snapshot, policy: str) -> InferenceModel:
        self._check_size(policy, snapshot)
        with self._building():
            model = backends.build_inference_model(self._spec, policy)
        with explain_weight_mismatch(policy):
            model.set_weights(snapshot.policies[policy]["weights"])
        return model

    def _build(self, policy: str, snapshot: Snapshot) -> ActorSource:
        """A built-in dense or recurrent network needs no framework, whose import takes seconds."""
        spec = self._spec
        self._check_size(policy, snapshot)
        is_built_in = spec.has_fast_paths and not spec.experiment.settings_of(policy).model.custom
        if is_built_in and spec.network_of(policy).is_stackable:
            return StackedModel(spec.parameters_of(policy), spec.layout.policies[policy].actions)
        with self._building():
            return backends.build_inference_model(spec, policy)

    def _check_size(self, policy: str, snapshot: Snapshot) -> None:
        """A few edited settings could ask for gigabytes, only to find that nothing fits."""
        if self._spec.experiment.settings_of(policy).model.custom:
            return
        wanted = size_of(self._spec.network_of(policy)).weights
        with explain_weight_mismatch(policy):
            stored = sum(each.size for each in snapshot.policies[policy]["weights"].values())
            if wanted > stored + _SMALL_NETWORK:
                raise ValueError(f"it has {wanted:,} weights, and the checkpoint {stored:,}")

    @contextmanager
    def _building(self) -> Iterator[None]:
        experiment = self._spec.experiment
        with (
            backends.variables(experiment.framework),
            log_filter.hidden(),
            sources.for_models(references_of(experiment)),
            usercode.user_code_errors("The model raised an exception."),
        ):
            yield


def references_of(experiment: Experiment) -> list[str]:
    return [each for _, each in code_references(experiment.model_dump())]
