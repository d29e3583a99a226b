"""Lets the plan put two copies of an environment in a process only if that is shown to be safe."""

from collections.abc import Iterator, Sequence
from typing import Any

from harness import backends
from harness.config import Study
from harness.config.document import leaves
from harness.errors import ConfigError
from harness.plan.resources import evaluates
from harness.plan.trial import TrialSpec
from harness.probing.first_args import keeps_first_args
from harness.probing.interference import Doubt, doubt_about_sharing
from harness.runners.worker import MAX_EXTRA_BATCHES


def refuse_kept_args(study: Study, notes: list[str]) -> None:
    """Call it before this process builds the environment."""
    if backends.can_fork() and keeps_first_args(study.experiment):
        text = (
            "A new copy of the environment plays with the arguments of the first one in its "
            "process, so stages, env.randomize and evaluation.args would be ignored. Have each new "
            "copy apply its arguments to the simulator, or add a method set_task that does."
        )
        _refuse(study.document.is_stored, text, notes)


def kept_apart(study: Study, specs: Sequence[TrialSpec], notes: list[str]) -> Study:
    """The study, with `env.one_per_process` unless copies are shown to be independent."""
    is_chosen = "one_per_process" in study.experiment.env.model_fields_set
    for doubt in _doubts(specs):
        text = "are not independent" if doubt.is_disturbance else "may not be independent"
        text = f"Copies of the environment in one process {text}: {doubt.reason}."
        overrule = "" if doubt.is_disturbance else " If they are, write env.one_per_process: false."
        is_asked = any(
            each.resources.envs_per_runner not in ("auto", 1) for each in study.variants()
        )
        if not (is_asked or is_chosen):
            notes.append(f"{text} So each process gets one.{overrule}")
            return study.with_values({"env.one_per_process": True}, "the check of the environment")
        if doubt.is_disturbance or (doubt.shares_state and not is_chosen):
            fix = "Remove resources.envs_per_runner, and write" if is_asked else "Write"
            _refuse(
                study.document.is_stored,
                f"{text} {fix} env.one_per_process: true.{overrule}",
                notes,
            )
    return study


def evaluation_notes(spec: TrialSpec) -> list[str]:
    experiment, plan, notes = spec.experiment, spec.plan, list[str]()
    if not (experiment.env.one_per_process and evaluates(experiment)) or plan.env_runners:
        return notes
    text = "With env.one_per_process and no runner, each evaluation closes training's copy."
    if experiment.rllib.callbacks.callbacks_class:
        fix = "Write resources.env_runners: 1."
        _refuse(
            experiment.env.is_lenient,
            f"{text} That would lose what a callback has set on it. {fix}",
            notes,
        )
    elif experiment.evaluation.every and (plan.sampler == "rllib" or spec.layout.worlds):
        notes.append(f"{text} Its running episodes end there, and count in no return.")
    elif experiment.evaluation.every:
        notes.append(
            f"{text} Its episode is first played on, for up to {MAX_EXTRA_BATCHES} batches."
        )
    return notes


def _refuse(is_stored: bool, text: str, notes: list[str]) -> None:
    if not is_stored:
        raise ConfigError(text)
    notes.append(text)


def _doubts(specs: Sequence[TrialSpec]) -> Iterator[Doubt]:
    """Each value of a searched setting is tested once, as it may choose another simulator."""
    tested: set[str] = set()
    for spec in filter(_shares, specs):
        experiment = spec.experiment
        settings: Any = {"env": True, "curriculum": {"stages"}, "evaluation": {"args"}}
        values = set(map(repr, leaves(experiment.model_dump(include=settings))))
        closes = bool(evaluates(experiment) or experiment.env.randomize)
        values.add(repr(closes))
        if not values <= tested:
            tested |= values
            can_fork = backends.can_fork()
            if doubt := doubt_about_sharing(
                experiment, spec.layout, closes=closes, can_fork=can_fork
            ):
                yield doubt


def _shares(spec: TrialSpec) -> bool:
    env, plan = spec.experiment.env, spec.plan
    has_several = plan.envs_per_runner > 1 or (evaluates(spec.experiment) and not plan.env_runners)
    return has_several and not (env.one_per_process or env.is_external)
