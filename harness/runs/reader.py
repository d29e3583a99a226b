"""Reads a run directory, wherever it was made and whether or not it is still being written."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from typing_extensions import TypedDict

from harness import redaction
from harness.config import Experiment, Study, Trial, variables
from harness.config.document import Document, is_within, leaves, native_path
from harness.config.loading import expand
from harness.config.sweep import params_in
from harness.errors import ConfigError
from harness.runs import atomic, checkpoint
from harness.runs.directory import EXPERIMENT, PLAN, SUMMARY, RunDirectory
from harness.runs.s3 import bucket_copy
from harness.runs.s3.mirror import is_address
from harness.runs.summary import Status, Summary, TrialSummary, is_finished
from harness.runs.trial_directory import CheckpointInfo, best_of, record_checkpoints, task_of

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class StoredRun:
    directory: RunDirectory
    summary: Summary
    plan: dict[str, Any]
    """The content of plan.json."""
    warnings: list[str] = field(default_factory=list)
    is_rebuilt: bool = False
    """Whether summary.json was unreadable, and the summary was rebuilt from the trial folders."""

    @classmethod
    def open(cls, location: Location) -> "StoredRun":
        text = os.fspath(location)
        path = bucket_copy.of(text) if is_address(text) else native_path(text)
        has_results = os.path.isfile(path / SUMMARY) or os.path.isfile(path / PLAN)
        if not (os.path.isfile(path / EXPERIMENT) and has_results):
            inside = sorted(each.parent for each in path.glob(f"*/{SUMMARY}"))
            hint = f" Name one of those in it, such as {inside[-1]}." if inside else ""
            raise ConfigError(f"{location} is no run: it lacks {EXPERIMENT} or {SUMMARY}.{hint}")
        directory, warnings = RunDirectory(path.resolve()), []
        try:
            plan = atomic.read_json(path / PLAN, dict[str, Any])
            atomic.checked(plan, _Plan, PLAN)
        except ConfigError:
            plan = {}  # A run can be used without its plan.
        try:
            if is_address(text):  # It may be training on another machine, whose lock is not here.
                summary = Summary.read(path / SUMMARY)
            else:
                summary = Summary.current(directory)
        except atomic.Unreadable as error:
            summary = _rebuilt(directory, plan)
            warnings.append(f"{error} It is rebuilt from the trial folders.")
        _hide_secrets(directory.path, summary)
        return cls(directory, summary, plan, warnings, is_rebuilt=bool(warnings))

    @property
    def path(self) -> Path:
        return self.directory.path

    def document(self) -> Document:
        """The stored settings, without those that belong to the machine that it ran on."""
        return _document(self.path)

    @property
    def concurrent_trials(self) -> int:
        return int(self.plan.get("plan", {}).get("concurrent_trials") or 1)

    def study(self) -> Study:
        study = expand(self.document().without([("resources",)]))
        _check_agreement(self.summary, study, self.path / SUMMARY)
        self.summary.is_population = study.experiment.search.scheduler == "pbt"
        return study

    def trial_at(self, study: Study, name: str, params: dict[str, Any] | None = None) -> Trial:
        """A trial of the study, with the values that Optuna or PBT gave it."""
        trial = next(each for each in study.trials if each.id == name)
        params = variables.hidden(params or {})
        params = params or next((t.params for t in self.summary.trials if t.id == name), {})
        if not (study.extremes and params):
            return trial
        return study.with_params(trial, study.with_local_paths(params))

    def experiment_of(
        self, name: str, params: dict[str, Any] | None = None, overrides: Sequence[str] = ()
    ) -> Experiment:
        """One trial's settings, as an experiment of its own."""
        trial = self.trial_at(self.study(), name, params)
        document = self.document().without([("resources",), ("search",)])
        for path, value in (trial.params | {"seeds": [trial.seed]}).items():
            document = document.assign(path, value, document.source)
        experiment = expand(document, overrides).experiment
        refuse_other_framework(trial.experiment, experiment)
        return experiment

    def choose(
        self, trial: str | None = None, iteration: int | None = None
    ) -> tuple[str, CheckpointInfo]:
        """The best checkpoint, among those of a trial or an iteration if one is named."""
        study = self.study()  # It refuses an edited id, which would seem to have no checkpoint.
        names = [each.id for each in self.summary.trials]
        if trial is not None:
            wanted = f"trial_{int(trial):03d}" if trial.isdecimal() else trial
            if wanted not in names:
                raise ConfigError(f"{self.path} has no {trial}. It has: {', '.join(names)}.")
            names = [wanted]
        elif text := unlike_tasks(study):
            self.warnings.append(f"{text} Or name a trial.")
        kept: set[int] = set()
        for entry in (each for each in self.summary.ranked() if each.id in names):
            if found := self._without_reading_others(entry, iteration):
                return entry.id, self._best_of(entry, [found])
            valid, damaged = self.directory.trial(entry.id).checkpoints()
            self.warnings.extend(f"{text} It is passed over." for text in damaged.values())
            kept.update(each.iteration for each in valid)
            if matching := [each for each in valid if iteration in (None, each.iteration)]:
                return entry.id, self._best_of(entry, matching)
        if not kept:
            raise ConfigError(" ".join([f"{self.path} has no whole checkpoint.", *self.warnings]))
        listed = ", ".join(map(str, sorted(kept)))
        raise ConfigError(f"No checkpoint of iteration {iteration} is kept. There are: {listed}.")

    def _without_reading_others(
        self, entry: TrialSummary, iteration: int | None
    ) -> CheckpointInfo | None:
        """The iteration's checkpoint. In a bucket, where each is a download, also the best."""
        best = (entry.best_checkpoint or "").rpartition("_")[2]
        if iteration is None and best.isdecimal() and bucket_copy.holds(self.path):
            iteration = int(best)
        folder = self.directory.trial(entry.id)
        return None if iteration is None else folder.checkpoint_at(iteration)

    def _best_of(self, entry: TrialSummary, stored: Sequence[CheckpointInfo]) -> CheckpointInfo:
        named = (each for each in stored if each.path == self.path / (entry.best_checkpoint or ""))
        best = next(named, None) or best_of(stored)
        if not self.directory.trial(entry.id).is_current(best.iteration):
            self.warnings.append(
                f"Iteration {best.iteration} of {entry.id} was trained before a resume changed "
                f"the task. The settings of that time are in {self.path / 'history'}."
            )
        return best


