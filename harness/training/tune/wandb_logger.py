"""Ray's Weights & Biases callback, made to raise what goes wrong in its logging actors."""

from typing import Any

import ray
from ray.air.integrations.wandb import WandbLoggerCallback

from harness.cluster.ray_patches import WandbActors


class WandbLogger(WandbLoggerCallback):
    """Ray waits for each actor to end and never reads its result, so a bad key goes unnoticed."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._failed = set[Any]()
        WandbActors(self).work_in(named["dir"])

    def log_trial_start(self, trial: Any) -> None:
        self._failed.discard(trial)  # PBT starts a trial again, with a new actor.
        super().log_trial_start(trial)

    def log_trial_result(self, iteration: int, trial: Any, result: dict[str, Any]) -> None:
        if trial not in self._failed:
            super().log_trial_result(iteration, trial, result)
        self.wait(0)

    def log_trial_end(self, trial: Any, failed: bool = False) -> None:
        if trial not in self._failed:
            WandbActors(self).ask_to_finish(trial)
        self.wait(0)

    def close(self) -> None:
        WandbActors(self).kill_all()

    def wait(self, seconds: float) -> bool:
        """Wait for the actors, raise the first one's error, and return whether all have ended."""
        actors = WandbActors(self)
        futures, errors = actors.futures(), []
        ended, running = ray.wait(futures, num_returns=len(futures), timeout=seconds)
        for future in ended:
            trial = actors.remove(future)
            try:
                ray.get(future)
            except ray.exceptions.RayError as error:
                errors.append(getattr(error, "cause", None) or error)
                self._failed.add(trial)
        if errors:
            raise RuntimeError(str(errors[0]))
        return not running
