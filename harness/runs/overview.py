"""One line's worth of facts about a run, read quickly enough to list thousands."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from harness.errors import ConfigError
from harness.runs import atomic
from harness.runs.directory import EXPERIMENT, PLAN, SUMMARY, RunDirectory
from harness.runs.summary import Summary

_ENV_BLOCK = re.compile(rb"^env:.*\n(?: .*\n)*", re.MULTILINE)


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


def read(run: Path) -> Overview:
    """Whatever is wrong with the run becomes its `problem`, and is not raised."""
    directory, environment = RunDirectory(run), _environment(run)
    try:
        summary = Summary.read(run / SUMMARY)
        if summary.status == "running" and directory.is_released():
            # Read it again, as the run may have ended in between.
            summary = Summary.read(run / SUMMARY)
            if summary.status == "running" and directory.is_released():
                summary.mark_killed()
        updated = datetime.fromtimestamp((run / SUMMARY).stat().st_mtime).astimezone()
    except (ConfigError, OSError, RecursionError) as error:
        if not os.path.exists(run / SUMMARY) and _is_starting(directory):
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


def _is_starting(directory: RunDirectory) -> bool:
    return os.access(directory.path, os.X_OK) and not directory.is_released()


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
