"""Ray's Weights & Biases callback, made to raise what goes wrong in its logging actors."""

from collections.abc import Callable
from typing import Any

import ray
from ray.air.integrations.wandb import WandbLoggerCallback

SECONDS_BEFORE_NOTICE = 10


class WandbLogger(WandbLoggerCallback):
    """Ray waits for each actor to end and never reads its result, so a bad key goes unnoticed."""

    def __init__(self, *arguments: Any, say: Callable[[str], None], **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._say, self._failed = say, set[Any]()

    def log_trial_start(self, trial: Any) -> None:
        self._failed.discard(trial)  # PBT starts a trial again, with a new actor.
        super().log_trial_start(trial)

    def log_trial_result(self, iteration: int, trial: Any, result: dict[str, Any]) -> None:
        if trial not in self._failed:
            super().log_trial_result(iteration, trial, result)
        self._collect(0)

    def log_trial_end(self, trial: Any, failed: bool = False) -> None:
        if trial not in self._failed:
            self._signal_logging_actor_stop(trial=trial)
        self._collect(0)

    def on_experiment_end(self, trials: list[Any], **info: Any) -> None:
        try:
            if not self._collect(SECONDS_BEFORE_NOTICE):
                self._say(f"Waiting up to {self._upload_timeout} s for Weights & Biases.")
                if not self._collect(self._upload_timeout):
                    raise TimeoutError(f"its upload did not end in {self._upload_timeout} s")
        finally:
            self._cleanup_logging_actors(kill_on_timeout=True)

    def _collect(self, seconds: float) -> bool:
        """Drop the actors that end in time, raise any's error, and return whether none is left."""
        futures, errors = list(self._trial_logging_futures.values()), []
        ended, running = ray.wait(futures, num_returns=len(futures), timeout=seconds)
        for future in ended:
            trial = self._logging_future_to_trial.pop(future)
            try:
                ray.get(future)
            except ray.exceptions.RayError as error:
                errors.append(getattr(error, "cause", None) or error)
                self._failed.add(trial)
            self._cleanup_logging_actor(trial)
        if errors:
            raise RuntimeError(str(errors[0]))
        return not running
