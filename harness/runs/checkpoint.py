"""A checkpoint holds what was learned, as JSON and plain arrays: no path, address or resource."""

import hashlib
import io
import json
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from harness.errors import ConfigError
from harness.runs import atomic, migrate
from harness.runs.s3 import bucket_copy

Arrays = dict[str, np.ndarray]
METADATA, _ARRAYS = "checkpoint.json", "arrays.npz"
_MAX_COMPRESSION, _SMALL_BYTES = 10, 64 << 20
POOL_PART = "pool_"
"""How the names of the parts that hold self-play's snapshots begin."""


class Damaged(ConfigError):
    """A checkpoint is incomplete, or has changed since it was written."""


@dataclass(frozen=True)
class Snapshot:
    framework: str
    iteration: int
    metadata: dict[str, Any]
    policies: dict[str, dict[str, Arrays]]
    """For each policy, its parts: `weights`, `optimizer`, and perhaps `target` and normalisers."""

    @property
    def return_mean(self) -> float | None:
        recent = self.metadata["scores"]["recent"]
        return fmean(sum(each["returns"].values()) for each in recent) if recent else None

    @property
    def score(self) -> float | None:
        score: float | None = self.metadata.get("score")
        return score

    @property
    def latest_score(self) -> float | None:
        """The score in its iteration's result, which may be from an earlier evaluation."""
        latest = self.metadata.get("latest_score")
        return float(latest["value"]) if latest else self.score

    @property
    def greedy(self) -> list[str]:
        """The policies that take their likeliest action. The others sample."""
        return list(self.metadata.get("greedy", ()))

    @property
    def curriculum_stage(self) -> int:
        return int(self.metadata.get("curriculum", {}).get("stage", 0))

    @property
    def ratings(self) -> list[tuple[int, float]]:
        """With self-play, the rating of each rated iteration so far, in order."""
        rated = self.metadata.get("league", {}).get("ratings", {})
        return sorted((int(name), each[0]) for name, each in rated.items() if name.isdecimal())

    @property
    def rated_since(self) -> int:
        """The iteration after which the ratings began again, if they ever did."""
        return int(self.metadata.get("league", {}).get("rated_since", 0))

    def without_episodes(self) -> "Snapshot":
        """A copy without the recent episodes, for a trial whose return and score start afresh."""
        scores = self.metadata["scores"] | {"recent": [], "newest": 0}
        metadata = self.metadata | {"scores": scores, "score": None}
        metadata.pop("latest_score", None)
        horizons = self.metadata.get("horizons", {}).items()
        metadata["horizons"] = {name: h | {"shortest": 0, "longest": 0} for name, h in horizons}
        if league := metadata.get("league"):
            metadata["league"] = {"pool": league["pool"], "rated_since": self.iteration}
            metadata["common_score"] = None
        return replace(self, metadata=metadata)


def write(snapshot: Snapshot, folder: Path) -> None:
    arrays: dict[str, Any] = {
        f"{policy}/{part}/{name}": array
        for policy, parts in snapshot.policies.items()
        for part, named in parts.items()
        for name, array in named.items()
    }
    np.savez(packed := io.BytesIO(), **arrays)
    header = {"framework": snapshot.framework, "iteration": snapshot.iteration}
    metadata = json.loads(atomic.as_json({"format": migrate.FORMAT} | header | snapshot.metadata))
    metadata["sha256"] = _digest(metadata, packed.getvalue())
    atomic.write_durably(folder / _ARRAYS, packed.getvalue())
    atomic.write_durably(folder / METADATA, atomic.as_json(metadata, indent=None))


def amend(folder: Path, changes: dict[str, Any]) -> None:
    """Change the metadata of a checkpoint that is intact. It keeps its format."""
    metadata = json.loads((folder / METADATA).read_text()) | changes
    if metadata.pop("sha256", None):
        metadata["sha256"] = _digest(metadata, (folder / _ARRAYS).read_bytes())
    atomic.replace(folder / METADATA, atomic.as_json(metadata, indent=None))


def read(folder: Path) -> Snapshot:
    bucket_copy.fetch(folder)
    try:
        metadata = json.loads(atomic.read_bytes(folder / METADATA))
        packed = atomic.read_bytes(folder / _ARRAYS)
        # A checkpoint with no digest is still covered by the zip file's own checksums.
        digest = metadata.pop("sha256", None)
        is_intact = not digest or digest == _digest(metadata, packed)
        migrate.checkpoint(metadata, folder)  # It refuses a newer format, whose digest may differ.
        if not is_intact:
            raise ValueError("its checksum is wrong")
        policies: dict[str, dict[str, Arrays]] = {}
        for key, array in _unpacked(packed):
            policy, part, name = key.split("/", 2)
            policies.setdefault(policy, {}).setdefault(part, {})[name] = array
        for parts in policies.values():
            migrate.policy(parts)
        return Snapshot(metadata.pop("framework"), metadata.pop("iteration"), metadata, policies)
    except PermissionError as error:
        raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.") from None
    except ConfigError:
        raise
    except Exception as error:  # A broken zip file can raise any of a dozen exception types.
        raise Damaged(f"The checkpoint {folder} is damaged ({error!s:.120}).") from None


def stamp(folder: Path) -> tuple[int, ...]:
    """Numbers that change with any write to the checkpoint. Empty if a file cannot be reached."""
    try:
        files = [(folder / name).stat() for name in (METADATA, _ARRAYS)]
    except OSError:
        return ()
    return tuple(n for f in files for n in (f.st_ino, f.st_size, f.st_mtime_ns, f.st_ctime_ns))


def _unpacked(packed: bytes) -> Iterator[tuple[str, np.ndarray]]:
    """We do not compress, and weights hardly can be. Zeros can, a thousand times over."""
    with np.load(io.BytesIO(packed)) as arrays:
        entries = arrays.zip.infolist()
        size = sum(each.file_size for each in entries)
        if size > max(_SMALL_BYTES, _MAX_COMPRESSION * len(packed)):
            raise ValueError(f"its {len(packed):,} bytes would unpack to {size:,}")
        # Python unpacks the other kinds with no regard for the size that they state.
        if {each.compress_type for each in entries} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
            raise ValueError("NumPy did not compress it")
        for key in arrays:
            if (array := arrays[key]).dtype.kind not in "biuf":
                raise ValueError(f"{key} does not hold numbers")
            yield key, array


def _digest(metadata: dict[str, Any], packed: bytes) -> str:
    return hashlib.sha256(json.dumps(metadata, sort_keys=True).encode() + packed).hexdigest()
