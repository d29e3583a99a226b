"""Tune's TensorBoard logger and our progress.csv, writing straight to the run directory.

result.json is the record. After a kill these files may be ahead of it, so each start of a trial
writes them anew.
"""

import sys
from contextlib import suppress
from typing import Any

from ray import tune
from ray.tune import logger

from harness.runs.directory import RunDirectory
from harness.runs.progress_table import ProgressTable
from harness.training.tune.recorder import RunRecorder
from harness.training.tune.schedulers import name_of
from harness.training.tune.searcher import NotPickled

_DERIVED = ("events.out.tfevents.*", "error.txt", "error.pkl")


class _InTheRun:
    """A trial as the loggers see it. Tune's own would have them write in a temporary folder."""

    checkpoint = None

    def __init__(self, trial: Any, run: RunDirectory) -> None:
        self.folder = run.trial(name_of(trial))
        self.local_path, self.evaluated_params = str(self.folder.path), trial.evaluated_params
        self.table = ProgressTable(self.folder)

    def init_local_path(self) -> None:
        self.folder.create()


class Loggers(NotPickled, tune.Callback):
    def __init__(self, recorder: RunRecorder) -> None:
        self._recorder, self._open, self._board = recorder, dict[str, _InTheRun](), _board()

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        if trial.trial_id in self._open:
            return
        ours = self._open[trial.trial_id] = _InTheRun(trial, self._recorder.run)
        with suppress(OSError):  # The ledger reports a full disk.
            for file in (file for each in _DERIVED for file in ours.folder.path.glob(each)):
                file.unlink()
            ours.init_local_path()
            logger.JsonLoggerCallback().update_config(ours, trial.config)
            self._recorder.run.check_room()
            ours.table.rewrite()
            for row in ours.folder.rows():
                self._board.log_trial_result(iteration, ours, row)

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: Any, **info: Any
    ) -> None:
        ours = self._open[trial.trial_id]
        with suppress(OSError):
            self._recorder.run.check_room()
            if ours.folder == self._recorder.run.trial(name_of(trial)):  # Or the run has moved.
                ours.table.add(result)
                self._board.log_trial_result(iteration, ours, result)

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        if ours := self._open.pop(trial.trial_id, None):
            with suppress(OSError):
                self._board.log_trial_end(ours)

    on_trial_error = on_trial_complete

    def on_experiment_end(self, trials: Any, **info: Any) -> None:
        for trial in trials:
            self.on_trial_complete(0, trials, trial)


def _board() -> Any:
    """tensorboardX would spend seconds importing PyTorch, only to know a tensor if it met one."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import tensorboardX  # type: ignore[import-untyped]  # noqa: F401
        finally:
            del sys.modules["torch"]
    return logger.TBXLoggerCallback()
