"""Keeps the terminal for our own output, and sends everyone else's to a log."""

import errno
import io
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

from rich.console import Console

_STREAMS = (1, 2)


class _Output(io.FileIO):
    """Drops what nobody is left to read: `head` has had enough, or the terminal has closed."""

    is_optional = False
    """Whether any other failure is passed over too, as results are being stored elsewhere."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if self.is_optional or error.errno in (errno.EPIPE, errno.EIO, errno.ECONNRESET):
                return len(data)
            raise


class Terminal:
    """Ray and TensorFlow write from C++ and from child processes, so the descriptors are moved."""

    def __enter__(self) -> Self:
        _flush()
        # A stream that was closed from the start, as by `>&-`, is the first to be opened again.
        while (spare := os.open(os.devnull, os.O_RDWR)) <= max(_STREAMS):
            os.set_inheritable(spare, True)
        os.close(spare)
        self._outputs = [_Output(os.dup(stream), "w") for stream in _STREAMS]
        self._originals = [
            io.TextIOWrapper(io.BufferedWriter(each), "utf-8", "replace", line_buffering=True)
            for each in self._outputs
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
        for output in self._outputs:
            output.is_optional = True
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
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()


def _drained(file: IO[bytes]) -> bytes:
    with file:
        file.seek(0)
        return file.read()
