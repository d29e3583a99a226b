"""Trained policies, loaded for acting on the CPU."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from harness import backends, usercode
from harness.algorithms.interfaces import InferenceModel, TrialSpec, explain_weight_mismatch
from harness.config import Experiment
from harness.config.document import code_references
from harness.envs.serialization import check_compatible, layout_from_json
from harness.envs.spec import EnvLayout
from harness.envs.vector.env import attended_lists
from harness.envs.vector.global_state import GLOBAL_STATE
from harness.envs.vector.normalizer import Normalizer, RunningMeanStd
from harness.errors import ConfigError
from harness.plan import TrialPlan
from harness.runs import checkpoint, sources
from harness.runs.data_paths import missing_data_named
from harness.runs.reader import Location, open_checkpoint
from harness.sampling.actor import Actor, ActorOutput, Extras
from harness.sampling.probe import probe_env


@dataclass(frozen=True)
class LoadedPolicies:
    experiment: Experiment
    layout: EnvLayout
    """With no central critic, which acting does not need."""
    actors: dict[str, Actor]
    moments: dict[str, RunningMeanStd]
    origin: dict[str, Any]
    """Which run, trial and iteration they are from."""
    networks: dict[str, InferenceModel] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    training_scores: list[float] = field(default_factory=list)
    """The scores of the last training episodes before the checkpoint."""

    def normalizers(self) -> dict[str, Normalizer]:
        normalizers = {}
        for name, moments in self.moments.items():
            normalizers[name] = Normalizer(len(moments.mean), learning=False)
            normalizers[name].shared = moments
        return normalizers


def load(
    location: Location,
    trial: str | None,
    iteration: int | None,
    seed: int | None,
    *,
    overrides: Sequence[str] = (),
    with_env: ExitStack | None = None,
) -> LoadedPolicies:
    """Load a checkpoint's policies.

    A caller that will play the environment passes `with_env`, and keeps it open meanwhile.
    Otherwise the environment is not built, and need not exist, if the checkpoint has its spaces.
    """
    run, name, stored = open_checkpoint(location, trial, iteration)
    snapshot = checkpoint.read(stored.path)
    experiment = run.experiment_of(name, snapshot.metadata.get("params"), overrides)
    backends.require(experiment.framework)
    for setting in experiment.rllib.connectors():
        if "env_runners" in setting:
            raise ConfigError(f"The run used {setting}, which works only in RLlib's own sampler.")
    references = [each for _, each in code_references(experiment.model_dump())]
    usercode.forget_all_but(references)
    described, warnings = snapshot.metadata.get("layout"), run.warnings
    with backends.variables(experiment.framework), ExitStack() as briefly:
        (with_env or briefly).enter_context(sources.in_use(references))
        if described and not with_env:
            layout = layout_from_json(described)
        else:
            with missing_data_named(run.plan.get("data", {}), experiment) as missing:
                layout = probe_env(experiment)
            warnings += (
                missing
                + sources.warnings(run.path)
                + layout.notes
                + _match_checkpoint(layout, snapshot)
            )
        spec, networks, actors = (
            TrialSpec(experiment, layout, TrialPlan(), 0),
            {},
            dict[str, Actor](),
        )
        for number, (policy, spaces) in enumerate(layout.policies.items()):
            with usercode.user_code_errors("The model raised an exception."):
                networks[policy] = backends.build_inference_model(spec, policy)
            with explain_weight_mismatch(policy):
                networks[policy].set_weights(snapshot.policies[policy]["weights"])
            rng = np.random.default_rng(None if seed is None else [seed, number])
            actors[policy] = _ZeroCriticInput(
                networks[policy].make_actor(rng), spaces.critic_inputs
            )
    origin = {"run": str(location), "trial": name, "iteration": snapshot.iteration}
    origin["checkpoint"] = str(Path(stored.path).relative_to(run.path))
    learning = [policy for policy in layout.policies if experiment.settings_of(policy).trainable]
    without_critics = {n: replace(policy, critic_inputs=0) for n, policy in layout.policies.items()}
    return LoadedPolicies(
        experiment,
        replace(layout, policies=without_critics, state=None),
        actors,
        {
            policy: RunningMeanStd.from_arrays(
                snapshot.policies[policy]["normalizer"]
            ).shared_across(attended_lists(experiment, policy, spaces))
            for policy, spaces in layout.policies.items()
            if experiment.env.normalize
        },
        origin,
        networks,
        warnings,
        [
            sum(episode["returns"].get(policy, 0.0) for policy in learning)
            for episode in snapshot.metadata["scores"]["recent"]
        ],
    )


def _match_checkpoint(layout: EnvLayout, snapshot: checkpoint.Snapshot) -> list[str]:
    """Check the environment's layout against the one that was trained on."""
    notes = []
    for name, policy in layout.policies.items():
        if name not in snapshot.policies:
            raise ConfigError(f"The environment now needs a policy {name}, and none was trained.")
        if stored := snapshot.metadata.get("layout", {}).get("policies", {}).get(name):
            masked = stored["masked"] is not False and policy.masked
            layout.change(name, critic_inputs=stored["critic_inputs"], masked=masked)
            if set(policy.agent_ids) <= set(ids := stored.get("agent_ids", ())):
                layout.change(name, agent_ids=tuple(ids))  # A part of the team may play.
            notes += check_compatible(stored, name, layout.policies[name])
    return notes


class _ZeroCriticInput:
    """Feeds zeros to a central critic, whose input only training has, and no action depends on."""

    def __init__(self, actor: Actor, size: int) -> None:
        self._actor, self._size, self.initial_state = actor, size, actor.initial_state

    def act(
        self, rows: np.ndarray, state: Sequence[np.ndarray], explore: bool, extras: Extras
    ) -> ActorOutput:
        if self._size:
            extras = {**extras, GLOBAL_STATE: np.zeros((len(rows), self._size), np.float32)}
        return self._actor.act(rows, state, explore, extras)
