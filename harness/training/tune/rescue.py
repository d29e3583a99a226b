"""Follows a run's folder that is renamed during training, and replaces one that is deleted."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from harness.errors import ConfigError
from harness.runs.directory import EXPERIMENT, RunDirectory

_INPUTS = (EXPERIMENT, "*.json", "files.jsonl", "initial/*", "source/**/*.py", "tune/*/changes.*")
"""What the weights need to be of use. Data files are still where the run found them."""


class Rescue:
    """Holds the folder and the running trials' results open, so they outlast their names."""

    def __init__(self, run: Path) -> None:
        self._folder = os.open(run, os.O_RDONLY)
        files = (file for pattern in _INPUTS for file in run.glob(pattern) if file.is_file())
        self._inputs = {f.relative_to(run): (f.read_bytes(), f.stat().st_mode) for f in files}
        self._results: dict[str, BinaryIO] = {}

    def close(self) -> None:
        os.close(self._folder)
        for file in self._results.values():
            file.close()

    def find(self, run: Path, trials: Iterable[str]) -> Path | None:
        """Where the run is now. None if it is deleted, or the results of a running trial are."""
        if not self._is_at(run):
            run = Path(f"/proc/self/fd/{self._folder}").readlink()
            if not self._is_at(run):
                return None
        before, self._results = self._results, {}
        for name in (f"tune/{trial}/result.json" for trial in trials):
            try:  # It is opened anew each time, as a rewind replaces it.
                self._results[name] = (run / name).open("rb")
            except OSError:
                if name in before:  # It has just been deleted, which the next call finds.
                    self._results[name] = before.pop(name)
        for file in before.values():
            file.close()
        return run

    def restore(self, lost: Path) -> Path:
        """Write what is held into a new folder, beside the lost one if possible."""
        try:
            run = RunDirectory.create_near(lost.with_name(f"{lost.name}-rescued")).path
        except ConfigError:
            run = RunDirectory.create("", Path(tempfile.mkdtemp(prefix="harness-rescued-"))).path
        results = {Path(name): (file.read(), 0o644) for name, file in self._results.items()}
        for name, (content, mode) in (self._inputs | results).items():
            (run / name).parent.mkdir(parents=True, exist_ok=True)
            (run / name).touch(mode & 0o777 | 0o600)
            (run / name).write_bytes(content)
        self.close()
        self._folder, self._results = os.open(run, os.O_RDONLY), {}
        return run

    def _is_at(self, path: Path) -> bool:
        has_all = all((path / name).exists() for name in (EXPERIMENT, *self._results))
        with suppress(FileNotFoundError):
            return has_all and os.path.samestat(os.fstat(self._folder), path.stat())
        return False
