"""Gives a stored run its final evaluation, if it has had none or baselines are added to it."""

import json
import logging
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from harness import backends, environ, processes
from harness.config import Study
from harness.config.document import paths_of
from harness.config.loading import expand
from harness.config.yaml_io import read_file
from harness.errors import ConfigError
from harness.inference import baselines, loading
from harness.inference.evaluation import STORED_IN_THE_RUN
from harness.inference.final import judge
from harness.runs import migrate
from harness.runs.directory import EXPERIMENT, SUMMARY, blanking_logs
from harness.runs.files import sources
from harness.runs.reader import Location, StoredRun, refuse_other_framework, run_of
from harness.runs.s3.mirror import is_address

_SECONDS_BETWEEN_LINES = 5
_MEANS = ("framework", "resources.env_runners")
"""These change how the episodes are played, and not which."""
_log = logging.getLogger(__name__)


def judge_if_due(location: Location, iteration: int | None, overrides: Sequence[str]) -> list[str]:
    """Play and store the final evaluation, if it is missing or outdated. Returns warnings."""
    asked = [each for each in overrides if each.strip().startswith(STORED_IN_THE_RUN)]
    folder, is_checkpoint = run_of(location)
    if not asked and (is_checkpoint or iteration is not None or is_address(location)):
        return []
    run = StoredRun.open(folder)
    before, document = run.study(), run.document().without([("resources",)])
    means = [each for each in overrides if paths_of([each])[0] in _MEANS]
    study = expand(document, asked + means)
    refuse_other_framework(before.experiment, study.experiment)
    has_checkpoints = any(run.path.glob("tune/*/checkpoint_*"))
    is_new = study.experiment.baselines != before.experiment.baselines
    has_number = "evaluation.final_episodes" in study.document.overridden
    others = [each for each in overrides if each not in asked + means]
    if has_number and others:
        raise ConfigError(
            f"The final evaluation would ignore --set {others[0]}, as it has the run's settings. "
            "`harness resume RUN --set evaluation.KEY=VALUE` changes those, and plays it again."
        )
    is_wanted, has_had_one = judge.is_wanted(study.experiment), bool(run.summary.final_seconds)
    is_due = (is_new or (is_wanted and has_number)) if has_had_one else is_wanted
    if not (has_checkpoints and (is_due or is_new)):
        return []
    backends.require_for_acting(study.experiment)
    with ExitStack() as stack:
        try:
            if is_address(location):
                raise ConfigError("It is in a bucket, where `harness resume` does that.")
            stack.enter_context(run.directory.held())
        except ConfigError as error:
            if has_number:
                raise ConfigError(f"The final evaluation cannot be stored. {error}") from None
            return [f"No final evaluation is stored in the run. {error}"]
        run = StoredRun.open(folder)  # Read it again, now that we hold the lock.
        try:
            if is_new and backends.can_fork():  # The workers' parent must run no user code.
                processes.isolated(_add_baselines, run, study, asked)
            elif is_new:
                _add_baselines(run, study, asked)
            return _judge(run, study, is_again=has_number) if is_due else []
        except OSError as error:
            raise ConfigError(f"Cannot write to {run.path}: {error.strerror}.") from None


def unless_judged(location: Location, iteration: int | None) -> list[str]:
    """A warning if the best checkpoint is wanted of a run that has yet to choose it."""
    folder, is_checkpoint = run_of(location)
    if is_checkpoint or iteration is not None or is_address(location):
        return []
    run = StoredRun.open(folder)
    if run.summary.final_seconds or not judge.is_wanted(run.study().experiment):
        return []
    return [
        "The run has had no final evaluation, so training's scores chose this checkpoint. "
        "`harness evaluate RUN` gives it one."
    ]


def _add_baselines(run: StoredRun, study: Study, overrides: Sequence[str]) -> None:
    """Try them, and store them with a copy of their code."""
    with environ.restored(), loading.playable(run.path, None, None, 0, overrides) as host:
        baselines.check(host.experiment, host.layout, host.variant)
        moved = sources.copy(run.path, study)
    stored, _ = read_file(file := run.path / EXPERIMENT, in_run=True)
    migrate.settings(stored, file)
    run.directory.write_experiment(stored | {"baselines": study.experiment.baselines}, moved)


def _judge(run: StoredRun, study: Study, *, is_again: bool) -> list[str]:
    experiment, summary, last_line = study.experiment, run.summary, -math.inf

    def show(text: str, _: float) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            _log.info("%s", text)
            last_line = time.monotonic()

    finals = [trial.final for trial in summary.trials if trial.checkpoint or trial.final]
    earlier = finals[0] if finals and all(finals) and not is_again else None
    with (
        sources.in_use(study.trials[0].experiment, run.path),
        blanking_logs(lambda: run.directory),
        judge.Judge(experiment, run.directory, preloads=False) as own,
    ):
        request = judge.request_for(run, summary, experiment, is_cold=True)
        if earlier:
            request = replace(request, episodes=earlier.episodes, keeps_picks=True)
        own.judge(request, summary, show)
    if summary.final_seconds:
        _store(run)
        stored = run.path / SUMMARY
        _log.info("The final evaluation is stored in %s", stored, extra={"summary": summary})
    judge.raise_if_crashed(summary)
    return run.warnings + summary.warnings


def _store(run: StoredRun) -> None:
    """The rest of summary.json stays as it is, in the format that it has."""
    if run.is_rebuilt:
        run.directory.set_aside(SUMMARY)
    now = run.summary.to_json()
    stored: Any = now if run.is_rebuilt else json.loads((run.path / SUMMARY).read_bytes())
    stored |= {key: now[key] for key in ("final_seconds", "warnings", "best_trial")}
    for old, trial in zip(stored["trials"], now["trials"], strict=True):
        old |= {key: trial[key] for key in ("final", "best_checkpoint", "diagnosis")}
    run.directory.write_json(SUMMARY, stored)
    if (run.path / "report.html").exists():
        from harness.reporting import report

        report.write_in_run(run.path, _log.info)
