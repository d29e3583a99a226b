"""Hashes of what an environment reads besides its copied code, to tell two versions of it apart."""

import hashlib
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from harness import usercode
from harness.config import Experiment
from harness.runs.data_paths import data_paths
from harness.runs.source_files import MAX_DATA_BYTES
from harness.runs.sources import SOURCE
from harness.runs.task import data_in_copy


def at_start(experiment: Experiment, run: Path) -> dict[str, str]:
    """`experiment` has its code in the run's copy, and its environment has been imported."""
    outside = {k: Path(v) for k, v in data_paths(experiment).items() if k.startswith("env.")}
    module = sys.modules.get(experiment.env.source.partition(":")[0])
    if (file := getattr(module, "__file__", None)) and not usercode.is_library(Path(file)):
        outside["module"] = Path(file)
    hashes = {name: _of_files([file]) for name, file in outside.items() if os.path.isfile(file)}
    return hashes | of_copy(experiment, run)


def of_copy(experiment: Experiment, run: Path) -> dict[str, str]:
    """Of the data that was copied with the environment's code."""
    file = usercode.file_of(experiment.env.source)
    if not (file and file.is_relative_to(run / SOURCE)):
        return {}
    files = [each for each in data_in_copy(file, run)[1] if not each.is_symlink()]
    return {"data": _of_files(files)} if files else {}


def _of_files(files: Iterable[Path]) -> str:
    hashes = []
    for file in files:
        with suppress(OSError):
            hashes.append(_of_file(file, (found := file.stat()).st_size, found.st_ctime_ns))
    return hashlib.sha256("".join(sorted(hashes)).encode()).hexdigest()[:16]


@lru_cache(maxsize=20_000)
def _of_file(file: Path, size: int, _changed_at: int) -> str:
    """Of a very large file, only the size and the beginning count."""
    with file.open("rb") as stream:
        return f"{size}:{hashlib.sha256(stream.read(MAX_DATA_BYTES)).hexdigest()}"
