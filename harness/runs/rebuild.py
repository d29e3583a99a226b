"""Checks summary.json against the settings, and rebuilds it from the trial folders."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.config import Study, Trial
from harness.config.sweep import params_in
from harness.errors import ConfigError
from harness.runs.directory import EXPERIMENT, RunDirectory
from harness.runs.summary import Status, Summary, TrialSummary, is_finished
from harness.runs.trial_directory import record_checkpoints, task_of


def rebuild(run: RunDirectory, study: Study, plan: dict[str, Any]) -> Summary:
    experiment = study.experiment
    trials = [_entry(run, study, plan, trial) for trial in study.trials]
    is_done = all(each.status == "finished" for each in trials)
    status: Status = "finished" if is_done else "interrupted"
    return replace(Summary.of(experiment), status=status, trials=trials)


def check_agreement(summary: Summary, study: Study, file: Path) -> None:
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


def _entry(run: RunDirectory, study: Study, plan: dict[str, Any], trial: Trial) -> TrialSummary:
    folder = run.trial(trial.id)
    params = {} if study.experiment.search.searcher == "optuna" else trial.params
    sampler = plan.get("plan", {}).get("trials", {}).get(trial.id, {}).get("sampler", "columnar")
    entry = TrialSummary(trial.id, params, trial.seed, sampler, "interrupted")
    entry.set_score_metric(study.experiment)
    rows, changes, (valid, _) = folder.results(), folder.changes(), folder.checkpoints()
    for row in rows:
        entry.update(row, task_of(row.iterations, changes))
    if valid:
        record_checkpoints(entry, valid, run.path)
    if config := rows[-1].config if rows else None:
        entry.seed = config["trial"].get("seed", entry.seed)
        if study.extremes and study.experiment.search.space.keys() <= config["trial"].keys():
            entry.params = params_in(config, study.experiment.search)
    entry.stopped_early = folder.is_stopped_early()
    stop = study.with_params(
        trial, study.with_local_paths(entry.params or trial.params)
    ).experiment.stop
    if is_finished(entry, stop, folder.is_current(entry.iterations)):
        entry.status = "finished"
    return entry
