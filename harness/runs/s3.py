"""A run at an s3:// address. It is trained in a local folder, of which the bucket is a mirror."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from harness.errors import ConfigError
from harness.runs.directory import SUMMARY, resume_command
from harness.runs.lease import LEASE, Lease
from harness.runs.object_store import ObjectStore

MAX_OPEN_FILES = 200
Stamp = tuple[int, int]
"""A file's modification time and size."""


def is_address(location: object) -> bool:
    return "://" in str(location)


class FolderView:
    """A run's files at one moment, to be uploaded while training goes on.

    The summary and the trials' newest unsent files are held open. They can then be read even after
    the run has replaced the summary, or has deleted a checkpoint to make way for a newer one.
    """

    def __init__(self, folder: Path, sent: Mapping[str, Stamp]) -> None:
        self.folder = folder
        self.stamps: dict[str, Stamp] = {}
        for name in _files_in(folder):
            with suppress(FileNotFoundError):
                self.stamps[name] = _stamp(folder / name)
        if SUMMARY not in self.stamps:
            raise OSError(f"{folder} is gone.")
        unsent = [n for n, s in self.stamps.items() if n.startswith("tune/") and s != sent.get(n)]
        newest = sorted(unsent, key=self.stamps.__getitem__)[-MAX_OPEN_FILES:]
        self._open: dict[str, BinaryIO] = {}
        for name in (SUMMARY, *newest):
            with suppress(OSError):  # `read` tries again, and raises.
                self._open[name] = (folder / name).open("rb")

    def read(self, name: str) -> bytes:
        """The file's content. Each file can be read once."""
        with self._open.pop(name, None) or (self.folder / name).open("rb") as file:
            return file.read()

    def close(self) -> None:
        for file in self._open.values():
            file.close()


class S3Mirror:
    def __init__(self, address: str) -> None:
        self._store = ObjectStore(address)
        self.address = self._store.address
        self._lease: Lease | None = None
        self._sent: dict[str, Stamp] = {}

    def check_unused(self) -> None:
        with self._as_config_errors():
            if self._names():
                raise ConfigError(
                    f"{self.address} is in use, and a run is never overwritten. Choose another "
                    f"--out, or continue it: {resume_command(self.address)}"
                )

    def fetch(self, folder: Path) -> Path:
        with self._as_config_errors():
            if not (names := self._names()):
                raise ConfigError(f"There is no run at {self.address}.")
            for name in names:
                if (folder / name).resolve().is_relative_to(folder.resolve()):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (folder / name).write_bytes(self._store.get(name)[0])
                    self._sent[name] = _stamp(folder / name)
        return folder

    def mirror(self, folder: Path, *, delete: bool = True) -> None:
        """Make the bucket match the folder. Raises OSError or LeaseLost."""
        with closing(self.view(folder)) as view:
            self.upload(view, delete=delete)

    def view(self, folder: Path) -> FolderView:
        """Note what `upload` must send. This uses no network, and may overlap an upload."""
        return FolderView(folder, self._sent)

    def upload(self, view: FolderView, *, delete: bool = True) -> None:
        """Send what has changed, and only then delete what is gone. Raises OSError or LeaseLost."""
        # Metrics go before the checkpoints that they lead up to, and the summary last.
        for name in sorted(view.stamps, key=lambda n: (n == SUMMARY, "checkpoint_" in n, n)):
            if view.stamps[name] == self._sent.get(name):
                continue
            try:
                content = view.read(name)
            except FileNotFoundError:
                # Without this checkpoint, the bucket may still need its older ones.
                delete = delete and "checkpoint_" not in name
                continue
            self._confirm_lease()
            self._store.put(name, content)
            self._sent[name] = view.stamps[name]
        # A folder that is being deleted must not take the bucket's copy with it.
        with_checkpoints = {Path(name).parts[:2] for name in view.stamps if "checkpoint_" in name}
        for name in self._sent.keys() - view.stamps.keys() if delete else ():
            if name.startswith("tune/") and Path(name).parts[:2] not in with_checkpoints:
                continue
            if not (view.folder / SUMMARY).exists():
                raise OSError(f"{view.folder} is gone.")
            self._confirm_lease()
            self._store.delete(name)
            del self._sent[name]

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the run's lease for the block. Taking it also tests that the bucket is writable."""
        self._lease = Lease(self._store)
        with ExitStack() as stack:
            with self._as_config_errors():
                stack.enter_context(self._lease.held())
            yield

    def _confirm_lease(self) -> None:
        if self._lease:
            self._lease.confirm()

    def _names(self) -> list[str]:
        return [name for name in self._store.names() if name != LEASE]

    @contextmanager
    def _as_config_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(
                f"Cannot use {self.address}: {error}\n  Fix: check that the bucket exists, and "
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL."
            ) from None


def _files_in(folder: Path) -> list[str]:
    """The files to mirror. Links, which lead outside the run, locks and drafts are left out."""
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    found = (str(file.relative_to(folder)) for file in files if not file.is_symlink())
    return [name for name in found if "/." not in f"/{name}" and "__pycache__" not in name]


def _stamp(file: Path) -> Stamp:
    status = file.stat()
    return status.st_mtime_ns, status.st_size
