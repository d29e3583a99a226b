"""Runs one node of a Ray cluster: with a token, verified GPUs, and no outside requests."""

import os
import socket
import time
from contextlib import suppress

from harness import backends, hardware
from harness.cluster import local, ray_patches
from harness.config.settings import installed_framework
from harness.errors import ConfigError, HardwareError
from harness.events import RunListener
from harness.hardware.inventory import visible_only
from harness.plan.resources import object_store
from harness.signals import Signals

MIN_TOKEN_LENGTH = 16
SECONDS_FOR_THE_HEAD = 60


def serve(
    join: str | None, host: str | None, port: int, cpus: int | None, listener: RunListener
) -> None:
    """Run a head, or a worker of the head at `join`, until a signal comes."""
    if len(os.environ.get("RAY_AUTH_TOKEN", "")) < MIN_TOKEN_LENGTH:
        raise ConfigError(
            "Whoever can reach a Ray node can run code on it, so it needs a token of "
            f"{MIN_TOKEN_LENGTH} characters or more, the same on every node.\n"
            "  Fix: export RAY_AUTH_TOKEN=$(openssl rand -hex 32)"
        )
    framework = installed_framework()
    variables = local.FOR_WORKERS | backends.ENVIRONMENT[framework] | {"RAY_AUTH_MODE": "token"}
    with local.variables(variables), Signals(), suppress(KeyboardInterrupt):
        mode = os.environ.get("HARNESS_GPU") or "auto"
        inventory = hardware.inspect(mode, framework, say=listener.on_message)
        for warning in inventory.gpu_warnings:
            listener.on_message(f"Warning: {warning}")
        os.environ.update(visible_only(inventory.gpus))
        cpus = inventory.cores if cpus is None else cpus
        address, own = _addresses(join, host, port)
        if own.startswith("127."):
            os.environ.update(local.LOOPBACK)
        local.allow_many_open_files()
        try:
            node = ray_patches.start_node(
                is_head=not join,
                node_ip_address=own,
                node_name=own,
                gcs_address=address if join else None,
                gcs_server_port=None if join else port,
                num_cpus=cpus,
                num_gpus=len(inventory.gpus),
                object_store_memory=object_store(inventory)[0],
            )
        except Exception as error:  # Ray has no common base for these.
            raise HardwareError(f"Ray did not start: {error}") from None
        try:
            gpus = f"{len(inventory.gpus)} verified GPUs" if inventory.gpus else "0 GPUs"
            why_not = f" ({inventory.why_no_gpu})" if inventory.why_no_gpu else ""
            role = "A worker of" if join else "The head of"
            listener.on_message(f"{role} {address} is up, with {cpus} CPUs and {gpus}{why_not}.")
            while not (dead := node.dead_processes()):
                time.sleep(1)
            raise HardwareError(f"Ray's {dead[0][0]} has ended. The head may be gone.")
        finally:
            local.end_processes(node, lambda: node.kill_all_processes(False, True))


def _addresses(join: str | None, host: str | None, port: int) -> tuple[str, str]:
    """The head's address and this node's. Ray would get ours from the route to a public host."""
    if not join:
        try:
            own = socket.gethostbyname(host or "127.0.0.1")
            socket.create_server((own, port)).close()
        except OSError as error:
            raise ConfigError(f"Cannot listen on {host or '127.0.0.1'}:{port}: {error}.") from None
        if own == "0.0.0.0":
            raise ConfigError("--host must be the one address by which the other nodes know this.")
        return f"{own}:{port}", own
    name, _, number = join.rpartition(":")
    if not name or not number.isdecimal():
        raise ConfigError(f"--join must be the head's host:port, not {join}.")
    deadline = time.monotonic() + SECONDS_FOR_THE_HEAD
    while True:
        try:
            with socket.create_connection((name, int(number)), timeout=3) as link:
                own = socket.gethostbyname(host) if host else link.getsockname()[0]
                return f"{link.getpeername()[0]}:{number}", own
        except OSError as error:
            if time.monotonic() > deadline:
                raise HardwareError(f"No head answers at {join}: {error}.") from None
            time.sleep(1)