class _Trials(TypedDict):
    trials: dict[str, dict[str, Any]]


class _Plan(TypedDict, total=False):
    """What is read back from plan.json."""

    plan: _Trials
    data: dict[str, str]
    task: dict[str, Any]
    fingerprints: dict[str, str]
    kl_coeffs: dict[str, float]


def _document(run: Path) -> Document:
    document = Document.read(run / EXPERIMENT, in_run=True)
    resources = document.data.get("resources")
    if isinstance(resources, dict):
        resources.pop("address", None)
        if resources.get("gpu") == "required" or os.environ.get("HARNESS_GPU"):
            resources.pop("gpu", None)
    return document


def _hide_secrets(run: Path, summary: Summary) -> None:
    """An older run has them in its searched values, and may have them in its messages."""
    if any(trial.error or trial.warnings for trial in summary.trials) or summary.warnings:
        with suppress(ConfigError):
            _document(run)  # Reading the settings makes their secrets known.
        summary.warnings = list(map(redaction.blanked, summary.warnings))
    for trial in summary.trials:
        trial.params = variables.hidden(trial.params)
        trial.error = trial.error and redaction.blanked(trial.error)
        trial.warnings = list(map(redaction.blanked, trial.warnings))


def unlike_tasks(study: Study) -> str | None:
    """A warning if the search changes the environment that the trials are scored on."""
    space = study.experiment.search.space
    pinned = dict(leaves(study.experiment.evaluation.args, ("env", "args")))
    unpinned = [p for p in space if p.startswith("env.args.") and not is_within(p, pinned)]
    if not (unpinned and len(study.trials) > len(study.experiment.seeds)):
        return None
    setting = unpinned[0].replace("env.args", "evaluation.args", 1)
    return (
        f"Each trial is scored with its own {', '.join(unpinned)}, so the best may only have the "
        f"easiest task. To judge all on one, train or resume with --set {setting}=VALUE."
    )


