"""The main path: inspect, plan, start, fit, summarise."""

import os
import signal
from pathlib import Path
from typing import Any

from harness import backends, usercode
from harness.config import Study
from harness.errors import Interrupted, TrialError
from harness.runs.directory import RunDirectory, check_unused
from harness.runs.summary import Summary
from harness.training import cluster
from harness.training.ledger import Ledger
from harness.training.observer import Observer
from harness.training.prepare import Prepared, prepare
from harness.training.signals import Signals


def check(study: Study) -> dict[str, Any]:
    with cluster.variables(_variables(study)):
        return prepare(study).describe()


def train(study: Study, out: Path | None, observer: Observer) -> tuple[Path, Summary]:
    if out is not None:
        check_unused(out)
    with cluster.variables(_variables(study)), Signals() as signals:
        try:
            prepared = prepare(study)
            run = _create_directory(prepared, out, observer)
            summary = _fit(prepared, run, signals, observer)
        except KeyboardInterrupt:
            raise Interrupted(signals.received or signal.SIGINT) from None
    if summary.status == "interrupted":
        raise Interrupted(signals.received or signal.SIGINT)
    if summary.status == "failed":
        raise TrialError(_failures(summary, run))
    return run.path, summary


def _variables(study: Study) -> dict[str, str]:
    # The plan gives sampling one core a process, and NumPy's idle threads would spin on the rest.
    threads = {"OPENBLAS_NUM_THREADS": os.environ.get("OPENBLAS_NUM_THREADS", "1")}
    return threads | cluster.ENVIRONMENT | backends.ENVIRONMENT[study.experiment.framework]


def _create_directory(prepared: Prepared, out: Path | None, observer: Observer) -> RunDirectory:
    study, description = prepared.study, prepared.describe()
    run = RunDirectory.create(study.experiment.name, out)
    files = {reference: usercode.imported_files(reference) for reference in study.references()}
    run.write_experiment(study.resolved(), files)
    run.write_json("plan.json", description)
    observer.planned(description, run.path)
    return run


def _fit(prepared: Prepared, run: RunDirectory, signals: Signals, observer: Observer) -> Summary:
    ledger = Ledger(prepared, run, observer)
    try:
        with cluster.private_ray(prepared.plan, run.logs / "ray"):
            from harness.training import tuner

            signals.listen()
            signals.patient = True
            tuner.fit(prepared, run, ledger, signals, observer)
    finally:
        ledger.close("interrupted" if signals.received else "failed")
    return ledger.summary


def _failures(summary: Summary, run: RunDirectory) -> str:
    by_error: dict[str, list[str]] = {}
    for trial in summary.trials:
        if trial.status == "failed":
            by_error.setdefault(trial.error or "Tune gave no cause.", []).append(trial.id)
    lines = [f"{', '.join(names)} failed:\n{error}" for error, names in by_error.items()]
    return "\n".join([*lines, f"The full logs are in {run.logs}"])
