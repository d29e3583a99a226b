"""Keeps the plan from putting two copies of an environment in a process that can hold only one."""

from collections.abc import Sequence

from harness.algorithms.interfaces import TrialSpec
from harness.algorithms.rollout_worker import MAX_EXTRA_BATCHES
from harness.config import Study
from harness.sampling.interference import interference


def kept_apart(study: Study, specs: Sequence[TrialSpec], notes: list[str]) -> Study:
    """The study, with `env.one_per_process` if copies are seen to disturb each other."""
    sharing = {spec.experiment.env.source: spec for spec in reversed(specs) if _shares(spec)}
    found = (interference(spec.experiment, spec.layout) for spec in sharing.values())
    if not (symptom := next(filter(None, found), None)):
        return study
    text = f"Copies of the environment in one process are not independent: {symptom}."
    is_chosen = "one_per_process" in study.experiment.env.model_fields_set
    if study.experiment.resources.envs_per_runner not in ("auto", 1):
        notes.append(f"{text} Remove resources.envs_per_runner, and set env.one_per_process: true.")
    elif is_chosen:
        notes.append(f"{text} Set env.one_per_process: true.")
    else:
        notes.append(f"{text} So each process gets one. Write env.one_per_process: true.")
        return study.with_values({"env.one_per_process": True}, "the check of the environment")
    return study


def evaluation_notes(spec: TrialSpec) -> list[str]:
    experiment, plan = spec.experiment, spec.plan
    if not (experiment.env.one_per_process and experiment.evaluation.every) or plan.env_runners:
        return []
    text = "With env.one_per_process and no runner, each evaluation closes training's copy. "
    if plan.sampler == "rllib":
        text += "Its running episode is dropped."
    else:
        text += f"Its episode is first played on, for up to {MAX_EXTRA_BATCHES} batches."
    if experiment.rllib.callbacks.callbacks_class:
        text += " Whatever a callback has set on that copy is lost."
    return [text]


def _shares(spec: TrialSpec) -> bool:
    env, plan = spec.experiment.env, spec.plan
    experiment, stop = spec.experiment, spec.experiment.stop
    confirms = experiment.curriculum or stop.score is not None or stop.return_ is not None
    evaluates_beside = (experiment.evaluation.every or confirms) and not plan.env_runners
    has_several = bool(plan.envs_per_runner > 1 or evaluates_beside)
    return has_several and not (env.one_per_process or env.is_external or spec.layout.worlds)
