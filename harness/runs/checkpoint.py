"""A checkpoint holds what was learned, as JSON and plain arrays: no path, address or resource."""

import hashlib
import io
import json
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from harness.errors import ConfigError
from harness.runs import atomic

FORMAT = 1
Arrays = dict[str, np.ndarray]
FACTS, _ARRAYS = "checkpoint.json", "arrays.npz"


class Damaged(ConfigError):
    """A checkpoint is incomplete, or has changed since it was written."""


@dataclass(frozen=True)
class Snapshot:
    framework: str
    iteration: int
    facts: dict[str, Any]
    policies: dict[str, dict[str, Arrays]]
    """For each policy, its parts: `weights`, `optimizer`, and perhaps `target` and `normalizer`."""

    @property
    def return_mean(self) -> float | None:
        recent = self.facts["scores"]["recent"]
        return fmean(sum(each["returns"].values()) for each in recent) if recent else None

    @property
    def score(self) -> float | None:
        score: float | None = self.facts.get("score", self.return_mean)
        return score

    def without_episodes(self) -> "Snapshot":
        """For a trial whose returns are not to be averaged with these."""
        scores = self.facts["scores"] | {"recent": []}
        return replace(self, facts=self.facts | {"scores": scores, "score": None})


def write(snapshot: Snapshot, folder: Path) -> None:
    arrays: dict[str, Any] = {
        f"{policy}/{part}/{name}": array
        for policy, parts in snapshot.policies.items()
        for part, named in parts.items()
        for name, array in named.items()
    }
    np.savez(packed := io.BytesIO(), **arrays)
    header = {"format": FORMAT, "framework": snapshot.framework, "iteration": snapshot.iteration}
    facts = json.loads(atomic.as_json(header | snapshot.facts))
    facts["sha256"] = _digest(facts, packed.getvalue())
    atomic.write_durably(folder / _ARRAYS, packed.getvalue())
    atomic.write_durably(folder / FACTS, atomic.as_json(facts, indent=None))


def read(folder: Path) -> Snapshot:
    try:
        facts, packed = json.loads((folder / FACTS).read_text()), (folder / _ARRAYS).read_bytes()
        if facts["format"] > FORMAT:
            raise ConfigError(
                f"{folder} has format {facts['format']}, from a newer harness. Upgrade to read it."
            )
        # One with no digest still has the zip file's own checksums.
        if (digest := facts.pop("sha256", None)) and digest != _digest(facts, packed):
            raise ValueError("its checksum is wrong")
        policies: dict[str, dict[str, Arrays]] = {}
        with np.load(io.BytesIO(packed)) as arrays:
            for key in arrays:
                policy, part, name = key.split("/", 2)
                policies.setdefault(policy, {}).setdefault(part, {})[name] = arrays[key]
        del facts["format"]
        return Snapshot(facts.pop("framework"), facts.pop("iteration"), facts, policies)
    except PermissionError as error:
        raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.") from None
    except ConfigError:
        raise
    except Exception as error:  # A zip file can be broken in a dozen classes of error.
        raise Damaged(f"The checkpoint {folder} is damaged ({error!s:.120}).") from None


def _digest(facts: dict[str, Any], packed: bytes) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode() + packed).hexdigest()
