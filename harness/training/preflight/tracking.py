"""Weights & Biases and MLflow, through Ray's own integrations."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import invocation, usercode
from harness.config import Experiment
from harness.config.settings import Mlflow, Wandb
from harness.errors import ConfigError
from harness.runs.directory import RunDirectory


def environment(experiment: Experiment) -> dict[str, str]:
    # Neither client may report on its own use, and MLflow's would retry a dead server for minutes.
    variables = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
    variables["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = os.environ.get(
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2"
    )
    if wandb := experiment.tracking.wandb:
        variables["WANDB_MODE"] = _mode(wandb)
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
    if tracking.wandb and _mode(tracking.wandb) == "online":
        login = Path(os.environ.get("NETRC", "~/.netrc")).expanduser()
        is_logged_in = login.exists() and "wandb" in login.read_text(errors="replace")
        if not (is_logged_in or os.environ.get("WANDB_API_KEY")):
            fix = invocation.choose("WANDB_API_KEY in .env", "WANDB_API_KEY, run `wandb login`")
            raise ConfigError(
                f"tracking.wandb has no key. Set {fix}, or --set tracking.wandb.mode=offline"
            )


def trackers(experiment: Experiment, run: RunDirectory, say: Callable[[str], None]) -> list[Any]:
    found: list[Any] = []
    if mlflow := experiment.tracking.mlflow:
        from ray.air.integrations.mlflow import MLflowLoggerCallback

        found.append(
            _tolerant(MLflowLoggerCallback, "mlflow", say)(
                _uri(mlflow) or f"sqlite:///{run.path}/mlflow.db",
                experiment_name=mlflow.experiment or experiment.name,
                tags={"run": run.path.name},
                # MLflow refuses a parameter that changes, as PBT's do.
                log_params_on_trial_end=experiment.search.scheduler == "pbt",
            )
        )
    if wandb := experiment.tracking.wandb:
        from harness.training.tune.wandb_logger import WandbLogger

        found.append(
            _tolerant(WandbLogger, "wandb", say)(
                wandb.project or experiment.name,
                run.path.name,
                say=say,
                upload_timeout=120,
                entity=wandb.entity,
                mode=_mode(wandb),
                dir=str(run.path),
            )
        )
    return found


def _tolerant(kind: Any, name: str, say: Callable[[str], None]) -> Any:
    """A tracker that fails is told of once, and training goes on. Tune would end the run."""
    told: set[str] = set()

    def guarded(method: str) -> Any:
        def call(self: Any, *arguments: Any, **named: Any) -> None:
            try:
                getattr(kind, method)(self, *arguments, **named)
            except Exception as error:
                if not told:
                    say(f"Warning: tracking.{name} failed, and will lack results: {error!s:.400}")
                told.add(method)

        return call

    methods = ("setup", "log_trial_start", "log_trial_result", "log_trial_end", "on_experiment_end")
    members: dict[str, Any] = {method: guarded(method) for method in methods}
    # Tune pickles its callbacks, and `say` holds the terminal.
    return type(kind.__name__, (kind,), members | {"__reduce__": lambda _: (dict, ())})


def _mode(wandb: Wandb) -> str:
    return wandb.mode if wandb.mode == "offline" else os.environ.get("WANDB_MODE", wandb.mode)


def _uri(mlflow: Mlflow) -> str | None:
    return mlflow.uri or os.environ.get("MLFLOW_TRACKING_URI")
