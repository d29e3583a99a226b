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

    from harness.runners.deaths import on_node

    kept = KeptFiles(run)
    nodes = (each["NodeID"] for each in ray.nodes() if each["Alive"] and "CPU" in each["Resources"])
    for answer in [on_node(node, _on_this_node).remote() for node in nodes]:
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
