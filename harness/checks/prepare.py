"""Everything that can be checked before training starts."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from harness import backends, environ, processes, usercode
from harness.checks import code as code_checks
from harness.checks import copies, self_play, tracking
from harness.checks import models as model_check
from harness.checks.slow_check import report_if_slow
from harness.checks.warm_start import WarmStart
from harness.cluster import remote
from harness.config import Experiment, Study, Trial, validation
from harness.config.document import leaves
from harness.envs.layout import EnvLayout, PolicySpaces
from harness.envs.schedule import evaluation_variant
from harness.errors import ConfigError, HardwareError
from harness.events import LoggingListener, RunListener
from harness.hardware import Inventory, verify
from harness.inference import baselines
from harness.models.spec import PointerHeadSpec
from harness.plan import batched, costs, fast_paths, presets
from harness.plan.resources import Choice, Footprint, Plan, make_plan, room_for, size_text
from harness.plan.trial import FastPaths, TrialSpec
from harness.probing.probe import probe_env
from harness.processes.fresh import FreshProcess
from harness.runs.checkpoint import Snapshot
from harness.runs.files import sources
from harness.runs.reader import unlike_tasks
from harness.serving.address import check_address


@dataclass
class Prepared:
    study: Study
    inventory: Inventory
    plan: Plan
    hooks: dict[str, str]
    notes: list[str]
    """Warnings about the experiment."""
    warnings: list[str]
    """Warnings about the machine and the plan."""
    initial: Snapshot | None = None
    """The weights that `init_from` names."""
    listening: str | None = None
    """The URL for an external environment's clients."""
    footprint: Footprint = field(default_factory=Footprint)
    """The memory that the largest trial needs."""
    run: Path | None = None
    """The run's folder, once it holds the code."""
    copied_sources: dict[str, str] = field(default_factory=dict)
    """For each reference to the user's code, the reference to its copy in the run."""
    _layouts: dict[str, EnvLayout] = field(default_factory=dict)
    _probed: dict[str, EnvLayout] = field(default_factory=dict)
    """Those that other processes have found."""
    prober: FreshProcess = field(default_factory=FreshProcess)
    """It probes the settings that Optuna or PBT chooses during the run."""

    def probe_other_environments(self) -> None:
        """Probe each but the first trial's in a fork, as a simulator may keep its first arguments.

        A framework that is in use already, as in a user's program, would not work in a fork.
        """
        first, *others = *(trial.experiment for trial in self.study.trials), *self.study.extremes
        if not backends.can_fork():
            return
        for experiment in (each for each in others if each.env != first.env):
            if (key := _probed_settings(experiment)) not in self._probed:
                self._probed[key] = _probe_in_a_fork(experiment)

    def spec_for(self, trial: Trial) -> TrialSpec:
        experiment, plan = trial.experiment, self.plan.trials[trial.id]
        spec = TrialSpec(experiment, self.layout_for(experiment), plan, trial.seed)
        return replace(spec, paths=self._choose_paths(spec)[0])

    def _choose_paths(self, spec: TrialSpec) -> tuple[FastPaths, list[Choice]]:
        is_imported = backends.MODULES[spec.experiment.framework][0] in sys.modules
        return fast_paths.Chooser(spec, self.inventory, is_imported).choose()

    def layout_for(self, experiment: Experiment) -> EnvLayout:
        key = _probed_settings(experiment)
        if key in self._layouts:
            return self._layouts[key]
        if not self.run:
            return self._take(key, experiment, self._probed.get(key) or probe_env(experiment))
        inputs = sources.inputs(experiment, self.run)
        experiment = sources.relocated(experiment, self.copied_sources, self.run)
        usercode.forget_all_but(str(self.run / each) for each in self.copied_sources.values())
        layout = self.prober.call(_probe_during_the_run, inputs, experiment)
        with environ.restored():
            return self._take(key, experiment, layout)

    def _take(self, key: str, experiment: Experiment, layout: EnvLayout) -> EnvLayout:
        self._layouts[key] = layout
        layout.refusals.extend(code_checks.refusals(experiment, layout))
        if layout.refusals and not _is_as_it_was_trained(self.study):
            raise ConfigError("\n".join(layout.refusals))
        self.notes += layout.refusals + layout.notes + code_checks.check_code(experiment, layout)
        return layout

    def fit_memory(self) -> None:
        """Run fewer trials at once if their batches need it, and refuse one that fits nowhere."""
        first = self.study.trials[0]
        trials = [*self.study.trials, *(replace(first, experiment=e) for e in self.study.extremes)]
        footprints = [
            costs.cost_of(spec.experiment, spec.training_layout, spec.plan).footprint
            for spec in map(self.spec_for, trials)
        ]
        self.footprint = Footprint(*map(max, zip(*footprints, strict=True)))
        self.plan = make_plan(self.study, self.inventory, self.hooks, self.footprint)
        for spec in map(self.spec_for, trials):
            room = room_for(spec.plan, self.inventory)
            costs.refuse_excess(spec.experiment, spec.training_layout, spec.plan, room)
        if self.footprint.host > self.inventory.memory // 2:
            self.warnings.append(
                f"A trial needs at least {size_text(self.footprint.host)} of the "
                f"{size_text(self.inventory.memory)} of free RAM, and may take twice that. If "
                "it runs out, lower training.train_batch_size."
            )

    def replan(self, trial: Trial) -> None:
        """Plan a trial afresh as it is about to start. Optuna may have chosen its settings since,
        and a cluster may have lost nodes."""
        inventory = self.inventory
        if inventory.nodes:
            nodes = [n if inventory.gpus else replace(n, cards=0) for n in remote.nodes()]
            num_gpus = sum(node.cards for node in nodes)
            if inventory.gpus and not num_gpus:
                return  # Never fall back to the CPU. The watchdog reports the missing GPU.
            cores, gpus = sum(node.cores for node in nodes), (inventory.gpus * num_gpus)[:num_gpus]
            inventory = replace(inventory, nodes=tuple(nodes), cores=cores, gpus=gpus)
        elif not self.study.extremes:
            return
        trials = tuple(trial if each.id == trial.id else each for each in self.study.trials)
        with suppress(HardwareError):
            plan = make_plan(
                replace(self.study, trials=trials), inventory, self.hooks, self.footprint
            )
            self.plan.trials[trial.id] = plan.trials[trial.id]

    def describe(self) -> dict[str, Any]:
        """The policy mapping, the hardware and the plan, as JSON."""
        experiment, first = self.study.experiment, self.spec_for(self.study.trials[0])
        layout, cost = (
            first.layout,
            costs.cost_of(first.experiment, first.training_layout, first.plan),
        )
        curriculum = experiment.curriculum
        choices = *self.plan.choices, *batched.choices(first), *self._choose_paths(first)[1]
        policies = {
            name: {
                "patterns": list(layout.mapping.patterns[name]),
                "agents": list(policy.agents),
                "trainable": experiment.settings_of(name).trainable,
                "observation_space": str(policy.env_observations.space),
                "action_space": str(policy.actions.space),
                "inputs": policy.size,
                "images": [list(image.shape) for image in policy.observations.images],
                "fixed": name in layout.fixed,
                "masked": _is_masked(policy, layout),
                "critic_inputs": policy.critic_inputs,
                "neighbour_choices": len(
                    PointerHeadSpec.of(policy, experiment.settings_of(name).model).lists
                ),
            }
            for name, policy in layout.all_policies.items()
        }
        return {
            "name": experiment.name,
            "preset": experiment.preset,
            "training": first.experiment.settings_of(None).training.model_dump(),
            "algorithm": experiment.algorithm,
            "framework": experiment.framework,
            "env": experiment.env.source,
            "stop": experiment.stop.model_dump(by_alias=True, exclude_none=True),
            "score": experiment.score and experiment.score.model_dump(),
            "baselines": list(experiment.baselines),
            "curriculum": curriculum
            and curriculum.model_dump() | {"mode": curriculum.mode_with(experiment.score_mode)},
            "self_play": self_play.describe(first.experiment, layout),
            "policies": policies,
            "hardware": asdict(self.inventory),
            "plan": asdict(replace(self.plan, choices=choices)),
            "cost": asdict(cost) | {"footprint": cost.footprint._asdict()},
            "kl_coeffs": {
                name: experiment.settings_of(name).training.kl_coeff
                for name in validation.with_networks(experiment)
            },
            "versions": _versions(experiment),
            "listening": self.listening,
            "data": sources.data_paths(experiment),
            "notes": list(dict.fromkeys(self.notes)),
            "warnings": self.warnings,
        }


