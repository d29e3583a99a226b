"""Says why one of Ray's actors died, from its worker's logs on its node.

Ray's public calls for an actor's process and its logs need the dashboard.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray._private import state, worker
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from harness import redaction
from harness.errors import end_of
from harness.processes import last_words

_SECONDS = 20


def explain(actor: Any, error: Exception) -> str:
    """What follows "the process"."""
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return f"{last_words.DIED}: Ray killed it, as its machine ran out of memory."
    entry = state.actors(actor._actor_id.hex())
    if getattr(error, "actor_init_failed", False) or not entry.get("Pid"):
        return f"did not start. Ray says: {error}"
    task = on_node(entry["Address"]["NodeID"], _from_logs)
    try:
        return redaction.blanked(ray.get(task.remote(entry["Pid"]), timeout=_SECONDS))
    except ray.exceptions.RayError:
        return f"{last_words.DIED}: its machine is lost, or does not answer."


def on_node(node: str, function: Callable[..., Any], **options: Any) -> Any:
    """A task that runs on the node with that id, even if its cores are taken."""
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=there, **options)(function)


def _from_logs(pid: int) -> str:
    folder = Path(worker._global_node.get_logs_dir_path())
    files = (file for kind in ("out", "err") for file in folder.rglob(f"worker-*-{pid}.{kind}"))
    return last_words.explain(map(end_of, files))
