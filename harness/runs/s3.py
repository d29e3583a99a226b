"""A run at an s3:// address. It is trained in a local folder, of which the bucket is a mirror."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from harness.errors import ConfigError
from harness.runs.directory import SUMMARY, resume_command
from harness.runs.lease import LEASE, Lease
from harness.runs.object_store import ObjectStore


def is_address(location: object) -> bool:
    return "://" in str(location)


class S3Mirror:
    def __init__(self, address: str) -> None:
        self._store = ObjectStore(address)
        self.address = self._store.address
        self._lease: Lease | None = None
        self._sent: dict[str, tuple[int, int]] = {}

    def check_unused(self) -> None:
        with self._explained():
            if self._names():
                raise ConfigError(
                    f"{self.address} is in use, and a run is never overwritten. Choose another "
                    f"--out, or continue it: {resume_command(self.address)}"
                )

    def fetch(self, folder: Path) -> Path:
        with self._explained():
            if not (names := self._names()):
                raise ConfigError(f"There is no run at {self.address}.")
            for name in names:
                if (folder / name).resolve().is_relative_to(folder.resolve()):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(self._store.get(name)[0])
                    self._sent[name] = _stamp(folder / name)
        return folder

    def mirror(self, folder: Path, *, delete: bool = True) -> None:
        """Send what has changed, and only then delete what is gone. Raises OSError or LeaseLost."""
        if SUMMARY not in (names := _files_in(folder)):
            raise OSError(f"{folder} is gone.")
        # Metrics go before the checkpoints that they lead up to, and the summary last.
        for name in sorted(names, key=lambda name: (name == SUMMARY, "checkpoint_" in name, name)):
            with suppress(FileNotFoundError):
                if (stamp := _stamp(folder / name)) != self._sent.get(name):
                    self._confirm_lease()
                    self._store.put(name, (folder / name).read_bytes())
                    self._sent[name] = stamp
        # A folder that is being deleted must not take the bucket's copy with it.
        folders = {Path(*Path(name).parts[:2]) for name in names if "checkpoint_" in name}
        for name in self._sent.keys() - set(names) if delete else ():
            if Path(name).parts[0] == "tune" and Path(*Path(name).parts[:2]) not in folders:
                continue
            if not (folder / SUMMARY).exists():
                raise OSError(f"{folder} is gone.")
            self._confirm_lease()
            self._store.delete(name)
            del self._sent[name]

    @contextmanager
    def held(self) -> Iterator[None]:
        """Be the run's only writer, which also shows that the bucket takes writes."""
        self._lease = Lease(self._store)
        with ExitStack() as stack:
            with self._explained():
                stack.enter_context(self._lease.held())
            yield

    def _confirm_lease(self) -> None:
        if self._lease:
            self._lease.confirm()

    def _names(self) -> list[str]:
        return [name for name in self._store.names() if name != LEASE]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(
                f"Cannot use {self.address}: {error}\n  Fix: check that the bucket exists, and "
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL."
            ) from None


def _files_in(folder: Path) -> list[str]:
    """Without links, which lead to the user's own files, and without locks and drafts."""
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    found = (str(file.relative_to(folder)) for file in files if not file.is_symlink())
    return [name for name in found if "/." not in f"/{name}" and "__pycache__" not in name]


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns
