"""Keeps a second writer out of a run in a bucket, which has no locks."""

import json
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from harness.errors import ConfigError, TrialError
from harness.runs.s3.object_store import ChangedMeanwhile, ObjectStore

LEASE_SECONDS = 30.0
LEASE = ".lease"


class LeaseLost(TrialError):
    """Another process has taken the run over."""


class Lease:
    """An object in the bucket that names its owner. It expires, in case the owner is killed.

    Each write is conditional on the version that was read just before, so if two processes race,
    one of them fails.
    """

    def __init__(self, store: ObjectStore) -> None:
        self._store, self._owner = store, secrets.token_hex(8)
        self._until, self._version = 0.0, ""
        self._lock = threading.Lock()

    @contextmanager
    def held(self) -> Iterator[None]:
        self._acquire()
        done = threading.Event()

        def keep_renewing() -> None:
            with suppress(LeaseLost):  # The next write to the bucket reports it.
                while not done.wait(LEASE_SECONDS / 4):
                    with suppress(OSError):
                        self._renew()

        renewer = threading.Thread(target=keep_renewing, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            done.set()
            renewer.join()
            with suppress(OSError, LeaseLost):
                self._renew()
                self._store.delete(LEASE, self._version)
            self._until = 0.0  # An upload that is still running then fails to confirm the lease.

    def confirm(self) -> None:
        """Call before each write: the lease may have expired while this process was suspended."""
        if self._until - time.time() < LEASE_SECONDS / 2:
            self._renew()

    def _acquire(self) -> None:
        lease, version = self._read()
        with suppress(ChangedMeanwhile):
            if lease["until"] < time.time():
                return self._write(version)
        raise ConfigError(
            f"Another process is training {self._store.address}. If it was killed, try again in "
            f"{LEASE_SECONDS:.0f} seconds."
        )

    def _renew(self) -> None:
        with self._lock:
            lease, version = self._read()
            with suppress(ChangedMeanwhile):
                if lease["owner"] == self._owner:
                    return self._write(version)
            self._until = 0.0
        raise LeaseLost(
            f"Another process took over {self._store.address} while this one was suspended or "
            "offline, so this one writes no more there."
        )

    def _read(self) -> tuple[dict[str, Any], str | None]:
        try:
            content, version = self._store.get(LEASE)
        except FileNotFoundError:
            return {"owner": None, "until": 0}, None
        return json.loads(content), version

    def _write(self, version: str | None) -> None:
        until = time.time() + LEASE_SECONDS
        content = json.dumps({"owner": self._owner, "until": until}).encode()
        try:
            self._version = self._store.replace(LEASE, content, version)
        except ChangedMeanwhile:
            # The client retries a request whose answer was lost, so the change may be our own.
            lease, current = self._read()
            if lease["owner"] != self._owner or current is None:
                raise
            self._version = current
        self._until = until
