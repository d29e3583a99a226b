"""Lets the plan give an environment a second copy only where the two are independent."""

from collections.abc import Iterator, Sequence
from typing import Any

from harness import backends
from harness.config import Experiment, Study, Trial
from harness.config.document import leaves
from harness.envs.layout import EnvLayout
from harness.errors import ConfigError
from harness.plan.resources import Plan
from harness.plan.sampling import evaluates, shortest_fragment
from harness.plan.trial import TrialSpec
from harness.probing.history import keeps_first_args
from harness.probing.interference import Doubt, doubt_about_sharing
from harness.probing.other_process import clashes_across_processes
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


def must_be_apart(
    study: Study, trials: Sequence[tuple[Trial, EnvLayout]], notes: list[str]
) -> bool:
    """Whether to set `env.one_per_process`, as copies are not shown to be independent."""
    is_chosen = "one_per_process" in study.experiment.env.model_fields_set
    is_asked = any(each.resources.envs_per_runner not in ("auto", 1) for each in study.variants())
    for doubt in _doubts(trials):
        text = "are not independent" if doubt.is_disturbance else "may not be independent"
        text = f"Copies of the environment in one process {text}: {doubt.reason}."
        overrule = "" if doubt.is_disturbance else " If they are, write env.one_per_process: false."
        if not (is_asked or is_chosen):
            notes.append(f"{text} So each process gets one.{overrule}")
            return True
        if doubt.is_disturbance or (doubt.shares_state and not is_chosen):
            fix = "Remove resources.envs_per_runner, and write" if is_asked else "Write"
            text = f"{text} {fix} env.one_per_process: true.{overrule}"
            _refuse(study.document.is_stored, text, notes)
    return False


def must_be_alone(study: Study, layout: EnvLayout, plan: Plan, notes: list[str]) -> bool:
    """Whether the plan has several processes with a copy, and the first trial's would clash."""
    experiment, asked = study.trials[0].experiment, study.experiment.resources.env_runners
    copies = max(each.env_runners for each in plan.trials.values()) + evaluates(experiment)
    has_several = copies > 1 or plan.concurrent_trials > 1 or plan.holds_population
    is_shown_safe = _may_share(experiment, layout, is_batched=bool(layout.worlds))
    if is_shown_safe or experiment.env.is_external or not (has_several and backends.can_fork()):
        return False
    if not all(clashes_across_processes(experiment, layout) for _ in range(2)):  # Not by chance.
        return False
    text = (
        "Copies of the environment in separate processes disturb each other, as with a fixed port "
        "or file. To use more cores, give each copy its own."
    )
    if asked != "auto" and copies > 1 and not experiment.resources.address:
        _refuse(study.document.is_stored, f"{text} Or write resources.env_runners: 0.", notes)
    else:
        notes.append(f"{text} Until then, one copy runs at a time.")
    return True


def evaluation_notes(spec: TrialSpec) -> list[str]:
    experiment, plan, notes = spec.experiment, spec.plan, list[str]()
    if not (experiment.env.one_per_process and evaluates(experiment)) or plan.env_runners:
        return notes
    text = "With env.one_per_process and no runner, each evaluation closes training's copy."
    if experiment.rllib.callbacks.callbacks_class:
        text += " That would lose what a callback has set on it. Write resources.env_runners: 1."
        _refuse(experiment.env.is_lenient, text, notes)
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


def _doubts(trials: Sequence[tuple[Trial, EnvLayout]]) -> Iterator[Doubt]:
    """Each value of a searched setting is tested once, as it may choose another simulator."""
    tested: set[str] = set()
    is_batched = all(layout.worlds for _, layout in trials)
    for trial, layout in trials:
        experiment = trial.experiment
        settings: Any = {"env": True, "curriculum": {"stages"}, "evaluation": {"args"}}
        closes = bool(evaluates(experiment) or experiment.env.randomize)
        values = {repr(closes), *map(repr, leaves(experiment.model_dump(include=settings)))}
        if values <= tested or not _may_share(experiment, layout, is_batched=is_batched):
            continue
        tested |= values
        if is_batched:  # As it is about to be fitted, so that each copy has one world.
            env = experiment.env.model_copy(update={"batched": True})
            experiment = experiment.model_copy(update={"env": env})
        can_fork = backends.can_fork()
        if doubt := doubt_about_sharing(experiment, layout, closes=closes, can_fork=can_fork):
            yield doubt


def _may_share(experiment: Experiment, layout: EnvLayout, *, is_batched: bool) -> bool:
    """Whether the plan for any machine would put two copies in a process."""
    envs = experiment.resources.envs_per_runner
    if envs == "auto":
        envs = experiment.batch_size // shortest_fragment(experiment, layout.episode_steps)
    shares = (envs > 1 and not is_batched) or evaluates(experiment)
    return shares and not (experiment.env.one_per_process or experiment.env.is_external)
