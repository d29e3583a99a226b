"""Joins a Ray cluster that is already running, and asks its nodes what they have and read."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from harness import backends, usercode
from harness.cluster import local, ray_patches
from harness.config import Experiment, Study
from harness.errors import HardwareError, HarnessError
from harness.hardware import Gpu, Inventory, Node, verify
from harness.hardware.gpu_smoke_runner import COMPILING_SECONDS, KERNEL_SECONDS
from harness.hardware.inventory import Machine
from harness.plan.resources import MEMORY_PER_PROCESS, check_request
from harness.runs.files import sources
from harness.runs.files.kept import Entry, KeptFiles

_MAX_NEW_NODES = 1000
_FILES_SECONDS = 10


@contextmanager
def joined(experiment: Experiment, run: Path | None = None) -> Iterator[None]:
    """Join the cluster as a driver for the block. Workers start in a copy of the run's source/."""
    import ray

    local.refuse_second_ray()
    address, own = _checked_addresses(experiment.resources.address or "auto")
    variables = local.FOR_WORKERS | backends.ENVIRONMENT[experiment.framework]
    # Ray would turn a loopback address into the machine's outward one, and wait there.
    loopback = ray_patches.loopback_only() if own.startswith("127.") else nullcontext()
    with tempfile.TemporaryDirectory() as folder, loopback, ray_patches.without_signal_handlers():
        runtime: dict[str, Any] = {"env_vars": variables}
        if run:
            runtime["worker_process_setup_hook"] = ray_patches.WORKER_HOOK
            sources.ship(run, Path(folder))
            runtime["working_dir"] = folder
        try:
            # Without being told, Ray may take minutes to find the node on this machine.
            ray.init(address, _node_ip_address=own, runtime_env=runtime)
        except (RuntimeError, ConnectionError) as error:
            raise HardwareError(f"Cannot join the Ray cluster at {address}: {error}") from None
        try:
            yield
        finally:
            ray.shutdown()


def nodes() -> list[Node]:
    import ray

    return [_node(each) for each in ray.nodes() if each["Alive"]]


def autoscaler_capacity() -> list[Node]:
    """The nodes that the cluster's autoscaler may start. Empty if it has no autoscaler."""
    return [
        Node(group.name, int(group.resources.get("CPU", 0)), int(group.resources.get("GPU", 0)))
        for group in ray_patches.autoscaler_node_groups()
        for _ in range(
            min(group.max_count, _MAX_NEW_NODES) if group.max_count >= 0 else _MAX_NEW_NODES
        )
    ]


def take_inventory(study: Study) -> Inventory:
    """The cluster's hardware, or if that is too little, what its autoscaler may provide."""
    experiment = study.experiment
    inventory = _inventory_of_live_nodes(experiment)
    needs_gpu = experiment.resources.gpu == "required" and not inventory.gpus
    with suppress(HardwareError):
        check_request(study, inventory)
        if not needs_gpu:
            return inventory
    if later := autoscaler_capacity():
        if experiment.resources.gpu == "none":
            later = [replace(n, cards=0) for n in later]
        gpus = (Gpu("on a node that is yet to start"),) * sum(node.cards for node in later)
        cores = sum(node.cores for node in later)
        memory = cores * MEMORY_PER_PROCESS
        inventory = replace(inventory, cores=cores, memory=memory, gpus=gpus, nodes=tuple(later))
    if needs_gpu and not inventory.gpus:
        raise HardwareError(
            f"A GPU is required, but {inventory.why_no_gpu}.\n"
            "  Fix: start a node with one, or --set resources.gpu=none"
        )
    return inventory


def _inventory_of_live_nodes(experiment: Experiment) -> Inventory:
    """The hardware of the nodes that are up. Each node verifies its own GPUs."""
    import ray

    from harness.runners.deaths import on_node

    mode, found, answers = experiment.resources.gpu, [], {}
    for each in (each for each in ray.nodes() if each["Alive"]):
        node = replace(_node(each), cards=0) if mode == "none" else _node(each)
        found.append(node)
        if node.cores:
            sees_gpus = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}
            task = on_node(each["NodeID"], _probe, runtime_env=sees_gpus)
            answers[task.remote(experiment.framework, node.cards, _version())] = node
    inventories = [(node, _answer(answer, node)) for answer, node in answers.items()]
    gpus = tuple(gpu for _, each in inventories for gpu in each.gpus)
    why_not = "resources.gpu is none" if mode == "none" else "no node of the cluster offers a GPU"
    return Inventory(
        cores=sum(node.cores for node in found),
        memory=sum(each.memory for _, each in inventories),
        shared_memory=0,
        gpus=gpus,
        why_no_gpu="" if gpus else why_not,
        nodes=tuple(found),
        gpu_warnings=tuple(
            f"Node {node.name}: {text}" for node, each in inventories for text in each.gpu_warnings
        ),
    )


