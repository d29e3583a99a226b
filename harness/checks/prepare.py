"""Everything that can be checked before training starts: probe, fit, plan, freeze."""

import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness import backends, usercode
from harness.checks import code, copies, models, resume, tracking
from harness.checks.layouts import Layouts, probe_all, probed_settings, unnormalized
from harness.checks.warm_start import WarmStart
from harness.cluster import remote
from harness.config import Study, Trial
from harness.config.document import leaves
from harness.config.loading import expand
from harness.config.presets import origin
from harness.envs.layout import EnvLayout
from harness.envs.schedule import evaluation_variant
from harness.errors import ConfigError, HardwareError
from harness.events import RunListener
from harness.hardware import Inventory, verify
from harness.inference import baselines
from harness.plan import fast_paths, memory, presets
from harness.plan.resources import (
    MEMORY_PER_LIGHT_RUNNER,
    MEMORY_PER_PROCESS,
    Choice,
    Footprint,
    Plan,
    TrialPlan,
    check_request,
    make_plan,
)
from harness.plan.sampling import choose_sampler
from harness.plan.timing import Workload
from harness.plan.trial import TrialSpec
from harness.runs.checkpoint import Snapshot
from harness.runs.reader import StoredRun, unlike_tasks
from harness.selfplay.sides import check_self_play
from harness.serving.address import check_address
from harness.wording import plural, size_text

MIN_STEPS_OF_A_WORLD = 8
"""With fewer steps of each world in a batch, nearly all of a return is the critic's guess."""
_PROBE = "the check of the environment"


@dataclass(frozen=True)
class Prepared:
    study: Study
    inventory: Inventory
    plan: Plan
    specs: Mapping[str, TrialSpec]
    """By the trial's id."""
    layouts: Mapping[str, EnvLayout]
    """By `probed_settings`. The ends of the searched ranges have theirs too."""
    hooks: Mapping[str, str]
    footprint: Footprint
    """The memory that the largest trial needs."""
    workloads: Mapping[str, Workload]
    warm_start: WarmStart
    initial: Snapshot | None
    """The weights that `init_from` names."""
    listening: str | None
    """The URL for an external environment's clients."""
    notes: tuple[str, ...]
    """Warnings about the experiment."""
    warnings: tuple[str, ...]
    """Warnings about the machine and the plan."""

    @property
    def first(self) -> TrialSpec:
        return self.specs[self.study.trials[0].id]

    def with_notes(self, notes: Sequence[str]) -> "Prepared":
        return replace(self, notes=(*self.notes, *notes))


def prepare(
    study: Study,
    results: Path,
    listener: RunListener,
    resumed: StoredRun | None = None,
    fallback_study: Study | None = None,
    *,
    will_train: bool = True,
) -> Prepared:
    """`fallback_study` is used if this machine lacks the resources that `study` asks for."""
    notes, warnings = list[str](), verify.machine_warnings(results)
    warm_start = WarmStart(notes)
    study = warm_start.with_their_models(study)
    listening = _check_settings(study)
    study, inventory = _find_hardware(study, fallback_study, listener, notes)

    # Probe
    usercode.forget_all_but(study.references())
    hooks = {t.id: hook for t in study.trials if (hook := code.sampler_hook(t.experiment))}
    layouts = probe_all(study, resume.experiments_so_far(resumed, study), notes)
    keeps_apart = copies.must_be_apart(study, _with_layouts(study, layouts), notes)

    # Fit
    study, layouts = _fit(study, layouts, keeps_apart=keeps_apart)
    trials = _with_layouts(study, layouts)
    # Each trial's layout must get the trained scales, and some may have more policies than others.
    starts = [warm_start.snapshot(trial.experiment, layout) for trial, layout in trials]
    initial = max(filter(None, starts), key=lambda each: len(each.policies), default=None)
    notes += resume.fit_to_checkpoints(resumed, study, layouts) if resumed else []
    notes += _try_scripts(study, trials[: len(study.trials)])

    # Plan
    footprint, workloads = _needs(study, layouts, inventory, hooks)
    plan = make_plan(study, inventory, hooks, footprint, workloads)
    own = [layout for _, layout in trials[: len(study.trials)]]
    is_alone = copies.must_be_alone(study, own[0], plan, notes)
    if values := _after_planning(study, own, plan, is_alone=is_alone):
        study = expand(study.document.assign_all(values))
        trials = _with_layouts(study, layouts)
        footprint, workloads = _needs(study, layouts, inventory, hooks)
        footprint = footprint._replace(is_alone=is_alone)
        plan = make_plan(study, inventory, hooks, footprint, workloads)

    # Freeze
    frozen = [freeze(trial, layout, plan.trials[trial.id], inventory) for trial, layout in trials]
    specs = {trial.id: spec for trial, (spec, _) in zip(study.trials, frozen, strict=False)}
    plan = replace(plan, choices=(*plan.choices, *frozen[0][1]))
    # TensorFlow would keep a part of the GPU's memory in this process, for the whole run.
    if not (will_train and inventory.gpus and study.experiment.framework == "tensorflow"):
        for spec in {id(each.layout): each for each in specs.values()}.values():
            notes += models.check_models(spec)
    notes += (note for spec in specs.values() for note in _plan_notes(spec))
    warnings += dict.fromkeys(_warnings(study, inventory, plan, footprint))
    texts = listening, tuple(dict.fromkeys(notes)), tuple(warnings)
    needs = hooks, footprint, workloads
    return Prepared(study, inventory, plan, specs, layouts, *needs, warm_start, initial, *texts)


