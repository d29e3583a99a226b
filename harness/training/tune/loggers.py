"""Tune's TensorBoard logger and our progress.csv, writing straight to the run directory.

result.json is the authoritative copy. After a kill these files may be ahead of it, so they are
rewritten from it whenever a trial starts.
"""

import sys
from contextlib import suppress
from typing import Any

from ray import tune
from ray.tune import logger

from harness.runs.directory import RunDirectory
from harness.training.tune.progress_table import ProgressTable
from harness.training.tune.recorder import RunRecorder
from harness.training.tune.schedulers import name_of
from harness.training.tune.searcher import NotPickled


class _LoggedTrial:
    """Stands in for Tune's trial, whose path would send the loggers to a temporary folder."""

    def __init__(self, trial: Any, run: RunDirectory) -> None:
        self.folder = run.trial(name_of(trial))
        self.local_path, self.evaluated_params = str(self.folder.path), trial.evaluated_params
        self.table = ProgressTable(self.folder)

    def init_local_path(self) -> None:
        self.folder.create()


class Loggers(NotPickled, tune.Callback):
    def __init__(self, recorder: RunRecorder) -> None:
        self._recorder, self._tensorboard = recorder, _tensorboard_logger()
        self._open: dict[str, _LoggedTrial] = {}
        self._unlogged: list[tuple[Any, Any]] = []

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        if trial.trial_id in self._open:
            return
        logged = self._open[trial.trial_id] = _LoggedTrial(trial, self._recorder.run)
        with suppress(OSError):  # The recorder reports a full disk.
            for file in logged.folder.path.glob("events.out.tfevents.*"):
                file.unlink()
            logged.init_local_path()
            self._recorder.run.check_room()
            logged.table.rewrite()
            for row in logged.folder.rows():
                self._plot(iteration, logged, row)

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **info: Any
    ) -> None:
        self._unlogged.append((trial, dict(result)))  # Tune adds to its own afterwards.

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        """By now the trial is at its next iteration, and does not wait for this."""
        results, self._unlogged = self._unlogged, []
        for trial, result in results:
            logged, run = self._open[trial.trial_id], self._recorder.run
            with suppress(OSError):
                run.check_room()
                if logged.folder == run.trial(name_of(trial)):  # Not if the run has moved.
                    logged.table.add(result)
                    self._plot(iteration, logged, result)

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self.on_step_end(iteration, trials)
        if logged := self._open.pop(trial.trial_id, None):
            with suppress(OSError):
                self._tensorboard.log_trial_end(logged)
                logged.table.complete()

    on_trial_error = on_trial_complete

    def on_experiment_end(self, trials: Any, **info: Any) -> None:
        for trial in trials:
            self.on_trial_complete(0, trials, trial)

    def _plot(self, iteration: int, logged: _LoggedTrial, row: dict[str, Any]) -> None:
        """TensorBoard's logger would try to make a histogram of the warnings."""
        self._tensorboard.log_trial_result(iteration, logged, row | {"warnings": []})


def _tensorboard_logger() -> Any:
    """Create the TensorBoard logger without letting it spend seconds on importing PyTorch."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import tensorboardX  # type: ignore[import-untyped]  # noqa: F401
        finally:
            del sys.modules["torch"]
    return logger.TBXLoggerCallback()
