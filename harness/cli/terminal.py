"""Keeps the terminal for our own output, and sends everyone else's to a log."""

import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import IO, Self

from rich.console import Console

_STREAMS = (1, 2)


class Terminal:
    """Ray and TensorFlow write from C++ and from child processes, so the descriptors are moved."""

    def __enter__(self) -> Self:
        _flush()
        self._originals = [
            os.fdopen(os.dup(stream), "w", encoding="utf-8", errors="replace")
            for stream in _STREAMS
        ]
        self.out, self.err = (console(file) for file in self._originals)
        self._log: IO[bytes] = tempfile.TemporaryFile()
        self._divert()
        return self

    def __exit__(self, *_: object) -> None:
        _flush()
        for stream, original in zip(_STREAMS, self._originals, strict=True):
            os.dup2(original.fileno(), stream)
            original.close()
        self._log.close()

    def log_to(self, path: Path) -> None:
        """Move what has been caught so far into a file, and go on writing there."""
        _flush()
        with self._log as early:
            self._log = path.open("ab", buffering=0)
            early.seek(0)
            shutil.copyfileobj(early, self._log)
            self._divert()

    def _divert(self) -> None:
        for stream in _STREAMS:
            os.dup2(self._log.fileno(), stream)


def console(file: IO[str]) -> Console:
    """One that prints users' text as it is, and breaks no line that goes to a file."""
    width = os.get_terminal_size(file.fileno()).columns or 80 if file.isatty() else 500
    return Console(file=file, markup=False, highlight=False, emoji=False, width=width)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
