"""Mirrors a run to its bucket from a thread, so that training does not wait for the network."""

import threading
from collections import deque
from pathlib import Path

from harness.runs.s3.mirror import FolderView, S3Mirror


class BackgroundMirror:
    """One upload runs at a time. Of those requested meanwhile, only the newest follows it.

    Call its methods from the thread that writes the run, so that each view of the folder is taken
    between two writes.
    """

    def __init__(self, bucket: S3Mirror) -> None:
        self._bucket = bucket
        self._lock = threading.Lock()
        self._next: tuple[FolderView, bool] | None = None
        self._idle = threading.Event()
        self._idle.set()
        self._errors: deque[Exception] = deque()

    def start(self, folder: Path, *, delete: bool = True) -> None:
        """Have the folder mirrored as it is now. Any failure goes to `take_errors`."""
        try:
            view = self._bucket.view(folder)
        except OSError as error:
            self._errors.append(error)
            return
        with self._lock:
            self._drop_next()
            self._next = view, delete
            if self._idle.is_set():
                threading.Thread(target=self._upload_all, daemon=True).start()
                self._idle.clear()

    def take_errors(self) -> list[Exception]:
        return [self._errors.popleft() for _ in range(len(self._errors))]

    def finish(self, folder: Path, *, delete: bool = True) -> None:
        """Wait for the current upload, then mirror in this thread. Raises OSError or LeaseLost.

        Earlier errors are dropped, as this either makes up for them or meets them again.
        """
        with self._lock:
            self._drop_next()
        self._idle.wait()
        self._errors.clear()
        self._bucket.mirror(folder, delete=delete)

    def _drop_next(self) -> None:
        if self._next:
            self._next[0].close()
        self._next = None

    def _upload_all(self) -> None:
        while True:
            with self._lock:
                if self._next is None:
                    self._idle.set()
                    return
                (view, delete), self._next = self._next, None
            try:
                self._bucket.upload(view, delete=delete)
            except Exception as error:
                self._errors.append(error)
            finally:
                view.close()
