"""Every use of Ray's and Tune's private names outside the RLlib back end, each with its reason.

Check this file when the pinned version of Ray changes. It imports Ray only inside its functions,
because Ray reads its environment variables when it is imported. It imports nothing from harness,
because the workers' programs load it by its path.
"""

import importlib
import math
import os
import runpy
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

WORKER_IMPORTS = (
    "ray._private.workers.default_worker",
    "ray._private.arrow_serialization",
    "pydantic.v1",
    "starlette.datastructures",
)
"""What each worker imports, all but the first for their serialisers."""
WORKER_HOOK = "harness.processes.last_words.leave"
"""What each worker calls once it has joined Ray."""


@contextmanager
def _replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Replace attributes for the block. Raises AttributeError if Ray no longer has one."""
    with ExitStack() as undo:
        for name, value in values.items():
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def _do_nothing(*arguments: Any, **named: Any) -> None:
    pass


# Starting and joining a cluster


def reload_environment() -> None:
    """Make Ray read its environment variables again.

    It reads them once in a process, and would keep the token of an earlier cluster.
    """
    from ray._private import ray_constants as constants

    raylet = importlib.import_module("ray._raylet")
    raylet.Config.initialize("")
    raylet.AuthenticationTokenLoader.instance().reset_cache()
    constants.ENABLE_RAY_CLUSTER = constants.env_bool(constants.ENABLE_RAY_CLUSTERS_ENV_VAR, True)
    for name in ("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "RAY_DEDUP_LOGS"):
        setattr(constants, name, constants.env_bool(name, True))


@contextmanager
def loopback_only() -> Iterator[None]:
    """Keep Ray on loopback, even if it was imported before the variable for that was set."""
    from ray._private import ray_constants

    with _replaced(ray_constants, ENABLE_RAY_CLUSTER=False):
        yield


@contextmanager
def without_signal_handlers() -> Iterator[None]:
    """Keep Ray from installing its SIGTERM handlers, in Python and in C++.

    They would exit before the checkpoints are saved, and leave Ray's agents running.
    """
    from ray._private import ray_constants, utils

    with (
        _replaced(utils, set_sigterm_handler=_do_nothing),
        _replaced(ray_constants, RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True),
    ):
        yield


class PrivateDaemon(subprocess.Popen[bytes]):
    """A process in a session of its own, with SIGTERM and SIGHUP blocked.

    A closing terminal signals the driver's process group, systemd and Slurm signal every process,
    and Ray must keep running until the checkpoints are saved. The kernel still ends the daemon when
    the driver ends. Workers inherit the blocked signals, and unblock them for the user's code.
    """

    def __init__(self, command: list[str], **options: Any) -> None:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGHUP})
        try:
            super().__init__(command, start_new_session=True, **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def terminate(self) -> None:
        self.kill()


@contextmanager
def starting_a_node(*, is_private: bool = False) -> Iterator[None]:
    """The patches under which Ray must start its processes."""
    from ray._private import ray_constants, services
    from ray._private.node import Node

    program, stock = str(Path(__file__).with_name("setup_worker.py")), services.start_raylet

    def start_raylet(*arguments: Any, **named: Any) -> Any:
        ours = (program if str(each).endswith("default_worker.py") else each for each in arguments)
        return stock(*ours, **named)

    daemon = PrivateDaemon if is_private else partial(subprocess.Popen, start_new_session=True)
    with (
        # Even with the dashboard and usage statistics off, Ray starts the dashboard's process,
        # which asks three clouds' metadata addresses who hosts it. Tune needs nothing from it.
        _replaced(Node, start_api_server=_do_nothing),
        # It takes half a second to describe the hardware, for usage statistics that are off.
        _replaced(Node, _record_stats=_do_nothing),
        # Ray quotes its commands for Windows, and then splits them as a POSIX shell would.
        _replaced(subprocess, list2cmdline=shlex.join),
        _replaced(ray_constants, SETUP_WORKER_FILENAME=program),
        _replaced(services, start_raylet=start_raylet, ConsolePopen=daemon),
        without_signal_handlers(),
    ):
        yield


def run_worker_launcher() -> None:
    """Run Ray's worker launcher, with the path of the interpreter quoted.

    Ray passes that path to bash unquoted, which fails if it has a space or a quote.
    """
    from ray._private.runtime_env.context import RuntimeEnvContext

    stock = RuntimeEnvContext.exec_worker

    def exec_worker(context: Any, *arguments: Any) -> None:
        if os.path.exists(context.py_executable):  # Otherwise it is the user's own command line.
            context.py_executable = shlex.quote(context.py_executable)
        stock(context, *arguments)

    with _replaced(RuntimeEnvContext, exec_worker=exec_worker):
        runpy.run_module("ray._private.workers.setup_worker", run_name="__main__")


def run_worker(arguments: list[str]) -> None:
    """Be a worker. Its hook has no runtime environment, for which Ray would start a process."""
    import ray
    from ray._private import ray_constants
    from ray._private.workers import default_worker

    os.environ.setdefault(ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR, WORKER_HOOK)
    mode, worker = default_worker.initialize_default_worker(arguments)
    if mode == ray.WORKER_MODE:
        worker.main_loop()
    else:
        threading.Event().wait()  # It spills objects, in threads of Ray's own.


def init_private(temp: str, sockets: str, meanwhile: Callable[[], object], **options: Any) -> None:
    """Start a Ray whose files are all in `temp`, so that its processes can be told from others.

    Only its sockets are apart, as their paths must be short.
    `meanwhile` is called while they start, which takes seconds.
    """
    import ray
    from ray._private.node import Node

    stock = Node.start_ray_processes

    def start_ray_processes(node: Any) -> None:
        stock(node)
        meanwhile()
        # Ray looks for the node only once a second. If it never comes, Ray reports that.
        client, deadline = node.get_gcs_client(), time.monotonic() + 10
        while not client.get_all_node_info() and time.monotonic() < deadline:
            time.sleep(0.02)

    def socket_path(node: Any, given: str | None, default_prefix: str) -> str:
        return os.path.join(sockets, default_prefix)

    reload_environment()
    # The autoscaler's monitor takes a second of CPU to start, and one machine has nothing to scale.
    with (
        starting_a_node(is_private=True),
        _replaced(Node, start_monitor=_do_nothing, start_ray_processes=start_ray_processes),
        _replaced(Node, _prepare_socket_file=socket_path),
    ):
        # The log monitor takes as long, and nothing prints until the workers have started.
        with _replaced(Node, start_log_monitor=_do_nothing):
            ray.init(address="local", include_dashboard=False, _temp_dir=temp, **options)
        current_node().start_log_monitor()


def start_node(*, is_head: bool, **parameters: Any) -> Any:
    """Start a node from this process. `ray start` would run without the patches above."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    settings = RayParams(include_dashboard=False, **parameters)
    with starting_a_node():
        return Node(settings, head=is_head, shutdown_at_exit=True, spawn_reaper=True)


