"""Trained policies, loaded for acting on the CPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from harness import backends, usercode
from harness.config import Experiment
from harness.config.document import is_within, leaves, paths_of
from harness.envs.layout import EnvLayout
from harness.envs.schedule import EnvVariant, evaluation_variant, fixed_args, merged, nested
from harness.envs.serialization import check_compatible, keep_trained_scales, layout_from_json
from harness.envs.vector.env import attended_lists
from harness.envs.vector.episode_stats import Episode
from harness.envs.vector.normalizer import Normalizer, RunningMeanStd
from harness.envs.vector.scripted_policy import Script
from harness.errors import ConfigError
from harness.inference.networks import Networks, references_of
from harness.models.actor import Actor, ExportedModel, RandomActor
from harness.probing.probe import probe_env
from harness.runs import checkpoint
from harness.runs.checkpoint import Snapshot
from harness.runs.files import sources
from harness.runs.reader import Location, open_checkpoint


@dataclass(frozen=True, eq=False)
class LoadedPolicies:
    """Every player is one: a checkpoint, an export, a script, or several of those in one game."""

    experiment: Experiment
    layout: EnvLayout
    """With no central critic, which acting does not need."""
    make_actors: Callable[[], dict[str, Actor]]
    rngs: dict[str, np.random.Generator]
    """What each actor draws from."""
    greedy: frozenset[str]
    """The policies that take their likeliest action."""
    moments: dict[str, RunningMeanStd]
    origin: dict[str, Any] = field(default_factory=dict)
    """Which run, trial and iteration they are from."""
    models: dict[str, ExportedModel] = field(default_factory=dict)
    """A checkpoint's, once the actors have been made."""
    warnings: list[str] = field(default_factory=list)
    training_episodes: list[Episode] = field(default_factory=list)
    """The last ones before the checkpoint."""
    variant: EnvVariant = field(default_factory=EnvVariant)
    """The arguments to evaluate with."""
    worker: tuple[int, int] = (0, 0)
    """The `worker_index` and `num_workers` that the environment is told."""
    name: str = "the policy"
    scripts: dict[str, Script] = field(default_factory=dict)
    """What plays each of the layout's fixed policies. By default, what the settings name."""
    roles: dict[str, str] = field(default_factory=dict)
    """The name under which a policy's rewards are reported, where that is not its own."""

    @property
    def actors(self) -> dict[str, Actor]:
        return self.make_actors()

    @property
    def learners(self) -> list[str]:
        return list(filter(self.experiment.learns, self.layout.policies))

    @property
    def explores(self) -> bool:
        return bool(self.layout.policies) and self.greedy.isdisjoint(self.learners)

    @property
    def changed_args(self) -> dict[str, Any]:
        """The arguments that a stage of the curriculum or `evaluation.args` has changed."""
        plain = dict(leaves(self.experiment.env.args))
        used = fixed_args(self.experiment, self.variant)
        return {k: v for k, v in used.items() if k not in plain or plain[k] != v}

    def exploring(self, explore: bool | None) -> "LoadedPolicies":
        """For an evaluation, in which a frozen opponent samples as it did in training."""
        if explore is None:
            return self
        return replace(self, greedy=frozenset(() if explore else self.learners))

    def at_random(self, seed: int) -> "LoadedPolicies":
        """With a random stand-in for each policy that learns."""
        rng, learns = np.random.default_rng(seed), self.experiment.learns

        def make_actors() -> dict[str, Actor]:
            return {
                name: RandomActor(each.actions, rng) if learns(name) else self.actors[name]
                for name, each in self.layout.policies.items()
            }

        return replace(
            self, make_actors=make_actors, rngs=self.rngs | dict.fromkeys(self.learners, rng)
        )

    def seed_actions(self, seed: int) -> None:
        """With other numbers than an environment would draw from that seed."""
        for index, rng in enumerate(self.rngs.values()):
            rng.bit_generator.state = np.random.PCG64([seed, 2, index]).state

    def detached(self) -> "LoadedPolicies":
        """Without the networks and scripts, for a process that runs no user code."""
        return replace(self, make_actors=dict, models={}, scripts={})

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
    is_lazy: bool = False,
    known: EnvLayout | None = None,
) -> LoadedPolicies:
    """Load a checkpoint's policies.

    `playable` passes `with_env`, and keeps it open while the environment is played.
    Otherwise the environment is not built, and need not exist, if the checkpoint has its spaces.
    With `is_lazy`, the networks are built only when they are first used.
    """
    run, name, stored = open_checkpoint(location, trial, iteration)
    snapshot = checkpoint.read(stored.path)
    experiment = run.experiment_of(name, snapshot.metadata.get("params"), overrides)
    backends.require_for_acting(experiment)
    for setting in experiment.rllib.connectors():
        if "env_runners" in setting:
            raise ConfigError(f"The run used {setting}, which works only in RLlib's own sampler.")
    described, warnings = snapshot.metadata.get("layout"), run.warnings
    is_described = described and not with_env
    if not (is_lazy and is_described):
        usercode.forget_all_but(references_of(experiment))
    stage = min(snapshot.curriculum_stage, experiment.stage_count - 1)
    variant = evaluation_variant(experiment, stage, _assigned_args(experiment, overrides))
    if described and is_described:
        layout = layout_from_json(described)
    else:
        with backends.variables(experiment.framework), ExitStack() as briefly:
            files = sources.in_use(experiment, run.path, overrides)
            warnings += (with_env or briefly).enter_context(files)
            layout = known or probed(experiment, variant, snapshot, warnings)
            # The run's own settings were accepted, and a later refusal does not apply to them.
            if layout.refusals and overrides and not experiment.env.is_lenient:
                raise ConfigError("\n".join(layout.refusals))
    loaded = of_snapshot(experiment, layout, snapshot, Networks(experiment, layout, seed))
    if not is_lazy:
        loaded.make_actors()
    origin = {"run": str(location), "trial": name, "iteration": snapshot.iteration}
    origin["checkpoint"] = str(Path(stored.path).relative_to(run.path))
    return replace(loaded, origin=origin, warnings=warnings, variant=variant)


