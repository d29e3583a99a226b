"""The content of the live page: a folder's runs, and the report of those that are chosen."""

import glob
import hashlib
import os
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness.config.yaml_io import read_file
from harness.errors import ConfigError
from harness.reporting import page, playing
from harness.reporting.configuration import configurations_of
from harness.reporting.history import History
from harness.reporting.listing import Overview, find_runs, overview_of
from harness.reporting.plots import Plots
from harness.reporting.progress import Progress
from harness.reporting.ranking import rank
from harness.reporting.selection import RunResults
from harness.runs.directory import EXPERIMENT, SUMMARY
from harness.runs.trial_directory import RESULTS, TrialDirectory

CHOSEN_BY_DEFAULT = 6


class Row(NamedTuple):
    name: str
    overview: Overview
    progress: Progress | None
    is_chosen: bool


class LiveFolder:
    """Reads only what has changed since the last time that it was asked."""

    def __init__(self, folder: Path) -> None:
        self.path = folder.resolve()
        self._lock = threading.Lock()
        self._overviews: dict[Path, tuple[object, Overview]] = {}
        self._histories: dict[Path, History] = {}
        self._results: dict[Path, tuple[object, RunResults | str]] = {}

    def content(self, names: Sequence[str] | None, known_version: str = "") -> dict[str, Any]:
        """`names` choose among the listed runs. Default: those running, and then the newest.

        The report is left out if it is still the version that the caller has.
        """
        with self._lock:
            warnings: list[str] = []
            runs = self._runs(warnings)
            running = [name for name, run in runs.items() if run.status == "running"]
            if names is None:
                names = list(runs)[: max(CHOSEN_BY_DEFAULT, len(running))]
            chosen = [name for name in runs if name in names]
            opened = self._open({name: runs[name] for name in {*chosen, *running}})
            rows = [
                Row(name, run, _progress(opened[name]) if name in running else None, name in chosen)
                for name, run in runs.items()
            ]
            stamps = [(name, self._results[self.path / name][0]) for name in chosen]
            version = hashlib.sha256(ascii(stamps).encode()).hexdigest()[:16]
            listing = {"list": page.macros("list.html").runs(rows, warnings), "version": version}
            if version == known_version:
                return listing
            parts, data = _report([opened[name] for name in chosen])
            return listing | {"parts": parts, "data": data}

    def _runs(self, warnings: list[str]) -> dict[str, Overview]:
        """By their paths in the folder: the running ones first, and then from the newest."""
        known, self._overviews = self._overviews, {}
        for run in find_runs(self.path, warnings):
            if link := self._link_outside([run, *_files_in(run, only_links=True)]):
                warnings.append(f"{link} is a link out of the folder, so that run is left out.")
                continue
            stamp, (known_stamp, found) = _stamp(run / SUMMARY), known.get(run, (None, None))
            # A run can be killed, and a damaged one mended, with no change to its summary.
            if not found or stamp != known_stamp or found.status in ("running", "damaged"):
                found = overview_of(run)
            self._overviews[run] = stamp, found
        in_order = sorted(
            self._overviews.items(),
            key=lambda item: (item[1][1].status == "running", _order(item[1][1])),
            reverse=True,
        )
        return {str(run.relative_to(self.path)): found for run, (_, found) in in_order}

    def _open(self, runs: dict[str, Overview]) -> dict[str, RunResults | str]:
        """Each run's results, or why they cannot be read."""
        known, self._results = self._results, {}
        for name, found in runs.items():
            run = self.path / name
            files = [*_files_in(run), *_below(run, f"tune/*/{RESULTS}")]
            stamp = found.status, sorted(map(_stamp, files))
            is_known = run in known and known[run][0] == stamp
            self._results[run] = known[run] if is_known else (stamp, self._read(run, found))
        self._histories = {
            trial: each
            for trial, each in self._histories.items()
            if trial.parents[1] in self._results
        }
        return {name: self._results[self.path / name][1] for name in runs}

    def _read(self, run: Path, found: Overview) -> RunResults | str:
        name = run.relative_to(self.path)
        results = (each for depth in range(4) for each in _below(run, "tune" + "/*" * depth))
        if link := self._link_outside(results):
            return f"{link} is a link out of the folder, so {name} is not shown."
        if found.status == "running" and not (run / EXPERIMENT).exists():
            return f"{name} is starting."
        try:
            if "extends" in read_file(run / EXPERIMENT)[0]:
                return f"{name} is not shown: its {EXPERIMENT} extends another file."
            return RunResults.read(run, self._history)
        except (ConfigError, OSError) as error:
            return f"{name} is not shown. {error}"

    def _history(self, trial: TrialDirectory) -> History:
        if history := self._histories.pop(trial.path, None):
            history.update()
        self._histories[trial.path] = history or History(trial)
        return self._histories[trial.path]

    def _link_outside(self, paths: Iterable[Path]) -> Path | None:
        outside = (p for p in paths if not Path(os.path.realpath(p)).is_relative_to(self.path))
        return next((each.relative_to(self.path) for each in outside), None)


def _files_in(run: Path, *, only_links: bool = False) -> list[Path]:
    try:
        with os.scandir(run) as entries:
            wanted = (each for each in entries if each.is_symlink() or not only_links)
            return [Path(each) for each in wanted if each.is_file()]
    except OSError:
        return []


def _below(run: Path, pattern: str) -> list[Path]:
    """Unlike `Path.glob`, this raises nothing if a folder is deleted meanwhile."""
    return [run / each for each in glob.glob(pattern, root_dir=run)]


def _stamp(file: Path) -> tuple[int, ...]:
    try:
        found = file.stat()
    except OSError:
        return ()
    return found.st_ino, found.st_size, found.st_mtime_ns


def _order(run: Overview) -> str:
    """Running runs would change places with each result, if they went by time."""
    return run.path if run.status == "running" else run.updated or ""


def _progress(results: RunResults | str) -> Progress | None:
    return None if isinstance(results, str) else Progress.of(results)


def _report(opened: Sequence[RunResults | str]) -> page.Content:
    results = [each for each in opened if not isinstance(each, str)]
    warnings = [each for each in opened if isinstance(each, str)]
    warnings += [text for each in results for text in each.warnings]
    rankings = rank(configurations_of(results))
    for ranking in rankings:
        playback = playing.stored_playback(ranking.best)
        ranking.add_playback(playback or playing.borrowed_playback(ranking))
    drawn = [(ranking, Plots(ranking)) for ranking in rankings]
    return page.content([each.run for each in results], drawn, warnings)
