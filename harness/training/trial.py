"""One trial, as Tune runs it in a process of its own."""

import logging
import time
from functools import cached_property
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.result import AUTO_RESULT_KEYS

from harness import backends
from harness.backends.protocol import Job, Trainer
from harness.config.settings import Stop
from harness.errors import TrialError, explain
from harness.runs import checkpoint

_TUNES_OWN = {*AUTO_RESULT_KEYS, "config", "training_iteration", "trial_id"}


def progress(stop: Stop, result: dict[str, Any]) -> float:
    """How far along the nearest rule is: 1 when one is met. A return counts only once reached."""
    shares = [0.0]
    for limit, reached in (
        (stop.iterations, result["iterations"]),
        (stop.env_steps, result["env_steps"]),
        (stop.time, result["seconds"]["total"]),
    ):
        if limit:
            shares.append(reached / limit)
    if stop.return_ is not None and result["return_mean"] is not None:
        shares.append(float(result["return_mean"] >= stop.return_))
    return min(1.0, max(shares))


class Trial(tune.Trainable):
    def setup(self, config: dict[str, Any], jobs: dict[str, Job]) -> None:
        self._job = jobs[config["trial"]["id"]]
        self._seconds = 0.0

    @cached_property
    def _trainer(self) -> Trainer:
        """Built on first use: Ray reduces an exception in a constructor to "the actor died"."""
        return backends.build(self._job)

    def step(self) -> dict[str, Any]:
        try:
            trainer = self._trainer
            started = time.monotonic()
            result = {key: v for key, v in trainer.train().items() if key not in _TUNES_OWN}
        except (Exception, SystemExit) as error:
            logging.getLogger(__name__).exception("The trial failed")
            raise TrialError(explain(error)) from None
        self._seconds += time.monotonic() - started
        result["iterations"] = self.iteration + 1
        result["seconds"]["total"] = self._seconds
        result["progress"] = progress(self._job.experiment.stop, result)
        result["done"] = result["progress"] >= 1
        # TensorBoard's horizontal axis.
        result["timesteps_total"] = result["env_steps"]
        return result

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        snapshot = self._trainer.snapshot()
        snapshot.facts["seconds"] = self._seconds
        checkpoint.write(snapshot, Path(checkpoint_dir))

    def load_checkpoint(self, checkpoint_dir: Any) -> None:
        snapshot = checkpoint.read(Path(checkpoint_dir))
        self._trainer.load_snapshot(snapshot)
        self._seconds = snapshot.facts["seconds"]

    def cleanup(self) -> None:
        if "_trainer" in vars(self):
            self._trainer.stop()
