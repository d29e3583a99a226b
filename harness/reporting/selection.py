"""Opens the runs that a user names, one by one or by their folder."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.config import Study
from harness.config.document import leaves, native_path
from harness.errors import ConfigError
from harness.reporting.history import History
from harness.reporting.listing import find_runs
from harness.runs.reader import Location, StoredRun
from harness.runs.s3.mirror import is_address
from harness.runs.trial_directory import RESULTS, TrialDirectory


@dataclass(frozen=True)
class RunResults:
    run: StoredRun
    study: Study
    histories: dict[str, History]
    """By trial id."""
    settings: dict[str, Any]
    """As stored, keyed by their paths."""

    @classmethod
    def read(
        cls, location: Location, history_of: Callable[[TrialDirectory], History] = History
    ) -> "RunResults":
        run = StoredRun.open(location)
        study = run.study()  # It checks the summary against the settings.
        trials = run.summary.trials
        histories = {t.id: history_of(run.directory.trial(t.id)) for t in trials}
        return cls(run, study, histories, dict(leaves(run.document().data)))

    @property
    def warnings(self) -> list[str]:
        return self.run.warnings + [
            f"{each.trial.path / RESULTS} has lines that cannot be read: {each.unreadable_lines}."
            for each in self.histories.values()
            if each.unreadable_lines
        ]


def open_runs(locations: Sequence[Location]) -> tuple[list[RunResults], list[str]]:
    """The runs, and warnings. A damaged run is an error, unless it was found in a folder."""
    runs, left_out = [], list[str]()
    for location in locations:
        if not (inside := runs_inside(location, left_out)):
            runs.append(RunResults.read(location))
        for path in inside:
            try:
                runs.append(RunResults.read(path))
            except ConfigError as error:
                left_out.append(f"{path} is left out. {error}")
    if not runs:
        raise ConfigError("\n".join(["There is no run to read.", *left_out]))
    runs = list({each.run.path: each for each in runs}.values())
    return runs, left_out + [text for each in runs for text in each.warnings]


def runs_inside(location: Location, warnings: list[str] | None = None) -> list[Path]:
    """The runs below a folder that is not a run itself."""
    if is_address(location):
        return []
    folder = native_path(os.fspath(location))
    return [each for each in find_runs(folder, warnings) if each != folder]


def short_names(runs: Sequence[StoredRun], *, may_be_experiment: bool = True) -> list[str]:
    """The shortest names that tell the runs apart."""
    top = os.path.commonpath([run.path.parent for run in runs]) if runs else ""
    ways = [[run.summary.name for run in runs]] * may_be_experiment
    ways += [[run.path.name for run in runs], [str(run.path.relative_to(top)) for run in runs]]
    return next(names for names in ways if len(set(names)) == len(names))
