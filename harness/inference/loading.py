"""Trained policies, loaded for acting on the CPU."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from harness import backends, usercode
from harness.algorithms.interfaces import InferenceModel, TrialSpec, explain_weight_mismatch
from harness.backends.rllib import log_filter
from harness.config import Experiment
from harness.config.document import code_references, leaves
from harness.envs.schedule import EnvVariant, evaluation_variant, fixed_args, merged, nested
from harness.envs.serialization import check_compatible, layout_from_json
from harness.envs.spec import EnvLayout
from harness.envs.vector.env import attended_lists
from harness.envs.vector.normalizer import Normalizer, RunningMeanStd
from harness.errors import ConfigError
from harness.plan import TrialPlan
from harness.runs import checkpoint, sources
from harness.runs.data_paths import missing_data_named
from harness.runs.reader import Location, open_checkpoint
from harness.sampling.actor import Actor, ZeroCriticInput
from harness.sampling.probe import probe_env
from harness.spaces.structure import enclosing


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
    variant: EnvVariant = field(default_factory=EnvVariant)
    """The arguments to evaluate with."""
    changed_args: dict[str, Any] = field(default_factory=dict)
    """Those of them that a stage of the curriculum or `evaluation.args` has changed."""

    def require_own_env(self) -> None:
        if self.experiment.env.is_external:
            raise ConfigError(
                "The run's environment is external. Score it from a client of `harness serve`, or "
                "name one in Python: --set env.source=FILE.py:NAME"
            )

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
    stage = min(snapshot.curriculum_stage, experiment.stage_count - 1)
    variant = evaluation_variant(experiment, stage, _assigned_args(experiment, overrides))
    with backends.variables(experiment.framework), log_filter.hidden(), ExitStack() as briefly:
        (with_env or briefly).enter_context(sources.in_use(references))
        if described and not with_env:
            layout = layout_from_json(described)
        else:
            with missing_data_named(run.plan.get("data", {}), experiment) as missing:
                layout = probe_env(experiment, only=variant)
            warnings += (
                missing
                + sources.warnings(run.path)
                + layout.refusals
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
            actors[policy] = ZeroCriticInput(networks[policy].make_actor(rng), spaces.critic_inputs)
    origin = {"run": str(location), "trial": name, "iteration": snapshot.iteration}
    origin["checkpoint"] = str(Path(stored.path).relative_to(run.path))
    learning = [policy for policy in layout.policies if experiment.settings_of(policy).trainable]
    plain = dict(leaves(experiment.env.args))
    return LoadedPolicies(
        experiment,
        layout.without_critics(),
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
            if not experiment.evaluation.args
        ],
        variant,
        {
            k: v
            for k, v in fixed_args(experiment, variant).items()
            if k not in plain or plain[k] != v
        },
    )


def _assigned_args(experiment: Experiment, overrides: Sequence[str]) -> dict[str, Any]:
    """The `env.args` that a `--set` names. No stage, draw or `evaluation.args` replaces them."""
    paths = [each.partition("=")[0].strip() for each in overrides]
    assigned = (
        nested(name, value)
        for name, value in leaves(experiment.env.args)
        if any(f"env.args.{name}.".startswith(f"{path}.") for path in paths)
    )
    return merged(*assigned)


def _match_checkpoint(layout: EnvLayout, snapshot: checkpoint.Snapshot) -> list[str]:
    """Check the environment's layout against the one that was trained on."""
    notes = []
    for name, policy in layout.policies.items():
        if name not in snapshot.policies:
            raise ConfigError(f"The environment now needs a policy {name}, and none was trained.")
        if stored := snapshot.metadata.get("layout", {}).get("policies", {}).get(name):
            masked = policy.masked is not False and stored["masked"]
            layout.change(name, critic_inputs=stored["critic_inputs"], masked=masked)
            if set(policy.agent_ids) <= set(ids := stored["agent_ids"]):
                layout.change(name, agent_ids=tuple(ids))  # A part of the team may play.
            if stored["common_scale"]:  # Other agents would give other enclosing bounds.
                trained = layout_from_json(snapshot.metadata["layout"]).policies[name]
                if enclosing(trained.observations.space, policy.observations.space) is not None:
                    layout.change(name, observations=trained.observations, frames=trained.frames)
            notes += check_compatible(stored, name, layout.policies[name])
    return notes
