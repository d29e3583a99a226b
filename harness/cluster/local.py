"""Runs a private Ray cluster: on loopback only, with a token, and with no outside requests."""

import importlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from harness import environ
from harness.cluster import ray_patches, reaper
from harness.errors import HardwareError
from harness.hardware.gpu_smoke_runner import GPU_ORDER
from harness.plan import Plan

# Despite its name, this is what keeps every listener on loopback under Linux too.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
FOR_WORKERS = {
    **GPU_ORDER,
    # The plan gives sampling one core a process, and NumPy's idle threads would spin on the rest.
    "OPENBLAS_NUM_THREADS": os.environ.get("OPENBLAS_NUM_THREADS", "1"),
    # At Ray's default of 15, any busy program would take nearly all of a trial's cores.
    "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112
    # RLlib's sampler and many environments iterate over sets of ids, whose order this fixes.
    "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise a runner with no share of a GPU sees every GPU, and TensorFlow claims them.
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
ENVIRONMENT = {
    **FOR_WORKERS,
    **LOOPBACK,
    "RAY_AUTH_MODE": "token",
    # Once a trial has reserved the cores, Ray ends every worker that has been idle for this long.
    # At its default of a second, it often ends the ones that the trial is about to use.
    "RAY_idle_worker_killing_time_threshold_ms": "20000",
}
"""Set these early: Ray reads some when it is imported, and the user's code may import it."""

_LONGEST_TEMP_PATH = 30
"""A socket's path may have 107 characters, and Ray adds 70 to that of its temporary folder."""


@contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the block.

    Afterwards Ray is made to forget them too, as the user may go on to start a Ray of their own.
    """
    try:
        with environ.updated(values):
            yield
    finally:
        if "ray" in sys.modules and not sys.modules["ray"].is_initialized():
            ray_patches.reload_environment()


@contextmanager
def private_ray(
    plan: Plan, logs: Path | Callable[[], Path], while_starting: Callable[[], object] = tuple
) -> Iterator[str]:
    """Run Ray for the length of the block, then copy its logs to `logs`.

    Yields its temporary folder, which is removed even after a kill.
    """
    refuse_second_ray()
    ours = ENVIRONMENT | plan.gpu_variables | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    is_short_enough = len(tempfile.gettempdir()) + len("/harness-12345678") <= _LONGEST_TEMP_PATH
    with (
        variables(ours),
        tempfile.TemporaryDirectory(
            prefix="harness-", dir=None if is_short_enough else "/tmp", ignore_cleanup_errors=True
        ) as temp,
        _with_reaper(temp),
        ray_patches.loopback_only(),
        ray_patches.without_signal_handlers(),
    ):
        try:
            _start(plan, temp, while_starting)
            yield temp
        finally:
            _stop()
            reaper.end_leftovers(temp)
            with suppress(OSError):  # The disk may be full.
                _copy_logs(Path(temp, "session_latest", "logs"), logs() if callable(logs) else logs)


def refuse_second_ray() -> None:
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        raise HardwareError("Ray is already running in this process. Call ray.shutdown() first.")


def end_processes(node: Any, stop: Callable[[], None]) -> None:
    """Call `stop`, then kill the node's workers, for which Ray's own shutdown does not wait."""
    psutil = importlib.import_module("psutil")  # Ray brings its own copy.
    workers = []
    for _, daemon in node.live_processes() if node else []:
        with suppress(psutil.NoSuchProcess):
            workers += psutil.Process(daemon.pid).children(recursive=True)
    stop()
    for process in workers:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + 2
    for process in workers:  # In a container, nobody may collect them once they have ended.
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


@contextmanager
def _with_reaper(temp: str) -> Iterator[None]:
    program = [sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py")), temp]
    with subprocess.Popen(program, stdin=subprocess.PIPE, cwd="/", start_new_session=True) as child:
        yield  # An exception closes the reaper's input with nothing written, as a kill does.
        child.communicate(b"All is well.")


def _start(plan: Plan, temp: str, meanwhile: Callable[[], object]) -> None:
    ray_patches.init_private(
        temp,
        meanwhile,
        num_cpus=plan.num_cpus,
        num_gpus=plan.num_gpus,
        object_store_memory=plan.object_store_memory,
    )


def _stop() -> None:
    import ray

    end_processes(ray_patches.current_node(), ray.shutdown)


def _copy_logs(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for file in source.glob("*"):
        if file.is_file() and file.stat().st_size:
            shutil.copyfile(file, target / file.name)
