"""Checks the settings for Weights & Biases and MLflow, and gives their environment variables."""

import os
from pathlib import Path

from harness import invocation, usercode
from harness.config import Experiment, variables
from harness.config.settings import Mlflow, Wandb
from harness.errors import ConfigError


def environment(experiment: Experiment) -> dict[str, str]:
    # Neither client may report on its own use, and MLflow's would retry a dead server for minutes.
    variables = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
    variables["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = os.environ.get(
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2"
    )
    if wandb := experiment.tracking.wandb:
        variables["WANDB_MODE"] = wandb_mode(wandb)
    return variables


def check(experiment: Experiment) -> None:
    tracking = experiment.tracking
    # The full `mlflow` needs an older pyarrow than ours, and installers fall back to one of 2022.
    for name, package in {"wandb": "wandb", "mlflow": "mlflow-skinny"}.items():
        if getattr(tracking, name) and not usercode.is_installed(name):
            raise ConfigError(
                f"tracking.{name} needs its package. {invocation.how_to_install(package)} "
                f"To do without: --set tracking.{name}=false"
            )
    if tracking.mlflow:
        mlflow_uri(tracking.mlflow)  # Its variables must be set.
    if tracking.wandb and wandb_mode(tracking.wandb) == "online":
        login = Path(os.environ.get("NETRC", "~/.netrc")).expanduser()
        is_logged_in = login.exists() and "wandb" in login.read_text(errors="replace")
        if not (is_logged_in or os.environ.get("WANDB_API_KEY")):
            fix = invocation.choose("WANDB_API_KEY in .env", "WANDB_API_KEY, run `wandb login`")
            raise ConfigError(
                f"tracking.wandb has no key. Set {fix}, or --set tracking.wandb.mode=offline"
            )


def wandb_mode(wandb: Wandb) -> str:
    return wandb.mode if wandb.mode == "offline" else os.environ.get("WANDB_MODE", wandb.mode)


def mlflow_uri(mlflow: Mlflow) -> str | None:
    uri: str | None = variables.revealed(mlflow.uri, ("tracking", "mlflow", "uri"))
    return uri or os.environ.get("MLFLOW_TRACKING_URI")
