"""A checkpoint holds what was learned, as JSON and plain arrays: no path, address or resource."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness.errors import ConfigError

FORMAT = 1
Arrays = dict[str, np.ndarray]
_FACTS, _ARRAYS = "checkpoint.json", "arrays.npz"


@dataclass(frozen=True)
class Snapshot:
    framework: str
    iteration: int
    facts: dict[str, Any]
    policies: dict[str, dict[str, Arrays]]
    """For each policy, its parts: `weights`, `optimizer`, and perhaps `target` and `normalizer`."""


def write(snapshot: Snapshot, folder: Path) -> None:
    arrays: dict[str, Any] = {
        f"{policy}/{part}/{name}": array
        for policy, parts in snapshot.policies.items()
        for part, named in parts.items()
        for name, array in named.items()
    }
    np.savez(folder / _ARRAYS, **arrays)
    header = {"format": FORMAT, "framework": snapshot.framework, "iteration": snapshot.iteration}
    (folder / _FACTS).write_text(json.dumps(header | snapshot.facts))


def read(folder: Path) -> Snapshot:
    facts = json.loads((folder / _FACTS).read_text())
    if (version := facts.pop("format")) > FORMAT:
        raise ConfigError(
            f"{folder} has format {version}, from a newer harness. Upgrade to read it."
        )
    policies: dict[str, dict[str, Arrays]] = {}
    with np.load(folder / _ARRAYS) as arrays:
        for key in arrays:
            policy, part, name = key.split("/", 2)
            policies.setdefault(policy, {}).setdefault(part, {})[name] = arrays[key]
    return Snapshot(facts.pop("framework"), facts.pop("iteration"), facts, policies)
