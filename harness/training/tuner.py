"""Runs the trials on Tune."""

import pickle
from pathlib import Path
from typing import Any

from ray import tune
from ray.exceptions import RayActorError

from harness.errors import TrialError
from harness.runs.directory import RunDirectory
from harness.training.ledger import Ledger
from harness.training.observer import Observer
from harness.training.prepare import Prepared
from harness.training.signals import Signals
from harness.training.trial import Trial


def fit(
    prepared: Prepared, run: RunDirectory, ledger: Ledger, signals: Signals, observer: Observer
) -> None:
    experiment = prepared.study.experiment
    bundles = {name: plan.bundles() for name, plan in prepared.plan.trials.items()}
    trainable = tune.with_resources(
        tune.with_parameters(Trial, jobs=prepared.jobs),
        lambda config: tune.PlacementGroupFactory(bundles[config["trial"]["id"]]),
    )
    # The points are drawn beforehand, so that each is checked before Ray starts.
    points = [
        {"id": trial.id, "seed": trial.seed, **{k: _plain(v) for k, v in trial.params.items()}}
        for trial in prepared.study.trials
    ]
    tune.Tuner(
        trainable,
        param_space={"trial": tune.grid_search(points)},
        tune_config=tune.TuneConfig(
            max_concurrent_trials=prepared.plan.concurrent_trials,
            trial_name_creator=_name,
            trial_dirname_creator=_name,
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=str(run.path),
            stop=_StopOnSignal(signals, ledger, observer),
            callbacks=[_Reporter(ledger)],
            checkpoint_config=tune.CheckpointConfig(
                checkpoint_frequency=experiment.checkpoint.every,
                num_to_keep=experiment.checkpoint.keep,
                checkpoint_at_end=True,
            ),
            verbose=0,
        ),
    ).fit()


def _name(trial: Any) -> str:
    return str(trial.config["trial"]["id"])


def _plain(value: Any) -> Any:
    """A value as TensorBoard's table of parameters takes it."""
    return value if isinstance(value, int | float | str) else str(value)


class _Unsaved:
    """Tune pickles its stopper and callbacks. Ours hold the terminal, which has no pickle."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _StopOnSignal(_Unsaved, tune.Stopper):
    """Each trial ends its iteration and takes a checkpoint. One with no result yet just stops."""

    def __init__(self, signals: Signals, ledger: Ledger, observer: Observer) -> None:
        self._signals, self._ledger, self._observer = signals, ledger, observer
        self._awaited: set[str] | None = None

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return self._signals.received is not None

    def stop_all(self) -> bool:
        if self._signals.received is None:
            return False
        running = {trial.id for trial in self._ledger.running() if trial.iterations}
        if self._awaited is None:
            self._awaited = running
            self._observer.said("Stopping after this iteration's checkpoint. Again to stop now.")
        return not self._awaited & running


class _Reporter(_Unsaved, tune.Callback):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        self._ledger.break_silence()

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._ledger.started(_name(trial))

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **info: Any
    ) -> None:
        self._ledger.reported(_name(trial), result)

    def on_checkpoint(
        self, iteration: int, trials: Any, trial: Any, checkpoint: Any, **info: Any
    ) -> None:
        self._ledger.checkpointed(_name(trial), Path(checkpoint.path))

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._ledger.stopped(_name(trial))

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._ledger.stopped(_name(trial), _cause(trial))


def _cause(trial: Any) -> str:
    # Tune's own getters look in the run directory, to which these files are not copied yet.
    if not trial.pickled_error_file:
        return Path(trial.error_file).read_text()
    error = pickle.loads(Path(trial.pickled_error_file).read_bytes())
    if isinstance(error, RayActorError):
        return (
            "The trial's process died without an exception: a crash in native code, os._exit(), "
            "or too little memory."
        )
    return str(error.cause if isinstance(error.cause, TrialError) else error)
