"""How a run tells its caller what is happening. The base class ignores it all."""

from pathlib import Path
from typing import Any

from harness.runs.summary import Summary, TrialSummary


class Observer:
    def planned(self, description: dict[str, Any], run: Path) -> None:
        """The checks have passed, and the run directory exists."""

    def changed(self, trial: TrialSummary, progress: float) -> None:
        """A trial has started, ended or finished an iteration. Progress runs from 0 to 1."""

    def said(self, message: str) -> None:
        """Something is taking long, or the run is stopping."""

    def ended(self, summary: Summary, run: Path) -> None:
        """Ray has stopped, and the summary is final."""
