"""The commands as functions. Heavy imports wait until the configuration has passed."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import config as configuration
from harness.config.schema import json_schema
from harness.training.observer import Observer

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Run:
    """A finished run."""

    path: Path
    summary: dict[str, Any]
    """The content of its summary.json."""


def train(
    config: StrPath | None = None, *, overrides: Sequence[str] = (), out: StrPath | None = None
) -> Run:
    """Check, plan and train an experiment, or the quick-start. Overrides are `path=value`.

    Raises ConfigError, HardwareError or TrialError, and KeyboardInterrupt after a signal.
    """
    study = configuration.load(config, overrides)
    from harness.training import run

    path, summary = run.train(study, None if out is None else Path(out), Observer())
    return Run(path, summary.to_json())


def check(config: StrPath | None = None, *, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Validate an experiment, step its environment, and return the policy mapping and the plan."""
    study = configuration.load(config, overrides)
    from harness.training import run

    return run.check(study)


def schema() -> dict[str, Any]:
    """The JSON Schema of the experiment YAML."""
    return json_schema()
