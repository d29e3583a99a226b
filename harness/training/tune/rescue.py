"""Follows a run's folder that is renamed during training, and replaces one that is deleted."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from harness.errors import ConfigError
from harness.runs import atomic
from harness.runs.directory import EXPERIMENT, RunDirectory

MAX_CHECKPOINT_BYTES = 1 << 30
"""No more checkpoints are backed up once the backup has this size."""


class Rescue:
    """Holds the folder and the running trials' results open, so they outlast their names.

    The files that no longer change are copied into an unnamed file.
    """

    def __init__(self, run: Path) -> None:
        self._folder = os.open(run, os.O_RDONLY)
        self._results: dict[str, BinaryIO] = {}
        self._backup = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._copies: dict[Path, tuple[int, int, int]] = {}
        """Each file's offset and size in the backup, and its mode."""
        self.back_up(run, run)

    def close(self) -> None:
        os.close(self._folder)
        for file in (self._backup, *self._results.values()):
            file.close()

    def back_up(self, run: Path, folder: Path) -> None:
        """Copy the files below that folder of the run, except logs."""
        for parent, folders, names in os.walk(folder):
            if Path(parent) == run:
                folders[:] = set(folders) - {"logs", "wandb"}
            if "checkpoint_" in Path(parent).name and self._backup.tell() > MAX_CHECKPOINT_BYTES:
                continue
            for file in (Path(parent, name) for name in names if not name.startswith(".")):
                with suppress(OSError):  # Training matters more than its backup.
                    content, at = atomic.read_bytes(file), self._backup.tell()
                    if self._backup.write(content) == len(content):
                        self._copies[file.relative_to(run)] = at, len(content), file.stat().st_mode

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
        for name, (at, size, mode) in self._copies.items():
            _put(run / name, os.pread(self._backup.fileno(), size, at), mode)
        for result, file in self._results.items():
            with file:
                _put(run / result, file.read(), 0o644)
        os.close(self._folder)
        self._folder, self._results = os.open(run, os.O_RDONLY), {}
        return run

    def _is_at(self, path: Path) -> bool:
        has_all = all((path / name).exists() for name in (EXPERIMENT, *self._results))
        with suppress(FileNotFoundError):
            return has_all and os.path.samestat(os.fstat(self._folder), path.stat())
        return False


def _put(file: Path, content: bytes, mode: int) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch(mode & 0o777 | 0o600)
    file.write_bytes(content)
