"""A run at an s3:// address. It is trained in a local folder, of which the bucket is a mirror."""

import json
import os
import re
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from harness import redaction
from harness.errors import ConfigError
from harness.runs import atomic
from harness.runs.directory import SUMMARY, RunDirectory, resume_command
from harness.runs.s3.lease import LEASE, Lease
from harness.runs.s3.object_store import ObjectStore

MAX_OPEN_FILES = 200
_MIRRORED_TO, _PROVENANCE = ".bucket", "provenance.json"
_PRINTED = re.compile(r"logs/|wandb/.*\.log$|tune/[^/]+/error\.")
_CHECKPOINT = re.compile(r"tune/([^/]+)/checkpoint_(\d+)/checkpoint\.json")
Stamp = tuple[int, int]
"""A file's modification time and size."""


class _Start(NamedTuple):
    time: str
    cwd: str
    command: list[str]


def is_address(location: object) -> bool:
    return "://" in str(location)


class FolderView:
    """A run's files at one moment, to be uploaded while training goes on.

    The summary and the trials' newest unsent files are held open. They can then be read even after
    the run has replaced the summary, or has deleted a checkpoint to make way for a newer one.
    """

    def __init__(self, folder: Path, sent: Mapping[str, Stamp]) -> None:
        self.folder = folder
        self.stamps = dict(_files_in(folder))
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
            if self._versions():
                raise ConfigError(
                    f"{self.address} is in use, and a run is never overwritten. Choose another "
                    f"--out, or continue it: {resume_command(self.address)}"
                )

    def versions(self) -> dict[str, str]:
        """The version of each of the run's files, by its name."""
        with self._as_config_errors():
            if not (versions := self._versions()):
                raise ConfigError(f"There is no run at {self.address}.")
        return versions

    def download(self, name: str, folder: Path) -> bool:
        """Returns False if the bucket no longer has the file."""
        with self._as_config_errors():
            try:
                content, _ = self._store.get(name)
            except FileNotFoundError:
                return False
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return True

    def fetch(self, folder: Path) -> Path:
        for name in self.versions():
            if self.download(name, folder):
                self._sent[name] = _stamp(folder / name)
        return folder

    def folder_to_resume(self) -> Path:
        """The local folder that the bucket mirrors, unless that is behind. Or else a new copy."""
        names = self.versions()
        with self._as_config_errors():
            starts = _starts(self._store.get(_PROVENANCE)[0]) if _PROVENANCE in names else []
        saved = _saved_iterations(names)
        own = [
            (_saved_iterations(dict(_files_in(folder))), folder, local)
            for folder, local in self._local_folders(starts)
        ]
        for iterations, folder, local in sorted(own, key=lambda each: each[0], reverse=True):
            if iterations >= saved and local[: len(starts)] == starts:
                self._sent = dict.fromkeys(names, (0, 0))
                return folder
            if iterations > saved:
                raise ConfigError(
                    f"{folder} is ahead of {self.address}, but that has since been resumed "
                    f"elsewhere.\n  Fix: go on from the folder with `{resume_command(folder)}`, or "
                    "move it out of runs/ to go on from the bucket."
                )
        return self.fetch(RunDirectory.create(self.address.rpartition("/")[2], None).path)

    def mirror(self, folder: Path, *, delete: bool = True) -> None:
        """Make the bucket match the folder. Raises OSError or LeaseLost."""
        with closing(self.view(folder)) as view:
            self.upload(view, delete=delete)

    def view(self, folder: Path) -> FolderView:
        """Note what `upload` must send. This uses no network, and may overlap an upload."""
        view, mark = FolderView(folder, self._sent), folder / _MIRRORED_TO
        with suppress(OSError):  # A full disk must not keep the run from the bucket.
            if not mark.exists():
                atomic.replace(mark, self.address.encode())
        return view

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
            is_printed = _PRINTED.match(name)
            self._store.put(name, redaction.blanked_bytes(content) if is_printed else content)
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

    def _versions(self) -> dict[str, str]:
        """Without the lease, or a name that would lead out of a run's folder."""
        listed = self._store.versions().items()
        return {n: v for n, v in listed if n != LEASE and not {"", ".."} & set(n.split("/"))}

    def _local_folders(self, starts: list[_Start]) -> Iterator[tuple[Path, list[_Start]]]:
        """The folders under runs/ that have been mirrored here, each with its own starts."""
        places = {Path.cwd(), *(Path(each.cwd) for each in starts)}
        for file in sorted(f for each in places for f in each.glob(f"runs/*/{_PROVENANCE}")):
            with suppress(OSError):
                local, mark = _starts(file.read_bytes()), file.with_name(_MIRRORED_TO)
                if local and local[:1] == starts[:1]:
                    words = [word for each in local for word in each.command]
                    named = [mark.read_text()] if mark.exists() else words
                    if self.address in (each.removeprefix("--out=").rstrip("/") for each in named):
                        yield file.parent, local

    @contextmanager
    def _as_config_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(
                f"Cannot use {self.address}: {error}\n  Fix: check that the bucket exists, and "
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL."
            ) from None


