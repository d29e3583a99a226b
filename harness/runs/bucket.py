"""A run at an s3:// address. It is trained in a local folder, of which the bucket is a mirror."""

import json
import os
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from harness.errors import ConfigError
from harness.runs.directory import SUMMARY, resume_command

LEASE_SECONDS = 30.0
_LEASE = ".lease"


def is_address(location: object) -> bool:
    return "://" in str(location)


class Bucket:
    def __init__(self, address: str) -> None:
        scheme, _, root = address.partition("://")
        self.address, self._root = address.rstrip("/"), root.strip("/")
        if scheme != "s3" or "/" not in self._root:
            raise ConfigError(f"{address} must be a folder, or an address like s3://bucket/name.")
        # The AWS library would ask the cloud's metadata address for a region and credentials.
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        from pyarrow import fs

        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        self._selector = fs.FileSelector(self._root, allow_not_found=True, recursive=True)
        self._store = fs.S3FileSystem(
            endpoint_override=endpoint,
            region=os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"),
            connect_timeout=5,
            request_timeout=60,
        )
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
                    (folder / name).write_bytes(self._get(name))
                    self._sent[name] = _stamp(folder / name)
        return folder

    def mirror(self, folder: Path) -> None:
        """Send what has changed, and only then remove what is gone. Raises OSError."""
        names = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]
        names = [name for name in names if "/." not in f"/{name}"]
        # Metrics go before the checkpoints that they lead up to, and the summary last.
        for name in sorted(names, key=lambda name: (name == SUMMARY, "checkpoint_" in name, name)):
            with suppress(FileNotFoundError):
                if (stamp := _stamp(folder / name)) != self._sent.get(name):
                    self._put(name, (folder / name).read_bytes())
                    self._sent[name] = stamp
        for name in self._sent.keys() - set(names):
            with suppress(FileNotFoundError):
                self._store.delete_file(f"{self._root}/{name}")
            del self._sent[name]

    @contextmanager
    def held(self) -> Iterator[None]:
        """Be the run's only writer, which also shows that the bucket takes writes.

        A bucket has no locks, so the holder renews a lease, and a killed one's runs out.
        """
        owner, done = secrets.token_hex(8), threading.Event()

        def renew() -> None:
            lease = {"owner": owner, "until": time.time() + LEASE_SECONDS}
            self._put(_LEASE, json.dumps(lease).encode())

        def keep_renewing() -> None:
            while not done.wait(LEASE_SECONDS / 4):
                with suppress(OSError):
                    renew()

        with self._explained():
            if self._lease()["until"] < time.time():
                renew()
                time.sleep(0.5)  # Of two that saw no lease, the later writer wins.
            if self._lease()["owner"] != owner:
                raise ConfigError(
                    f"Another process is training {self.address}. If it was killed, try again "
                    f"in {LEASE_SECONDS:.0f} seconds."
                )
        renewer = threading.Thread(target=keep_renewing, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            done.set()
            renewer.join()
            with suppress(OSError):
                self._store.delete_file(f"{self._root}/{_LEASE}")

    def _lease(self) -> Any:
        try:
            return json.loads(self._get(_LEASE))
        except FileNotFoundError:
            return {"owner": None, "until": 0}

    def _names(self) -> list[str]:
        found = (info.path for info in self._store.get_file_info(self._selector) if info.is_file)
        return sorted({path.removeprefix(f"{self._root}/") for path in found} - {_LEASE})

    def _get(self, name: str) -> bytes:
        with self._store.open_input_stream(f"{self._root}/{name}", compression=None) as stream:
            return bytes(stream.read())

    def _put(self, name: str, content: bytes) -> None:
        with self._store.open_output_stream(f"{self._root}/{name}", compression=None) as stream:
            stream.write(content)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(
                f"Cannot use {self.address}: {error}\n  Fix: check that the bucket exists, and "
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL."
            ) from None


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns
