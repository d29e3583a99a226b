"""Sends the results to MLflow and Weights & Biases."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from ray.tune.logger import LoggerCallback

from harness import redaction
from harness.checks import tracking
from harness.config import Experiment
from harness.runs.directory import RunDirectory
from harness.training.tune.searcher import NotPickled

SECONDS_BEFORE_NOTICE = 10
UPLOAD_SECONDS = 120


def trackers(experiment: Experiment, run: RunDirectory, say: Callable[[str], None]) -> list[Any]:
    found = []
    if mlflow := experiment.tracking.mlflow:
        from harness.training.tune.mlflow_logger import MlflowLogger

        logger: Any = MlflowLogger(
            tracking.mlflow_uri(mlflow) or f"sqlite:///{run.path}/mlflow.db",
            mlflow.experiment or experiment.name,
            {"run": run.path.name},
            has_fixed_params=experiment.search.scheduler != "pbt",
        )
        found.append(TolerantTracker(logger, "mlflow", say))
    if wandb := experiment.tracking.wandb:
        from harness.training.tune.wandb_logger import WandbLogger

        logger = WandbLogger(
            wandb.project or experiment.name,
            run.path.name,
            entity=wandb.entity,
            mode=tracking.wandb_mode(wandb),
            dir=str(run.path),
            # The command line, the output and the working tree may hold secrets.
            settings={"console": "off", "x_disable_meta": True, "disable_git": True},
        )
        found.append(TolerantTracker(logger, "wandb", say))
    return found


class TolerantTracker(NotPickled, LoggerCallback):
    """Turns a tracker's errors into one warning. Tune would end the run at the first."""

    def __init__(self, logger: Any, name: str, say: Callable[[str], None]) -> None:
        self._logger, self._name, self._say = logger, name, say
        self._has_warned = False

    def setup(self, *arguments: Any, **info: Any) -> None:
        with self._warning_on_error():
            self._logger.setup(*arguments, **info)

    def log_trial_start(self, trial: Any) -> None:
        with self._warning_on_error():
            self._logger.log_trial_start(trial)

    def log_trial_result(self, iteration: int, trial: Any, result: dict[str, Any]) -> None:
        with self._warning_on_error():
            self._logger.log_trial_result(iteration, trial, result)

    def log_trial_end(self, trial: Any, failed: bool = False) -> None:
        with self._warning_on_error():
            self._logger.log_trial_end(trial, failed)

    def on_experiment_end(self, trials: list[Any], **info: Any) -> None:
        with self._warning_on_error(), closing(self._logger):
            if not self._logger.wait(SECONDS_BEFORE_NOTICE):
                self._say(f"Waiting up to {UPLOAD_SECONDS} s for tracking.{self._name}.")
                if not self._logger.wait(UPLOAD_SECONDS):
                    raise TimeoutError(f"its upload did not end in {UPLOAD_SECONDS} s")

    @contextmanager
    def _warning_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                cause = redaction.blanked(str(error))[:400]
                self._say(f"Warning: tracking.{self._name} failed, and will lack results: {cause}")
            self._has_warned = True