def run_of(location: Location) -> tuple[Location, bool]:
    """The run, and whether the location is one of its checkpoints."""
    path = native_path(os.fspath(location)).resolve()
    if not is_address(location) and (path / checkpoint.METADATA).exists() and len(path.parents) > 2:
        return path.parents[2], True
    return location, False


def open_checkpoint(
    location: Location, trial: str | None = None, iteration: int | None = None
) -> tuple[StoredRun, str, CheckpointInfo]:
    """A run's best checkpoint, or the one whose folder within a run is given."""
    folder, is_checkpoint = run_of(location)
    if is_checkpoint:
        path = native_path(os.fspath(location)).resolve()
        trial, iteration = path.parent.name, checkpoint.read(path).iteration
    run = StoredRun.open(folder)
    return run, *run.choose(trial, iteration)


def _rebuilt(run: RunDirectory, plan: dict[str, Any]) -> Summary:
    """The summary, from the trial folders."""
    study = expand(_document(run.path).without([("resources",)]))
    trials = [_entry_of(run, study, plan, trial) for trial in study.trials]
    status: Status = "finished" if all(t.status == "finished" for t in trials) else "interrupted"
    return replace(Summary.of(study.experiment), status=status, trials=trials)


def _check_agreement(summary: Summary, study: Study, file: Path) -> None:
    """Refuse a summary that no longer agrees with the settings, as it would mix up trials."""
    trials, seen = {trial.id: trial for trial in study.trials}, set()
    for number, entry in enumerate(summary.trials):
        trial, space = trials.get(entry.id), study.experiment.search.space
        if trial is None:
            last = study.trials[-1].id
            key, problem = "id", f"the seeds and search of {EXPERIMENT} end at {last}"
        elif entry.id in seen:
            key, problem = "id", "so is an earlier trial's"
        elif entry.seed != trial.seed:
            key, problem = "seed", f"the seeds of {EXPERIMENT} give {entry.id} {trial.seed}"
        elif entry.params and entry.params.keys() != space.keys():
            key, problem = "params", f"search.space in {EXPERIMENT} has {list(space)}"
        elif not study.extremes and _numbers(entry.params) - _numbers(trial.params):
            key, problem = "params", f"search.space in {EXPERIMENT} gives {trial.params}"
        else:
            seen.add(entry.id)
            continue
        raise ConfigError(
            f"{file}: trials.{number}.{key} is {getattr(entry, key)!r:.200}, but {problem}. Undo "
            f"the edit. If it was in {file.name}, you can also delete that, and it is rebuilt."
        )


def _numbers(params: dict[str, object]) -> set[tuple[str, float]]:
    """Only the numbers are compared. A string may be a path, which differs between machines."""
    return {(key, value) for key, value in params.items() if isinstance(value, int | float)}


def _entry_of(run: RunDirectory, study: Study, plan: dict[str, Any], trial: Trial) -> TrialSummary:
    folder = run.trial(trial.id)
    params = {} if study.experiment.search.searcher == "optuna" else trial.params
    sampler = plan.get("plan", {}).get("trials", {}).get(trial.id, {}).get("sampler", "columnar")
    entry = TrialSummary(trial.id, params, trial.seed, sampler, "interrupted")
    entry.set_score_metric(study.experiment)
    rows, changes, (valid, _) = folder.results(), folder.changes(), folder.checkpoints()
    for row in rows:
        entry.update(row, task_of(row.iterations, changes))
    record_checkpoints(entry, valid, run.path)
    if config := rows[-1].config if rows else None:
        entry.seed = config["trial"].get("seed", entry.seed)
        if study.extremes and study.experiment.search.space.keys() <= config["trial"].keys():
            entry.params = params_in(config, study.experiment.search)
    entry.stopped_early = folder.is_stopped_early()
    current = study.with_params(trial, study.with_local_paths(entry.params or trial.params))
    if is_finished(entry, current.experiment.stop, folder.is_current(entry.iterations)):
        entry.status = "finished"
    return entry


def refuse_other_framework(trained: Experiment, wanted: Experiment) -> None:
    """Only the built-in network's weights are the same in both."""
    if trained.has_custom_model and wanted.framework != trained.framework:
        raise ConfigError(
            f"framework cannot change for this run: its model.custom is for {trained.framework}."
        )
