"""Keeps the files that were first read on a cluster's nodes, which may not reach the run."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harness.runs.files.kept import Entry, KeptFiles

_SECONDS = 10


def collect(run: Path) -> None:
    """A file is copied if this machine has the same one. Otherwise its hash is kept."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task, kept = ray.remote(num_cpus=0, max_retries=0)(_on_this_node), KeptFiles(run)
    nodes = (each["NodeID"] for each in ray.nodes() if each["Alive"] and "CPU" in each["Resources"])
    places = (NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes)
    for answer in [task.options(scheduling_strategy=place).remote() for place in places]:
        with suppress(ray.exceptions.RayError, OSError):  # The node or the run may be lost.
            for entry in ray.get(answer, timeout=_SECONDS):
                _merge(kept, entry)


def _on_this_node() -> list[Entry]:
    return list(KeptFiles(Path.cwd()).entries.values())


def _merge(kept: KeptFiles, entry: Entry) -> None:
    if known := kept.entries.get(entry.path):
        if entry.kind not in (known.kind, "unread", "named", "absent") and known.kind != "free":
            kept.append(entry if entry.kind == "free" else replace(known, kind=entry.kind))
    elif entry.sha256 and os.path.isfile(entry.path) and not entry.differs_from(entry.path):
        kept.append(kept.keep(entry.path, entry.kind))
    else:
        kept.append(replace(entry, is_copied=False))