def prepare(
    study: Study,
    results: Path,
    listener: RunListener,
    fallback_study: Study | None = None,
    *,
    will_train: bool = True,
) -> Prepared:
    """`fallback_study` is used if this machine lacks the resources that `study` asks for."""
    warm_start = WarmStart()
    study = warm_start.with_their_models(study)
    experiment, warnings = study.experiment, verify.machine_warnings(results)
    notes: list[str] = []
    if ignored := list(_replaced_overrides(study)):
        raise ConfigError("\n".join(ignored))
    backends.require(experiment.framework)
    tracking.check(experiment)
    listening = check_address(experiment.server) if experiment.env.is_external else None
    # Planning comes before anything slow, so that what cannot be placed is refused at once.
    inventory = _inventory(study)
    try:
        make_plan(study, inventory)
    except HardwareError as error:
        if fallback_study is None:
            raise
        notes.append(f"{str(error).splitlines()[0]} So the resources are planned afresh.")
        study = fallback_study
        make_plan(study, inventory)
    if not inventory.nodes:
        inventory = verify.verify_gpus(inventory, experiment.framework, say=listener.on_message)
    warnings += inventory.gpu_warnings

    usercode.forget_all_but(study.references())
    hooks = {t.id: hook for t in study.trials if (hook := code_checks.sampler_hook(t.experiment))}
    prepared = Prepared(
        study, inventory, make_plan(study, inventory, hooks), hooks, notes, warnings
    )
    for variant in study.extremes:
        make_plan(replace(study, trials=(replace(study.trials[0], experiment=variant),)), inventory)
    prepared.probe_other_environments()
    copies.refuse_kept_args(study, notes)
    layouts = [prepared.layout_for(trial.experiment) for trial in study.trials]
    study = prepared.study = presets.fitted(batched.settled(study, layouts), layouts)
    prepared.plan = make_plan(study, inventory, hooks)
    prepared.fit_memory()
    searched = (replace(study.trials[0], experiment=each) for each in study.extremes)
    apart = copies.kept_apart(study, [*map(prepared.spec_for, (*study.trials, *searched))], notes)
    if apart is not study:
        study = prepared.study = apart
        prepared.fit_memory()
    specs = [prepared.spec_for(trial) for trial in study.trials]
    # TensorFlow would keep a part of the GPU's memory in this process, for the whole run.
    if not (will_train and inventory.gpus and experiment.framework == "tensorflow"):
        for spec in {id(each.layout): each for each in specs}.values():
            notes += model_check.check_models(spec)
    for spec in specs:
        notes += self_play.check(spec.experiment, spec.layout, is_stored=study.document.is_stored)
    for spec in {id(each.layout): each for each in specs}.values():
        last_stage = evaluation_variant(spec.experiment, spec.experiment.stage_count - 1)
        baselines.check(spec.experiment, spec.layout, last_stage)
    notes += filter(None, [unlike_tasks(study)])
    warnings += dict.fromkeys(_advice(study, prepared.plan))
    for spec in specs:
        if spec.experiment.rllib.env_runners.sample_timeout_s and not spec.plan.env_runners:
            notes.append("sample_timeout_s has no effect: no runner has a process of its own.")
        notes += copies.evaluation_notes(spec) + batched.notes(spec)
    prepared.initial = warm_start.snapshot(specs[0].experiment, specs[0].layout)
    prepared.listening = listening
    notes += warm_start.notes
    return prepared