def freeze(
    trial: Trial, layout: EnvLayout, plan: TrialPlan, inventory: Inventory
) -> tuple[TrialSpec, list[Choice]]:
    """The trial with its fast paths, and the reasons for those. Raises if memory cannot hold it."""
    spec = TrialSpec(trial.experiment, layout, plan, trial.seed)
    is_imported = backends.MODULES[spec.experiment.framework][0] in sys.modules
    paths, choices = fast_paths.Chooser(spec, inventory, is_imported).choose()
    spec = replace(spec, paths=paths)
    memory.refuse_excess(cost_of(spec), plan, inventory)
    if layout.worlds:
        steps = math.ceil(spec.experiment.batch_size / spec.copies)
        reason = f"each takes {plural(steps, 'step')} an iteration"
        if steps * spec.copies != spec.experiment.batch_size:
            reason += f", which rounds the batch up to {steps * spec.copies:,}"
        choices.insert(0, Choice("worlds", f"{spec.copies:,}", reason))
    return spec, choices


def cost_of(spec: TrialSpec) -> memory.Cost:
    return memory.cost_of(spec.experiment, spec.training_layout, spec.plan)


def _check_settings(study: Study) -> str | None:
    """Returns the URL for an external environment's clients."""
    experiment = study.experiment
    if ignored := list(_replaced_overrides(study)):
        raise ConfigError("\n".join(ignored))
    backends.require_for_training(experiment)
    tracking.check(experiment)
    return check_address(experiment.server) if experiment.env.is_external else None


def _find_hardware(
    study: Study, fallback_study: Study | None, listener: RunListener, notes: list[str]
) -> tuple[Study, Inventory]:
    """What cannot be placed is refused before the GPUs are tested, which is slow."""
    experiment = study.experiment
    if experiment.resources.address:
        with remote.joined(experiment):
            inventory = remote.take_inventory(study)
    else:
        inventory = verify.take_inventory(experiment.resources.gpu, framework=experiment.framework)
    try:
        check_request(study, inventory)
    except HardwareError as error:
        if fallback_study is None:
            raise
        notes.append(f"{str(error).splitlines()[0]} So the resources are planned afresh.")
        check_request(study := fallback_study, inventory)
    if not inventory.nodes:
        inventory = verify.verify_gpus(inventory, experiment.framework, say=listener.on_message)
    # OpenMP takes a list, for nested levels.
    threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return study, replace(inventory, thread_limit=int(threads) if threads.isdecimal() else None)


def _with_layouts(study: Study, layouts: Layouts) -> list[tuple[Trial, EnvLayout]]:
    """Each trial, and then the first one at each end of each searched range."""
    extremes = (replace(study.trials[0], experiment=each) for each in study.extremes)
    return [(t, layouts[probed_settings(t.experiment)]) for t in (*study.trials, *extremes)]


