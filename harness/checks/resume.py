"""Works out a resumed run's settings, and refuses changes that its checkpoints would not fit."""

import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness import invocation
from harness.checks.layouts import Layouts, probed_settings
from harness.checks.warm_start import FREE_TO_CHANGE
from harness.config import Experiment, Model, Study, validation
from harness.config.loading import expand
from harness.envs.serialization import check_compatible, keep_trained_scales
from harness.errors import ConfigError
from harness.runs import checkpoint, task
from harness.runs.directory import EXPERIMENT, SUMMARY
from harness.runs.reader import StoredRun, refuse_other_framework
from harness.runs.summary import is_finished

_MACHINE_SETTINGS = ("act_on", "gpus_per_trial", "env_runners", "learner_threads")


@dataclass(frozen=True)
class Revision:
    """The changes of a resume that must take precedence over what the checkpoints hold."""

    task: list[str] = field(default_factory=list)
    """The changed settings that make earlier returns incomparable with later ones."""
    kl_coeffs: list[str] = field(default_factory=list)
    """The policies whose KL weight is set. The empty name stands for all."""
    changes_evaluation: bool = False

    @property
    def notes(self) -> Iterator[str]:
        if self.task:
            yield (
                f"The task changes with {', '.join(self.task)}, so the recent returns and the best "
                "checkpoint start afresh."
            )


def study_of(run: StoredRun, overrides: Sequence[str]) -> tuple[Study, Study | None]:
    """The run's study, and a fallback without its resource requests, if it made any."""
    document = run.document()
    study, before = expand(document, overrides), run.study()
    if changes := list(dict.fromkeys(_breaking_changes(before, study))):
        raise ConfigError(
            f"{', '.join(changes)} cannot change in a resumed run: its checkpoints would not fit. "
            "Train anew, with init_from if the models stay the same."
        )
    without_requests = document.without(("resources", key) for key in _MACHINE_SETTINGS)
    fallback = expand(without_requests, overrides)
    return study, None if fallback.experiment.resources == study.experiment.resources else fallback


def revision_of(run: StoredRun, study: Study) -> Revision:
    before, after = run.study().experiment, study.experiment
    # Comparing with the stored plan also detects an edit to the run's own files.
    was, now = task.at_start(run.path, run.plan, before), task.describe(after)
    repointed = {key for key, path in run.plan.get("data", {}).items() if not os.path.exists(path)}
    changed = sorted(k for k in (was.keys() | now.keys()) - repointed if was.get(k) != now.get(k))
    changed += task.changed_data(run.path, before, study)

    def is_set(policy: str) -> bool:
        block = after.blocks.get(policy)
        is_own = block and "kl_coeff" in block.training.model_fields_set
        path = f"policies.{policy}.training.kl_coeff" if is_own else "training.kl_coeff"
        old, new = (each.settings_of(policy).training.kl_coeff for each in (before, after))
        was_planned = run.plan.get("kl_coeffs", {}).get(policy, old)
        return path in study.document.overridden or was_planned != new

    is_judged_alike = (before.evaluation, before.baselines) == (after.evaluation, after.baselines)
    return Revision(
        changed, list(filter(is_set, validation.with_networks(after))), not is_judged_alike
    )


def unfinished(run: StoredRun, study: Study, revision: Revision) -> set[str]:
    """The trials that had not met their stop, or do not meet the new one."""
    names = {trial.id for trial in study.trials}
    for entry in run.summary.trials:
        is_current = not revision.task and run.directory.trial(entry.id).is_current(
            entry.iterations
        )
        stop = run.trial_at(study, entry.id).experiment.stop
        if entry.status == "finished" and is_finished(entry, stop, is_current):
            names.remove(entry.id)
    return names