def _is_as_it_was_trained(study: Study) -> bool:
    """Then it is only warned of what a new experiment is refused for, so that no work is lost."""
    document = study.document
    paths = (("env", *name.split(".")) for name, _ in leaves(document.data.get("env", {})))
    is_changed = any(document.where(path).startswith("--set") for path in paths)
    return document.is_stored and (study.experiment.env.is_lenient or not is_changed)


def _probed_settings(experiment: Experiment) -> str:
    probed: Any = dict.fromkeys(("env", "policies", "model", "curriculum", "rllib"), True)
    unprobed = {"env": {"one_per_process", "batched"}}
    settings = experiment.model_dump(include=probed | {"evaluation": {"args"}}, exclude=unprobed)
    return repr(settings)


def _probe_during_the_run(_: sources.Inputs, experiment: Experiment) -> EnvLayout:
    """The inputs take effect as they are unpickled."""
    with report_if_slow(LoggingListener().on_message):
        return _probe_in_a_fork(experiment)


def _probe_in_a_fork(experiment: Experiment) -> EnvLayout:
    layout, has_imported = processes.isolated(_probe, experiment)
    if has_imported:
        backends.preload(experiment.framework)
    return layout


def _probe(experiment: Experiment) -> tuple[EnvLayout, bool]:
    """Also whether the environment has imported the framework."""
    return probe_env(experiment), experiment.framework in sys.modules