class BackgroundMirror:
    """Uploads from a thread, one at a time. Of those requested meanwhile, only the newest follows.

    Call it from the thread that writes the run, so that each view is taken between two writes.
    """

    def __init__(self, bucket: S3Mirror) -> None:
        self._bucket, self._uploading = bucket, threading.Lock()
        self._next: deque[tuple[FolderView, bool]] = deque()
        self._errors: deque[Exception] = deque()

    def start(self, folder: Path, *, delete: bool = True) -> None:
        """Have the folder mirrored as it is now. Any failure goes to `take_errors`."""
        try:
            view = self._bucket.view(folder)
        except OSError as error:
            return self._errors.append(error)
        self._drop_next()
        self._next.append((view, delete))
        threading.Thread(target=self._upload_next, daemon=True).start()

    def take_errors(self) -> list[Exception]:
        return [self._errors.popleft() for _ in range(len(self._errors))]

    def finish(self, folder: Path, *, delete: bool = True) -> None:
        """Wait for the current upload, then mirror in this thread. Raises OSError or LeaseLost."""
        self._drop_next()
        with self._uploading:
            self._errors.clear()  # This upload either makes up for them or meets them again.
            self._bucket.mirror(folder, delete=delete)

    def _drop_next(self) -> None:
        with suppress(IndexError):
            self._next.pop()[0].close()

    def _upload_next(self) -> None:
        with self._uploading, suppress(IndexError):
            view, delete = self._next.pop()
            try:
                self._bucket.upload(view, delete=delete)
            except Exception as error:
                self._errors.append(error)
            finally:
                view.close()


def _starts(provenance: bytes) -> list[_Start]:
    try:
        starts = json.loads(provenance)["starts"]
        return [_Start(each["time"], each["cwd"], each["command"]) for each in starts]
    except (ValueError, LookupError, TypeError):
        return []


def _saved_iterations(names: Iterable[str]) -> int:
    """How many iterations the newest checkpoints among a run's files hold, over all its trials."""
    found = sorted((each[1], int(each[2])) for each in map(_CHECKPOINT.fullmatch, names) if each)
    return sum(dict(found).values())


def _files_in(folder: Path | str, prefix: str = "") -> Iterator[tuple[str, Stamp]]:
    """The files to mirror. Links, which lead outside the run, locks and drafts are left out."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name == "__pycache__" or entry.is_symlink():
                continue
            if entry.is_dir():
                yield from _files_in(entry.path, f"{prefix}{entry.name}/")
                continue
            with suppress(FileNotFoundError):
                yield prefix + entry.name, _stamp(entry)


def _stamp(file: Path | os.DirEntry[str]) -> Stamp:
    status = file.stat()
    return status.st_mtime_ns, status.st_size