def refuse_to_start_over(run: StoredRun, study: Study, revision: Revision) -> None:
    """Raise if a trial has lost its checkpoints: it would start again and discard its results."""
    every, names = run.study().experiment.checkpoint.every, unfinished(run, study, revision)
    for entry in (each for each in run.summary.trials if each.id in names):
        folder = run.directory.trial(entry.id)
        rows, (valid, damaged) = folder.results(), folder.checkpoints()
        # A kill may come between an iteration's result and its checkpoint.
        was_due = len(rows) > every or entry.status == "finished"
        if not valid and (entry.checkpoint_iteration or damaged or was_due):
            settings = shlex.quote(str(run.path / EXPERIMENT))
            text = (
                f"{entry.id} has trained for {max(len(rows), entry.iterations):,} iterations, but "
                f"{folder.path} has no whole checkpoint to go on from. Nothing was changed.\n"
                "  Fix: put its checkpoint folders back. To start it over in this run, move its "
                f"folder and {SUMMARY} out. For a new run: {invocation.command()} train {settings}"
            )
            raise ConfigError("\n".join([*damaged.values(), text]))


def experiments_so_far(run: StoredRun | None, study: Study) -> list[Experiment]:
    """Each trial's settings, with the values that Optuna or PBT has given it."""
    return [run.trial_at(study, entry.id).experiment for entry in run.summary.trials] if run else []


def fit_to_checkpoints(run: StoredRun, study: Study, layouts: Layouts) -> Iterator[str]:
    """Keep the trained scales, and check the spaces, which a new machine or argument may change."""
    for entry in run.summary.trials:
        valid, _ = run.directory.trial(entry.id).checkpoints()
        if not (stored := valid and checkpoint.read(valid[-1].path).metadata.get("layout")):
            continue
        layout = layouts[probed_settings(run.trial_at(study, entry.id).experiment)]
        if stored["policies"].keys() != layout.all_policies.keys():
            raise ConfigError(
                f"The checkpoint has the policies {', '.join(stored['policies'])}, but the "
                f"environment's agents now make {', '.join(layout.all_policies)}."
            )
        for name in layout.policies:
            keep_trained_scales(layout, name, trained := stored["policies"][name])
            yield from check_compatible(trained, name, layout.policies[name])


def _breaking_changes(before: Study, after: Study) -> Iterator[str]:
    def identities(study: Study) -> list[Any]:
        return [(trial.params, trial.seed) for trial in study.trials]

    if identities(after)[: len(before.trials)] != identities(before):
        space = before.experiment.search.space
        pinned = [path for path in space if space[path] != after.experiment.search.space.get(path)]
        yield from pinned or [
            "seeds" if before.experiment.seeds != after.experiment.seeds else "search"
        ]
        return
    for old, new in zip(before.trials, after.trials, strict=False):
        refuse_other_framework(old.experiment, new.experiment)
        was, now = _fixed_settings(old.experiment), _fixed_settings(new.experiment)
        yield from (key for key in was if now.get(key) != was[key])


def _fixed_settings(experiment: Experiment) -> dict[str, Any]:
    names = validation.with_networks(experiment)
    settings: dict[str, Any] = {
        "algorithm": experiment.algorithm,
        "preset": experiment.preset,
        "self_play": bool(experiment.self_play),
        "env.normalize": experiment.env.normalize,
        "env.scale_bounds": experiment.env.scales_wide_bounds,
        "env.agent_id": experiment.env.agent_id,
        "env.frame_stack": experiment.env.frame_stack,
        "env.global_state": experiment.env.global_state,
        "search.searcher": experiment.search.searcher,
        "search.scheduler": experiment.search.scheduler,
        "policies": names if experiment.blocks else experiment.policies,
        "init_from": [experiment.origin_of(name) for name in names],
    }
    policies = [experiment.settings_of(name) for name in names]
    for key in ("normalize_values", "normalize_rewards"):
        settings[f"training.{key}"] = [getattr(each.training, key) for each in policies]
    models = [each.model for each in policies]
    settings["model.custom"] = [bool(model.custom) for model in models]
    for key in Model.model_fields.keys() - FREE_TO_CHANGE:
        settings[f"model.{key}"] = [getattr(model, key) for model in models]
    return settings
