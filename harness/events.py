"""How a run tells its caller what is happening. The base class ignores it all."""

import logging
from pathlib import Path
from typing import Any

from harness.runs.result import Result
from harness.runs.summary import Summary, TrialSummary


class RunListener:
    def on_plan(self, description: dict[str, Any], run: Path, trials: int) -> None:
        """The checks have passed, the run directory exists, and `trials` trials are to run."""

    def on_trial_update(self, trial: TrialSummary, progress: float, result: Result | None) -> None:
        """A trial has started, ended or given a result. Progress runs from 0 to 1."""

    def on_activity(self, trial: TrialSummary, activity: str) -> None:
        """Called each second of a long iteration, with its progress or what it waits for."""

    def on_final_evaluation(self, text: str, progress: float) -> None:
        """Called as the final evaluation begins, and about each second while it lasts."""

    def on_message(self, message: str) -> None:
        """A line for the user: a warning, a long wait, or a notice that the run is stopping."""

    def on_end(self, summary: Summary, run: Path) -> None:
        """Ray has stopped, and the summary is final."""


class LoggingListener(RunListener):
    """Sends warnings and messages to the `harness` logger, for a caller with no display."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def on_plan(self, description: dict[str, Any], run: Path, trials: int) -> None:
        self._warn(description["warnings"] + description["notes"])
        if not trials:
            self.on_message("Every trial has met its stop. To go on, override stop.RULE=VALUE.")
        elif not description["plan"]["num_gpus"] and (why := description["hardware"]["why_no_gpu"]):
            self.on_message(f"The learner runs on the CPU: {why}")
        if trials and (url := description["listening"]):
            self.on_message(f"Waiting for clients. The trial listens at {url} once it has started.")

    def on_trial_update(self, trial: TrialSummary, progress: float, result: Result | None) -> None:
        if trial.status != "running":
            self._warn(trial.warnings)
        if trial.error:
            self._warn([f"{trial.id} failed: {trial.error}"])

    def on_end(self, summary: Summary, run: Path) -> None:
        self._warn(summary.warnings)

    def on_message(self, message: str) -> None:
        self._logged.add(message)
        logging.getLogger("harness").warning("%s", message)

    def _warn(self, texts: list[str]) -> None:
        for message in (f"Warning: {text}" for text in texts):
            if message not in self._logged:
                self.on_message(message)