@contextmanager
def playable(
    location: Location,
    trial: str | None,
    iteration: int | None,
    seed: int,
    overrides: Sequence[str] = (),
    layout: EnvLayout | None = None,
    worker: tuple[int, int] = (0, 0),
) -> Iterator[LoadedPolicies]:
    """A checkpoint's policies, built lazily, whose environment can be played within the block.

    A `layout` that is known already spares the probe.
    """
    with ExitStack() as stack:
        stack.callback(usercode.forget_all_but, ())  # The caller's modules may have the same names.
        lazily = partial(load, location, trial, iteration, seed, is_lazy=True)
        loaded = lazily(overrides=overrides, with_env=stack, known=layout)
        if loaded.experiment.env.is_external:
            raise ConfigError(
                "The run's environment is external. Score it from a client of `harness serve`, or "
                "name one in Python: --set env.source=FILE.py:NAME"
            )
        yield replace(loaded, worker=worker)


def probed(
    experiment: Experiment, variant: EnvVariant, snapshot: Snapshot, warnings: list[str]
) -> EnvLayout:
    """The environment's layout as it is now, with the encoding that was trained."""
    layout = probe_env(experiment, only=variant)
    warnings += layout.refusals + layout.notes + _match_checkpoint(layout, snapshot)
    return layout


def of_snapshot(
    experiment: Experiment, layout: EnvLayout, snapshot: Snapshot, networks: Networks
) -> LoadedPolicies:
    moments = {
        policy: RunningMeanStd.from_arrays(snapshot.policies[policy]["normalizer"]).shared_across(
            attended_lists(experiment, policy, spaces)
        )
        for policy, spaces in layout.policies.items()
        if experiment.env.normalize
    }
    return LoadedPolicies(
        experiment,
        layout.without_critics(),
        cache(partial(networks.actors, snapshot)),
        networks.rngs,
        frozenset(snapshot.greedy),
        moments,
        models=networks.models,
        training_episodes=[Episode(**each) for each in snapshot.metadata["scores"]["recent"]],
    )


def task_of(experiment: Experiment, variant: EnvVariant) -> str:
    """Evaluations with the same one meet the same environment and opponents in an episode."""
    env, pinned = experiment.env, dict(leaves(variant.pinned))
    drawn = {name: each for name, each in env.randomize.items() if name not in pinned}
    others = {n: (b.agents, b.learns, b.fixed) for n, b in experiment.blocks.items()}
    arguments = sorted(fixed_args(experiment, variant).items())
    return repr((env.source, env.wrappers, env.action_mask, arguments, drawn, others))


def models_of(experiment: Experiment) -> list[Any]:
    return [experiment.settings_of(name).model for name in experiment.blocks or [None]]


def _assigned_args(experiment: Experiment, overrides: Sequence[str]) -> dict[str, Any]:
    """The `env.args` that a `--set` names. No stage, draw or `evaluation.args` replaces them."""
    paths, every = paths_of(overrides), leaves(experiment.env.args)
    return merged(*(nested(k, v) for k, v in every if is_within(f"env.args.{k}", paths)))


def _match_checkpoint(layout: EnvLayout, snapshot: Snapshot) -> list[str]:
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
            notes += keep_trained_scales(layout, name, stored, of_actions=True)
            notes += check_compatible(stored, name, layout.policies[name])
    return notes
