"""Runs a private Ray cluster: on loopback only, with a token, and with no outside requests."""

import json
import os
import resource
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from harness import environ, runners
from harness.cluster import ray_patches, reaper, setup_worker
from harness.errors import HardwareError
from harness.hardware.gpu_smoke_runner import GPU_ORDER
from harness.plan.resources import Plan
from harness.processes import keeper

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
    # The next trial starts once Ray has seen that the last one's cores are free.
    "RAY_raylet_report_resources_period_milliseconds": "20",
    # The first workers wait for the fork server's imports, which take minutes on a slow disk.
    "RAY_worker_register_timeout_seconds": "600",
}
"""Set these early: Ray reads some when it is imported, and the user's code may import it."""

RUNNER_IMPORTS = ("harness.backends", "harness.runners.actor", "onnxruntime")
"""All that a runner needs if it has no use for a framework."""
MIN_TEMP_ROOM = 1 << 20
OPEN_FILES = 65536
_LONGEST_SOCKET_FOLDER = 30
"""A socket's path has 107 characters at most. A long TMPDIR may also be on a drive with none."""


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
    plan: Plan,
    logs: Path | Callable[[], Path],
    while_starting: Callable[[], object] = tuple,
    preload: Sequence[str] = (),
    has_light_runners: bool = False,
) -> Iterator[str]:
    """Run Ray for the length of the block, then copy its logs to `logs`.

    Its workers have the modules in `preload` imported, except for light runners, which need no
    framework. Yields its temporary folder, which is removed even after a kill.
    """
    refuse_second_ray()
    check_temp_room()
    allow_many_open_files()
    ours = ENVIRONMENT | plan.gpu_variables | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    new_folder = partial(tempfile.TemporaryDirectory, prefix="harness-", ignore_cleanup_errors=True)
    is_short_enough = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER
    with (
        variables(ours),
        new_folder() as temp,
        new_folder(dir=None if is_short_enough else "/tmp") as sockets,
        _with_reaper(temp, sockets),
        ray_patches.loopback_only(),
        ray_patches.without_signal_handlers(),
        ExitStack() as servers,
    ):
        os.environ.update(servers.enter_context(_fork_server(f"{sockets}/workers", preload)))
        if has_light_runners:
            light = servers.enter_context(_fork_server(f"{sockets}/runners", RUNNER_IMPORTS))
            os.environ[runners.LIGHT_RUNTIME] = json.dumps({"env_vars": light})
        try:
            with naming_a_full_temp():
                ray_patches.init_private(
                    temp,
                    sockets,
                    while_starting,
                    num_cpus=plan.num_cpus,
                    num_gpus=plan.num_gpus,
                    object_store_memory=plan.object_store_memory,
                )
            yield temp
        finally:
            import ray

            end_processes(ray_patches.current_node(), ray.shutdown)
            reaper.end_leftovers(temp)
            with suppress(OSError):  # The disk may be full.
                _copy_logs(Path(temp, "session_latest", "logs"), logs() if callable(logs) else logs)


def allow_many_open_files() -> None:
    """Ray needs a few for each worker. It raises the limit only in `ray.init`, which is too late
    for a fork server, and is never called by a node."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))


def check_temp_room() -> None:
    room = os.statvfs(folder := tempfile.gettempdir())
    if room.f_bavail * room.f_frsize < MIN_TEMP_ROOM or (room.f_files and not room.f_favail):
        raise HardwareError(
            f"The temporary folder {folder} is full, and Ray keeps there all that the trials "
            "print. Free some space, or set TMPDIR to a folder with more."
        ) from None


@contextmanager
def naming_a_full_temp() -> Iterator[None]:
    """Ray and Tune fail in many ways when it is full, and none says so."""
    try:
        yield
    except Exception:
        check_temp_room()
        raise


def refuse_second_ray() -> None:
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        raise HardwareError("Ray is already running in this process. Call ray.shutdown() first.")


def end_processes(node: Any, stop: Callable[[], None]) -> None:
    """Call `stop`, then kill the node's workers, for which Ray's own shutdown does not wait."""
    workers = keeper.descendants(
        [daemon.pid for _, daemon in node.live_processes()] if node else []
    )
    stop()
    for pid in workers:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    keeper.wait_for(workers)


@contextmanager
def _with_reaper(*folders: str) -> Iterator[None]:
    program = [sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py")), *folders]
    with ray_patches.PrivateDaemon(program, stdin=subprocess.PIPE, cwd="/") as child:
        yield  # An exception closes the reaper's input with nothing written, as a kill does.
        child.communicate(b"All is well.")


@contextmanager
def _fork_server(address: str, preload: Sequence[str]) -> Iterator[dict[str, str]]:
    """Yields the variable that makes a worker come from this server."""
    with socket.create_server(address, family=socket.AF_UNIX, backlog=4096) as listener:
        arguments = str(listener.fileno()), str(os.getpid()), *preload
        server = ray_patches.PrivateDaemon(
            [sys.executable, "-P", str(Path(__file__).with_name("fork_server.py")), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ,  # Without what native code has set in this process.
            pass_fds=[listener.fileno()],
        )
    try:
        yield {setup_worker.FORK_SERVER: address}
    finally:
        # Without their parent, the workers' keepers end all that is below them.
        below = keeper.descendants([server.pid])
        server.kill()
        server.wait()
        keeper.wait_for(below)


def _copy_logs(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for file in source.glob("*"):
        if file.is_file() and file.stat().st_size:
            shutil.copyfile(file, target / file.name)
