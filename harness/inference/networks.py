"""A checkpoint's networks, built for acting on the CPU when they are first needed."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from harness import backends, usercode
from harness.config import Experiment
from harness.config.document import code_references
from harness.envs.layout import EnvLayout
from harness.models import migrate
from harness.models.acting import BuiltInModel
from harness.models.actor import Actor, ExportedModel, ZeroCriticInput, explain_weight_mismatch
from harness.plan.resources import TrialPlan
from harness.plan.trial import TrialSpec
from harness.rllib import log_filter
from harness.runs.checkpoint import Arrays, Snapshot
from harness.runs.files import sources

_SMALL_NETWORK = 10_000_000


class Networks:
    """They take one checkpoint after another, so that each is built only once."""

    def __init__(self, experiment: Experiment, layout: EnvLayout, seed: int | None) -> None:
        self._spec = TrialSpec(experiment, layout, TrialPlan(), 0)
        self.rngs = {
            name: np.random.default_rng(None if seed is None else [seed, number])
            for number, name in enumerate(layout.policies)
        }
        self.models: dict[str, ExportedModel] = {}
        self._actors: dict[str, Actor] = {}

    def actors(self, snapshot: Snapshot) -> dict[str, Actor]:
        for name, spaces in self._spec.layout.policies.items():
            weights = snapshot.policies[name]["weights"]
            if name not in self.models:
                self.models[name] = self._build(name, weights)
            model = self.models[name]
            with explain_weight_mismatch(name):
                network = model.spec if isinstance(model, BuiltInModel) else None
                model.set_weights(migrate.converted(network, {"weights": weights})["weights"])
            if name not in self._actors:
                actor = model.make_actor(self.rngs[name])
                self._actors[name] = ZeroCriticInput(actor, spaces.critic_inputs)
        return dict(self._actors)

    def _build(self, policy: str, weights: Arrays) -> ExportedModel:
        spec = self._spec
        if spec.experiment.settings_of(policy).model.custom:
            with self._building():
                return backends.backend_of(spec).build_custom_model(spec, policy)
        # A few edited settings could ask for gigabytes, only to find that nothing fits.
        network, stored = spec.network_of(policy), sum(each.size for each in weights.values())
        with explain_weight_mismatch(policy):
            if (wanted := network.weight_count) > stored + _SMALL_NETWORK:
                raise ValueError(f"it has {wanted:,} weights, and the checkpoint {stored:,}")
        return BuiltInModel(network)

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
