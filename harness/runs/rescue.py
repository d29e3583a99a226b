"""Detects that a run's folder was renamed or deleted during training, and finds or restores it."""

import os
import pickle
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from harness.errors import ConfigError
from harness.runs.directory import EXPERIMENT, RunDirectory

MAX_CHECKPOINT_BYTES = 1 << 30


class Rescue:
    """Holds the folder open to follow a rename, and backs its files up in an unnamed file."""

    def __init__(self, run: RunDirectory) -> None:
        self._folder = os.open(run.path, os.O_RDONLY)
        self._backup = tempfile.TemporaryFile()  # noqa: SIM115
        self._bytes_left = MAX_CHECKPOINT_BYTES
        self._expected: set[Path] = set()

    def close(self) -> None:
        os.close(self._folder)
        with suppress(OSError):
            self._backup.close()

    def back_up(self, run: RunDirectory, folder: Path) -> None:
        """Back up the files below the folder, except logs. Checkpoints have a total size limit."""
        for parent, folders, names in os.walk(folder):
            folders[:] = [each for each in folders if Path(parent, each) not in _log_folders(run)]
            files = [Path(parent, name) for name in names if not name.startswith(".")]
            files = [each for each in files if not each.is_symlink()]
            with suppress(OSError):
                if Path(parent).name.startswith(("checkpoint_", "damaged_")):
                    if (size := sum(each.stat().st_size for each in files)) > self._bytes_left:
                        continue
                    self._bytes_left -= size
                for file in files:
                    self.record_write(run, file, file.read_bytes(), "wb")

    def record_write(self, run: RunDirectory, file: Path, content: bytes, mode: str) -> None:
        """Add to the backup a write of `content` to `file`, which was opened in `mode`."""
        name = file.relative_to(run.path)
        if name.name == "result.json" or name == Path(EXPERIMENT):
            self._expected.add(name)
        permissions = 0o600
        with suppress(OSError):
            permissions = file.stat().st_mode
        with suppress(OSError):  # Training matters more than its backup.
            pickle.dump((name, content, mode, permissions), self._backup)

    def is_at(self, path: Path, trials: Iterable[str]) -> bool:
        """Whether the run is still there, with the results of those trials."""
        names = {Path(EXPERIMENT), *(Path("tune", each, "result.json") for each in trials)}
        try:
            is_same = os.path.samestat(os.fstat(self._folder), path.stat())
        except (FileNotFoundError, NotADirectoryError):
            return False
        return is_same and all((path / each).exists() for each in names & self._expected)

    def renamed(self, trials: Iterable[str]) -> RunDirectory | None:
        path = Path(f"/proc/self/fd/{self._folder}").readlink()
        return RunDirectory(path) if self.is_at(path, trials) else None

    def restore(self, lost: RunDirectory) -> RunDirectory:
        """Restore the backup into a new folder, beside the lost one if possible."""
        try:
            run = RunDirectory.create_near(lost.path.with_name(f"{lost.path.name}-rescued"))
        except ConfigError:
            run = RunDirectory.create("", Path(tempfile.mkdtemp(prefix="harness-rescued-")))
        with suppress(OSError):
            self._backup.flush()
        self._backup.seek(0)
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                name, content, mode, permissions = pickle.load(self._backup)
                (run.path / name).parent.mkdir(parents=True, exist_ok=True)
                with (run.path / name).open(mode) as file:
                    os.fchmod(file.fileno(), permissions & 0o777 | 0o600)
                    file.write(content)
        self._backup.seek(0, os.SEEK_END)
        os.close(self._folder)
        self._folder = os.open(run.path, os.O_RDONLY)
        self._expected = {each for each in self._expected if (run.path / each).exists()}
        return run


def _log_folders(run: RunDirectory) -> tuple[Path, ...]:
    return run.logs, run.path / "wandb"
