"""Keeps the terminal for our own output, and sends everyone else's to a log."""

import os
import sys
import tempfile
from contextlib import suppress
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
        # Until there is a run directory to hold the log.
        self._early: list[IO[bytes]] = [tempfile.TemporaryFile() for _ in _STREAMS]  # noqa: SIM115
        for stream, file in zip(_STREAMS, self._early, strict=True):
            os.dup2(file.fileno(), stream)
        return self

    def __exit__(self, *_: object) -> None:
        _flush()
        if self._early:
            # With no log, the user's own print() is shown. Libraries' noise is on the other stream.
            self._originals[1].write(_drained(self._early[0]).decode(errors="replace"))
            self._early[1].close()
        for stream, original in zip(_STREAMS, self._originals, strict=True):
            os.dup2(original.fileno(), stream)
            original.close()

    def log_to(self, path: Path) -> None:
        """Move what has been caught so far into a file, and go on writing there."""
        _flush()
        with path.open("ab", buffering=0) as log:
            for stream in _STREAMS:
                os.dup2(log.fileno(), stream)
                if self._early:
                    with suppress(OSError):  # A full disk is reported by what writes the results.
                        log.write(_drained(self._early.pop(0)))


def console(file: IO[str]) -> Console:
    """One that prints users' text as it is, and breaks no line that goes to a file."""
    width = os.get_terminal_size(file.fileno()).columns or 80 if file.isatty() else 500
    return Console(file=file, markup=False, highlight=False, emoji=False, width=width)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()


def _drained(file: IO[bytes]) -> bytes:
    with file:
        file.seek(0)
        return file.read()