def current_node() -> Any:
    """The node that `ray.init` started, if any. Only it knows the ids of Ray's processes."""
    from ray._private import worker

    return worker._global_node


def default_address() -> str:
    """The address that `auto` stands for, so that it can be tried before Ray waits on it."""
    from ray._private import services

    return str(services.get_ray_address_from_environment("auto", None))


def list_nodes(address: str, timeout: float) -> list[Any]:
    """A cluster's nodes, without joining it: with a wrong token, `ray.init` retries for minutes."""
    client = importlib.import_module("ray._raylet").GcsClient(address=address)
    return list(client.get_all_node_info(timeout=timeout).values())


def local_node_ids() -> set[str]:
    """The nodes on this machine, which Ray finds by their processes.

    Socket paths would not do, as every node of a cluster has the same ones.
    """
    from ray._private import services

    return set(services.find_node_ids())


def autoscaler_node_groups() -> list[Any]:
    """The kinds of node that the autoscaler may start. Ray has no public call for them."""
    config = importlib.import_module("ray._private.state").state.get_cluster_config()
    return list(config.node_group_configs) if config else []


# Tune


@contextmanager
def running_tune(*, is_private: bool) -> Iterator[None]:
    """The patches under which `Tuner.fit` runs."""
    import ray
    from ray import tune
    from ray.air._internal import usage
    from ray.tune.execution import class_cache
    from ray.tune.execution.tune_controller import TuneController

    stock, last_end = TuneController._maybe_add_actors, -math.inf

    def add_actors(controller: Any) -> None:
        """Ask for the next trial's cores only once Ray has the last one's back, as Ray looks at a
        request that it could not meet only once a second."""
        nonlocal last_end
        last_end = max([last_end, *controller._stopping_actors.values()])
        unasked = controller._pending_trials - controller._staged_trials
        if unasked and time.monotonic() - last_end < 1:
            cores = sum(t.placement_group_factory.required_resources["CPU"] for t in unasked)
            if ray.available_resources().get("CPU", 0) < cores:
                return time.sleep(0.005)
        stock(controller)

    # Tune gives each actor environment variables, for which Ray would start Python afresh. The
    # workers that a private Ray forks have inherited all that they need.
    variables = {"DEFAULT_ENV_VARS": {}, "ENV_VARS_TO_PROPAGATE": set[str]()} if is_private else {}
    with (
        _replaced(class_cache, **variables),
        _replaced(TuneController, _maybe_add_actors=add_actors),
        # To tag usage statistics, which are off, Tune would import every tracker's package.
        _replaced(usage, tag_callbacks=_do_nothing),
        # At the end, Tune would look for the results in its own folder, and warn that it has none.
        _replaced(tune.ExperimentAnalysis, _fetch_trial_dataframes=dict),
    ):
        yield


def actor_of(trial: Any) -> Any:
    """The actor of a running trial. Tune gives a callback no way to call the trial's methods."""
    return trial.temporary_state.ray_actor


def set_progress(trainable: Any, iteration: int, seconds: float) -> None:
    """Set Tune's own counters, which it would restore only from a checkpoint in its own format."""
    trainable._iteration, trainable._time_total = iteration, seconds


def continue_training(tune_controller: Any, trial: Any) -> None:
    """Start the next iteration of a trial to which the scheduler had answered NOOP.

    The public way is to pause the trial and start it again, which ends its process.
    """
    tune_controller._tune_controller._schedule_trial_train(trial)
