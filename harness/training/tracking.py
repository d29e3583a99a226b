"""Weights & Biases and MLflow, through Ray's own integrations."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness.config import Experiment
from harness.errors import ConfigError
from harness.runs.directory import RunDirectory


def environment(experiment: Experiment) -> dict[str, str]:
    """Neither service's client may report on its own use."""
    variables = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
    if wandb := experiment.tracking.wandb:
        variables["WANDB_MODE"] = _wandb_mode(wandb.mode)
    return variables


def check(experiment: Experiment) -> None:
    tracking = experiment.tracking
    for name in ("wandb", "mlflow"):
        spec = find_spec(name) if getattr(tracking, name) else True
        if not spec or getattr(spec, "origin", True) is None:
            raise ConfigError(
                f"tracking.{name} needs its package. Install harness with its `{name}` extra, or "
                f"add {name} to user/requirements.txt. To do without: --set tracking.{name}=false"
            )
    if tracking.wandb and _wandb_mode(tracking.wandb.mode) == "online":
        login = Path(os.environ.get("NETRC", "~/.netrc")).expanduser()
        if not os.environ.get("WANDB_API_KEY") and not (
            login.exists() and "wandb" in login.read_text()
        ):
            raise ConfigError(
                "tracking.wandb has no key. Set WANDB_API_KEY, run `wandb login`, or "
                "--set tracking.wandb.mode=offline"
            )


def _wandb_mode(setting: str) -> str:
    return setting if setting == "offline" else os.environ.get("WANDB_MODE", setting)


def trackers(experiment: Experiment, run: RunDirectory) -> list[Any]:
    found: list[Any] = []
    if mlflow := experiment.tracking.mlflow:
        from ray.air.integrations.mlflow import MLflowLoggerCallback

        uri = (
            mlflow.uri or os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{run.path}/mlflow.db"
        )
        found.append(
            MLflowLoggerCallback(
                uri,
                experiment_name=mlflow.experiment or experiment.name,
                tags={"run": run.path.name},
                # MLflow refuses a parameter that changes, as PBT's do.
                log_params_on_trial_end=experiment.search.scheduler == "pbt",
            )
        )
    if wandb := experiment.tracking.wandb:
        from ray.air.integrations.wandb import WandbLoggerCallback

        found.append(
            WandbLoggerCallback(
                wandb.project or experiment.name,
                run.path.name,
                upload_timeout=120,
                entity=wandb.entity,
                mode=_wandb_mode(wandb.mode),
                dir=str(run.path),
            )
        )
    return found