def _fit(study: Study, layouts: Layouts, *, keeps_apart: bool) -> tuple[Study, Layouts]:
    """The study with the settings that follow from what the probe saw."""
    own = [layouts[probed_settings(trial.experiment)] for trial in study.trials]
    preset = origin(study.experiment.preset)
    values = {key: (value, preset) for key, value in presets.fitted_values(study, own).items()}
    if study.experiment.env.batched == "auto" and all(layout.worlds for layout in own):
        values["env.batched"] = True, _PROBE
    if keeps_apart:
        values["env.one_per_process"] = True, _PROBE
    fitted = expand(study.document.assign_all(values)) if values else study
    if "env.normalize" in values:
        keys = (map(probed_settings, each.variants()) for each in (study, fitted))
        layouts = {new: unnormalized(layouts[old]) for old, new in zip(*keys, strict=True)}
    return fitted, layouts


def _after_planning(
    study: Study, layouts: Sequence[EnvLayout], plan: Plan, *, is_alone: bool
) -> dict[str, tuple[object, str]]:
    """The settings that follow from a first plan, with their origins."""
    if is_alone:
        return {"env.one_per_process": (True, _PROBE)}
    most = max(each.env_runners for each in plan.trials.values())
    values = presets.values_for_runners(study, layouts, most)
    return {key: (value, origin(study.experiment.preset)) for key, value in values.items()}


def _try_scripts(study: Study, trials: Sequence[tuple[Trial, EnvLayout]]) -> Iterator[str]:
    """Let self-play's opponents and the baselines play a few steps. Yields warnings."""
    for trial, layout in trials:
        yield from check_self_play(trial.experiment, layout, is_stored=study.document.is_stored)
    for trial, layout in {id(pair[1]): pair for pair in trials}.values():
        last_stage = evaluation_variant(trial.experiment, trial.experiment.stage_count - 1)
        baselines.check(trial.experiment, layout, last_stage)
    yield from filter(None, [unlike_tasks(study)])


def _needs(
    study: Study, layouts: Layouts, inventory: Inventory, hooks: Mapping[str, str]
) -> tuple[Footprint, dict[str, Workload]]:
    """The largest trial's memory, as if it ran alone with no runner, and each trial's work."""
    footprints, workloads = [], dict[str, Workload]()
    for trial, layout in _with_layouts(study, layouts):
        sampler, _ = choose_sampler(trial.experiment, hooks.get(trial.id))
        alone = TrialPlan(sampler, gpus=min(1, len(inventory.gpus)))
        spec, _ = freeze(trial, layout, alone, inventory)
        bare = MEMORY_PER_LIGHT_RUNNER + layout.process_bytes
        process = max(bare, MEMORY_PER_PROCESS) if spec.paths.runners_need_framework else bare
        footprints.append(cost_of(spec).footprint._replace(process=process))
        workloads.setdefault(trial.id, Workload.of(trial.experiment, layout, sampler))
    return Footprint(*map(max, zip(*footprints, strict=True))), workloads


def _plan_notes(spec: TrialSpec) -> Iterator[str]:
    batch, worlds = spec.experiment.batch_size, spec.layout.worlds
    if spec.experiment.rllib.env_runners.sample_timeout_s and not spec.plan.env_runners:
        yield "sample_timeout_s has no effect: no runner has a process of its own."
    yield from copies.evaluation_notes(spec)
    if worlds and worlds.count == 1:
        yield "The batched environment has one world. Is env.args.num_envs missing?"
    elif worlds and batch < (enough := MIN_STEPS_OF_A_WORLD * spec.copies):
        yield (
            f"training.train_batch_size is {batch:,}, which gives each of the {spec.copies:,} "
            f"worlds under {MIN_STEPS_OF_A_WORLD} steps an iteration. Raise it to {enough:,} or "
            "more."
        )


def _warnings(study: Study, inventory: Inventory, plan: Plan, needs: Footprint) -> Iterator[str]:
    yield from inventory.gpu_warnings
    runners = max(each.env_runners for each in plan.trials.values())
    if (host := needs.host + runners * needs.runner) > inventory.memory // 2:
        yield (
            f"A trial needs at least {size_text(host)} of the "
            f"{size_text(inventory.memory)} of free RAM, and may take twice that. If "
            "it runs out, lower training.train_batch_size."
        )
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
