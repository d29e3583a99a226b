"""How a run tells its caller what is happening. The base class ignores it all."""

from pathlib import Path
from typing import Any

from harness.runs.summary import Summary, TrialSummary


class Observer:
    def planned(self, description: dict[str, Any], run: Path, trials: int) -> None:
        """The checks have passed, the run directory exists, and so many trials are to run."""

    def changed(self, trial: TrialSummary, progress: float, result: dict[str, Any] | None) -> None:
        """A trial has started, ended or given a result. Progress runs from 0 to 1."""

    def said(self, message: str) -> None:
        """Something is taking long, or the run is stopping."""

    def ended(self, summary: Summary, run: Path) -> None:
        """Ray has stopped, and the summary is final."""
