"""Runs the unfinished trials as one Tune experiment."""

import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

from ray import tune
from ray.air._internal import usage
from ray.tune.execution import class_cache

from harness.training import cluster, schedulers, tracking
from harness.training.agenda import Agenda
from harness.training.ledger import Ledger
from harness.training.loggers import Loggers
from harness.training.prepare import Prepared
from harness.training.schedulers import name_of
from harness.training.signals import Signals
from harness.training.supervisor import Supervisor
from harness.training.trial import EXCHANGE, Trial


def fit(prepared: Prepared, ledger: Ledger, signals: Signals, moved: dict[str, str]) -> None:
    """`moved` renames the user's files for a cluster. Raises what stopped the whole run."""
    experiment, run = prepared.study.experiment, ledger.run
    is_pbt = experiment.search.scheduler == "pbt"
    at_once = len(ledger.unfinished) if is_pbt else prepared.plan.concurrent_trials
    agenda = Agenda(prepared.study, ledger, at_once)
    supervisor = Supervisor(prepared, ledger, agenda, signals, moved)
    tuner = tune.Tuner(
        tune.with_resources(Trial, _Resources(supervisor.reserve)),
        tune_config=tune.TuneConfig(
            search_alg=agenda,
            scheduler=schedulers.scheduler_for(experiment.search, ledger),
            num_samples=-1,
            reuse_actors=is_pbt,
            trial_name_creator=name_of,
            trial_dirname_creator=name_of,
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=str(run.path),
            stop=supervisor,
            callbacks=[
                supervisor,
                Loggers(run),
                *tracking.trackers(experiment, run, ledger.observer.said),
            ],
            checkpoint_config=tune.CheckpointConfig(num_to_keep=3, checkpoint_at_end=False),
            verbose=0,
        ),
    )
    variables = {
        "TUNE_MAX_PENDING_TRIALS_PG": str(at_once),
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        # The newer output prints a banner, with an endless number of trials, at any verbosity.
        "RAY_AIR_NEW_OUTPUT": "0",
    }
    try:
        # To tag usage statistics, which are off, Tune would import every tracker's package.
        with (
            cluster.variables(variables),
            mock.patch.object(usage, "tag_callbacks"),
            nullcontext() if experiment.resources.address else _with_idle_workers(),
        ):
            tuner.fit()
    finally:
        shutil.rmtree(run.path / "tune" / EXCHANGE, ignore_errors=True)
    if supervisor.failure:
        raise supervisor.failure


def _with_idle_workers() -> AbstractContextManager[Any]:
    """Tune's variables would need a new process for each trial and runner, though Ray has started
    one for each core. A private Ray's workers have our variables already."""
    return mock.patch.multiple(class_cache, DEFAULT_ENV_VARS={}, ENV_VARS_TO_PROPAGATE=set())


class _Resources:
    """Tune pickles the trial's class with this function, and calls the copy in this process."""

    _current: Callable[[str], Any]

    def __init__(self, reserve: Callable[[str], Any]) -> None:
        _Resources._current = reserve

    def __call__(self, config: dict[str, Any]) -> Any:
        return _Resources._current(config["trial"]["id"])
