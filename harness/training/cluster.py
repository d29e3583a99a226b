"""A Ray cluster of our own: loopback only, token on, and no request to anyone."""

import importlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

from harness.errors import HardwareError
from harness.plan import Plan

ENVIRONMENT = {
    # Despite its name, this is what keeps every listener on loopback under Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise a runner with no share of a GPU sees every card, and TensorFlow claims them.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
    # Relative paths in the user's code keep their meaning.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    # Under `uv run`, Ray would upload the working directory and install it again for each worker.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Tune would give a trial that hangs ten minutes to stop.
    "TUNE_FORCE_TRIAL_CLEANUP_S": "15",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
}
"""Ray reads some of these when it is imported, which the user's environment may do."""

_LONGEST_TEMP_PATH = 30
"""Ray puts its sockets 70 characters below, and a socket's path may have 107."""


@contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    with mock.patch.dict(os.environ, values):
        yield


@contextmanager
def private_ray(plan: Plan, logs: Path) -> Iterator[None]:
    """Run Ray for the length of the block, then copy its logs to `logs`."""
    with variables(ENVIRONMENT | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}):
        import ray

        if ray.is_initialized():
            raise HardwareError(
                "Ray is already running in this process. Call ray.shutdown() first."
            )
        roomy = len(tempfile.gettempdir()) + len("/harness-12345678") <= _LONGEST_TEMP_PATH
        with tempfile.TemporaryDirectory(
            prefix="harness-", dir=None if roomy else "/tmp", ignore_cleanup_errors=True
        ) as temp:
            try:
                with _loopback_only():
                    _start(plan, temp)
                    yield
            finally:
                _stop()
                _keep_logs(Path(temp, "session_latest", "logs"), logs)


@contextmanager
def _loopback_only() -> Iterator[None]:
    """For a program that imported Ray before the variables were set."""
    from ray._private import ray_constants

    with mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


def _start(plan: Plan, temp: str) -> None:
    import ray
    from ray._private.node import Node

    # Ray keeps the token of the previous cluster in this process.
    importlib.import_module("ray._raylet").AuthenticationTokenLoader.instance().reset_cache()
    # Even with the dashboard and usage statistics off, Ray starts the dashboard's process, which
    # asks three clouds' metadata addresses who hosts it. Tune needs nothing from that process.
    with mock.patch.object(Node, "start_api_server"):
        ray.init(
            address="local",
            num_cpus=plan.num_cpus,
            num_gpus=plan.num_gpus,
            object_store_memory=plan.object_store_memory,
            include_dashboard=False,
            _temp_dir=temp,
        )


def _stop() -> None:
    """ray.shutdown() returns while workers are still on their way out."""
    import ray
    from ray._private import worker

    psutil = importlib.import_module("psutil")  # Ray brings its own copy.
    daemons = worker._global_node.live_processes() if worker._global_node else []
    workers = []
    for _, daemon in daemons:
        with suppress(psutil.NoSuchProcess):
            workers += psutil.Process(daemon.pid).children(recursive=True)
    ray.shutdown()
    for process in workers:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(workers, timeout=2)


def _keep_logs(source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for file in source.glob("*"):
        if file.is_file() and file.stat().st_size:
            shutil.copyfile(file, target / file.name)
