"""Finds the runs below a folder, and reads the main facts of each, fast enough for thousands."""

import math
import os
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from harness.errors import ConfigError
from harness.runs import atomic
from harness.runs.directory import EXPERIMENT, PLAN, SUMMARY, RunDirectory, is_run
from harness.runs.summary import Summary

_VIRTUAL_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}
_ENV_BLOCK = re.compile(rb"^env:.*\n(?: .*\n)*", re.MULTILINE)


def check_readable(folder: Path, verb: str) -> None:
    try:
        os.scandir(folder).close()
    except OSError as error:
        raise ConfigError(f"Cannot {verb} {folder}: {error.strerror}.") from None


def find_runs(folder: Path, warnings: list[str] | None = None) -> list[Path]:
    """The runs at or below a folder, sorted. Some may be damaged, or too new to be opened yet.

    Links are followed, so a run may lie outside the folder. Each run is listed once.
    A folder that cannot be read is skipped, and noted in `warnings`.
    """
    runs, top = [], os.path.realpath(folder)
    seen = set(map(str, Path(top).parents))
    queue = deque([(os.fspath(folder), top)])
    while queue:
        path, real_path = queue.pop()
        if real_path in seen:
            continue
        seen.add(real_path)
        try:
            with os.scandir(path) as listed:
                entries = {entry.name: entry for entry in listed}
        except OSError as error:
            if warnings is not None:
                warnings.append(f"Cannot read {path}: {error.strerror}.")
            continue
        if is_run(entries):
            runs.append(Path(path))
        elif _VIRTUAL_ENVIRONMENT.isdisjoint(entries):
            for name, entry in sorted(entries.items()):
                if name.startswith(".") or name == "node_modules" or not os.path.isdir(entry):
                    continue
                if entry.is_symlink():  # Links go last, so that a run is listed by its own name.
                    queue.appendleft((entry.path, os.path.realpath(entry)))
                else:
                    queue.append((entry.path, os.path.join(real_path, name)))
    return sorted(runs)


@dataclass
class Overview:
    path: str
    status: str
    """The run's true status, or `damaged`."""
    name: str | None = None
    environment: str | None = None
    tags: list[str] = field(default_factory=list)
    notes: str | None = None
    trials: int = 0
    env_steps: int = 0
    """Summed over the trials, as `seconds` is."""
    seconds: float = 0.0
    best_score: float | None = None
    """The best trial's: from the final evaluation, or else its latest in training."""
    score_metric: str | None = None
    score_mode: str = "max"
    updated: str | None = None
    """When summary.json was last written."""
    problem: str | None = None


def overview_of(run: Path) -> Overview:
    """Whatever is wrong with the run becomes its `problem`, and is not raised."""
    directory, environment = RunDirectory(run), _environment(run)
    try:
        summary = Summary.current(directory)
        updated = datetime.fromtimestamp((run / SUMMARY).stat().st_mtime).astimezone()
    except (ConfigError, OSError, RecursionError) as error:
        is_locked = os.access(run, os.X_OK) and not directory.is_released()
        if is_locked and not os.path.exists(run / SUMMARY):
            return Overview(str(run), "running", environment=environment)
        return Overview(str(run), "damaged", environment=environment, problem=str(error))
    trials = summary.trials
    overview = Overview(
        str(run),
        summary.status,
        summary.name,
        environment,
        summary.tags,
        summary.notes,
        trials=len(trials),
        env_steps=sum(trial.env_steps for trial in trials),
        seconds=round(sum(t.seconds for t in trials if math.isfinite(t.seconds)), 3),
        updated=updated.isoformat(timespec="seconds"),
    )
    if trials:
        best = summary.ranked()[0]
        score = summary.scores()[best.id]
        overview.best_score = score.value if score.is_known else None
        overview.score_metric, overview.score_mode = best.score_metric, score.mode
        if best.final and best.is_judged:  # A resume may have named another score.
            overview.score_metric = best.final.metric
    if summary.status != "running" and not os.path.isfile(run / EXPERIMENT):
        overview.status, overview.problem = "damaged", f"{run} lacks {EXPERIMENT}."
    return overview


def _environment(run: Path) -> str | None:
    """`env.source`, without the folder of a file, which changes when the run is resumed."""
    source = None
    with suppress(ConfigError, RecursionError):
        source = atomic.read_json(run / PLAN, dict[str, Any]).get("env")
    if not isinstance(source, str):
        # Parsing the whole of experiment.yaml would take most of the listing's time.
        with suppress(OSError, yaml.YAMLError, LookupError, TypeError):
            block = _ENV_BLOCK.findall((run / EXPERIMENT).read_bytes())[0]
            source = yaml.load(block, yaml.CBaseLoader)["env"]["source"]
    if not isinstance(source, str):
        return None
    return source.rpartition("/")[2] if ".py:" in source else source