def _is_masked(policy: PolicySpaces, layout: EnvLayout) -> bool:
    """Whether masks are known to come. Any that come later are applied too."""
    return policy.declares(layout.mask_key) if policy.masked is None else policy.masked


def _inventory(study: Study) -> Inventory:
    experiment = study.experiment
    if experiment.resources.address:
        with remote.joined(experiment):
            inventory = remote.take_inventory(study)
    else:
        inventory = verify.take_inventory(experiment.resources.gpu, framework=experiment.framework)
    # OpenMP takes a list, for nested levels.
    threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return replace(inventory, thread_limit=int(threads) if threads.isdecimal() else None)


def _advice(study: Study, plan: Plan) -> Iterator[str]:
    for experiment in study.variants():
        search, every = experiment.search, experiment.evaluation.every
        is_evaluated = experiment.score and experiment.score.is_evaluated
        if search.scheduler == "pbt" and is_evaluated and every and search.every % every:
            yield (
                f"PBT's rounds are {search.every} iterations apart and evaluations {every}, so "
                "some rounds have old scores or none. Make search.every a multiple of "
                "evaluation.every."
            )
    if any(each.finish_episodes_every and each.sampler == "rllib" for each in plan.trials.values()):
        yield (
            "PBT's trials take turns, and RLlib's sampler drops their running "
            "episodes at each round. rllib.env_runners.batch_mode: complete_episodes leaves none."
        )


def _replaced_overrides(study: Study) -> Iterator[str]:
    """A file may inherit an argument that it then varies, but a `--set` is meant to take effect."""
    experiment = study.experiment
    stages = experiment.curriculum.stages if experiment.curriculum else []
    for name, _ in leaves(experiment.env.args):
        origin = study.document.where(("env", "args", *name.split(".")))
        if not origin.startswith("--set"):
            continue
        text = f"{origin} has no effect on env.args.{name}"
        if name in experiment.env.randomize:
            yield f"{text}: env.randomize draws it. Take it out of there first."
        elif stages and all(name in dict(leaves(stage.args)) for stage in stages):
            yield f"{text}: every stage replaces it. Set it in curriculum.stages."


def _versions(experiment: Experiment) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in (
        "harness",
        "ray",
        "numpy",
        "gymnasium",
        *backends.MODULES[experiment.framework],
    ):
        if found := next(iter(metadata.distributions(name=package)), None):
            versions[package] = found.version
    return versions