def _node(entry: dict[str, Any]) -> Node:
    resources = entry["Resources"]
    return Node(
        entry["NodeManagerAddress"], *(int(resources.get(key, 0)) for key in ("CPU", "GPU"))
    )


def _version() -> str | None:
    return next((found.version for found in metadata.distributions(name="harness")), None)


def _probe(framework: str, num_gpus: int, version: str | None) -> Inventory:
    if _version() != version:
        raise HardwareError(f"it has harness {_version()}, and this machine has {version}.")
    if not usercode.is_installed(framework):
        raise HardwareError(f"it has no {framework}. Run the same image on every node.")
    inventory = verify.take_inventory("required" if num_gpus else "none", framework=framework)
    if len(inventory.gpus) < num_gpus:
        raise HardwareError(f"it offers Ray {num_gpus} GPUs, and has {len(inventory.gpus)}.")
    # Ray may hand out any GPU that the node offers, so every one of them must work.
    offered, warnings = inventory.gpus[:num_gpus], []
    for gpu, run in verify.run_on_each(offered, framework):
        if failed := verify.failure(gpu, framework, run, Machine()):
            raise HardwareError(
                f"{failed.cause}\n  Fix: {failed.fix}\n  A node that is started with "
                "`harness node` offers only the GPUs that work."
            )
        warnings += verify.kernel_warnings([gpu], framework, run)
    return replace(inventory, gpus=offered, gpu_warnings=tuple(warnings))


def _answer(answer: Any, node: Node) -> Inventory:
    import ray

    seconds = (COMPILING_SECONDS if node.cards else KERNEL_SECONDS) + 60
    try:
        inventory: Inventory = ray.get(answer, timeout=seconds)
    except ray.exceptions.GetTimeoutError:
        raise HardwareError(f"Node {node.name} did not answer in {seconds} seconds.") from None
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        if not isinstance(cause, HarnessError):
            cause = HardwareError(f"it cannot run harness, which every node needs: {cause}")
        raise HardwareError(f"Node {node.name}: {cause}") from None
    return inventory


def _checked_addresses(address: str) -> tuple[str, str]:
    """The addresses of the head and of this machine's node.

    Both are checked here, because Ray would retry a bad one for minutes.
    """
    ray_patches.reload_environment()
    try:
        if address == "auto":
            address = ray_patches.default_address()
        host, _, port = address.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), timeout=3).close()
    except (OSError, OverflowError) as error:
        raise HardwareError(
            f"No Ray cluster answers at {address}: {error}\n"
            "  Fix: start one with `harness node`, or --set resources.address=null"
        ) from None
    try:
        listed = ray_patches.list_nodes(address, timeout=10)
    except Exception as error:  # Ray has no common base for these.
        raise HardwareError(
            f"The Ray cluster at {address} refused us: {str(error).splitlines()[0]}\n"
            "  Fix: set RAY_AUTH_TOKEN to the cluster's token."
        ) from None
    running = ray_patches.local_node_ids()
    here = [each for each in listed if each.state == each.ALIVE and each.node_id.hex() in running]
    if not here:
        raise HardwareError(
            f"This machine is no node of the cluster at {address}, and Ray takes a driver only "
            f"on a node.\n  Fix: run this on the head, or join first: harness node --join {address}"
        )
    own = here[0].node_manager_address
    return f"{own}:{port}" if host in ("localhost", "127.0.0.1") else address, own


def collect_files(run: Path) -> None:
    """Keep the files that were first read on the nodes, which may not reach the run.

    A file is copied if this machine has the same one. Otherwise its hash is kept.
    """
    import ray

    from harness.runners.deaths import on_node

    kept = KeptFiles(run)
    workers = (each for each in ray.nodes() if each["Alive"] and "CPU" in each["Resources"])
    for answer in [on_node(each["NodeID"], _files_here).remote() for each in workers]:
        with suppress(ray.exceptions.RayError, OSError):  # The node or the run may be lost.
            for entry in ray.get(answer, timeout=_FILES_SECONDS):
                _merge(kept, entry)


def _files_here() -> list[Entry]:
    return list(KeptFiles(Path.cwd()).entries.values())


def _merge(kept: KeptFiles, entry: Entry) -> None:
    if known := kept.entries.get(entry.path):
        if entry.kind not in (known.kind, "unread", "named", "absent") and known.kind != "free":
            kept.append(entry if entry.kind == "free" else replace(known, kind=entry.kind))
    elif entry.sha256 and os.path.isfile(entry.path) and not entry.differs_from(entry.path):
        kept.append(kept.keep(entry.path, entry.kind))
    else:
        kept.append(replace(entry, is_copied=False))
