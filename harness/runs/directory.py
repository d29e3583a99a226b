"""Creates a run directory, locks it against other writers, and writes its files."""

import errno
import fcntl
import itertools
import os
import re
import shlex
import shutil
import threading
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness import invocation, redaction
from harness.config.document import map_references
from harness.config.yaml_io import dump
from harness.errors import ConfigError
from harness.runs import atomic, migrate

if TYPE_CHECKING:
    from harness.runs.trial_directory import TrialDirectory

EXPERIMENT, PLAN, SUMMARY = "experiment.yaml", "plan.json", "summary.json"
_LOCK, _RESERVE = ".lock", ".reserve"
_RESERVED_BYTES = 128 << 10


def is_run(names: Container[str]) -> bool:
    """Whether a folder with these entries is a run, even one that is starting or lacks a file."""
    files = sum(name in names for name in (EXPERIMENT, PLAN, SUMMARY))
    has_started = _LOCK in names and "logs" in names and (files > 0 or _RESERVE in names)
    return files > 1 or has_started


def resume_command(run: Path | str) -> str:
    """The command that resumes the run, in the form in which the user started this one."""
    if isinstance(run, Path) and run.is_relative_to(Path.cwd()):
        run = run.relative_to(Path.cwd())
    return f"{invocation.command()} resume {shlex.quote(str(run))}"


def check_unused(out: Path) -> None:
    if (out / EXPERIMENT).exists() and (out / "logs").exists():
        raise ConfigError(
            f"{out} holds a run, and a run is never overwritten. Choose another --out, or "
            f"continue it: {resume_command(out)}"
        )
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(f"{out} is in use, and a run is never overwritten. Choose another --out.")


def folder_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name).strip("-.")[:80] or "run"


def _claim(path: Path) -> bool:
    try:
        path.mkdir(parents=True, exist_ok=True)
        # Of two processes that want one folder, only one can make this.
        (path / "logs").mkdir()
    except OSError as error:
        if not os.path.exists(path / "logs"):
            raise ConfigError(f"Cannot create {path}: {error.strerror}.") from None
        return False
    return True


def _lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @classmethod
    def create(cls, name: str, out: Path | None) -> "RunDirectory":
        """Create the run in `out`, or without that, in a new folder under runs/."""
        if out is None:
            time_stamp = f"{datetime.now():%Y%m%d-%H%M%S}"
            return cls.create_near(Path("runs", f"{folder_name(name)}-{time_stamp}"))
        while True:
            check_unused(out)
            if _claim(out):
                return cls(out.resolve())

    @classmethod
    def create_near(cls, first: Path) -> "RunDirectory":
        """Create the run in `first`, or if that is taken, in a folder with a number added."""
        others = (first.with_name(f"{first.name}-{number}") for number in itertools.count(2))
        return cls(next(filter(_claim, itertools.chain([first], others))).resolve())

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def trial(self, name: str) -> "TrialDirectory":
        # It imports NumPy, which would slow down `harness ls`.
        from harness.runs.trial_directory import TrialDirectory

        return TrialDirectory(self.path / "tune" / name)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Lock the run for the block. The kernel releases the lock if the process is killed."""
        try:
            self.logs.mkdir(exist_ok=True)
            lock = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise ConfigError(f"Cannot write to {self.path}: {error.strerror}.") from None
        try:
            if not _lock(lock, fcntl.LOCK_EX):
                time.sleep(0.2)  # `is_released` holds the lock for a moment.
                if not _lock(lock, fcntl.LOCK_EX):
                    raise ConfigError(
                        f"Another process is training {self.path}. Stop it, or wait for it to end."
                    )
            with suppress(OSError):
                atomic.write_durably(self.path / _RESERVE, os.urandom(_RESERVED_BYTES))
            yield
        finally:
            self.use_reserve()
            os.close(lock)

    def is_released(self) -> bool:
        """Whether no process is known to write this folder. A copy may lack the lock file."""
        try:
            with (self.path / _LOCK).open("rb") as lock:
                return _lock(lock.fileno(), fcntl.LOCK_SH)
        except OSError as error:
            return isinstance(error, FileNotFoundError)

    def check_room(self) -> None:
        """Raise if the disk is nearly full. On a full one, TensorBoard's writer would hang."""
        if shutil.disk_usage(self.path).free < _RESERVED_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def use_reserve(self) -> None:
        """Free the disk space that was reserved for the final summary."""
        with suppress(OSError):
            (self.path / _RESERVE).unlink()

    def write_experiment(self, tree: dict[str, Any], moved: dict[str, str]) -> None:
        """Store the settings. Those of an earlier start go to history/, with its plan."""
        if (self.path / PLAN).exists():
            folders = (self.path / "history" / str(number) for number in itertools.count(1))
            folder = next(each for each in folders if not each.exists())
            folder.mkdir(parents=True)
            for name in (EXPERIMENT, PLAN):
                # An older run has its secrets in these.
                (folder / name).write_bytes(
                    redaction.blanked_bytes((self.path / name).read_bytes())
                )
        tree = map_references(tree, lambda reference: moved.get(reference, reference))
        atomic.replace(self.path / EXPERIMENT, dump({"format": migrate.FORMAT} | tree).encode())

    def set_aside(self, name: str) -> None:
        """Keep a damaged file under another name, before it is replaced."""
        if (self.path / name).exists():
            names = (self.path / f"damaged_{number}_{name}" for number in itertools.count(1))
            shutil.copyfile(self.path / name, next(each for each in names if not each.exists()))

    def write_json(self, name: str, content: Any) -> None:
        atomic.replace(self.path / name, atomic.as_json(content))


@contextmanager
def blanking_logs(run: Callable[[], RunDirectory]) -> Iterator[None]:
    """Blank the secrets that get printed: in the main log as it grows, in case of a kill, and in
    the other logs at the end, when they arrive."""
    has_ended = threading.Event()

    def follow() -> None:
        position = 0
        while not has_ended.wait(0.5):
            with suppress(OSError):
                position = redaction.blank_file(run().logs / "harness.log", position)

    threading.Thread(target=follow, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
        for file in run().logs.rglob("*") if redaction.known() else ():
            with suppress(OSError):
                redaction.blank_file(file)
