"""Keeps the terminal for our own output, and sends that of libraries and user code to a log."""

import errno
import io
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

from rich.console import Console
from rich.segment import Segment

from harness import redaction
from harness.cli import supervisor
from harness.cli.plain_text import without_controls

_STREAMS = (1, 2)


class _Output(io.FileIO):
    """Discards output once its reader is gone, as when `head` exits or the terminal closes."""

    ignores_errors = False
    """Whether all write errors are ignored. Set once a run is storing its results elsewhere."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if self.ignores_errors or error.errno in (errno.EPIPE, errno.EIO, errno.ECONNRESET):
                return len(data)
            raise


class Terminal:
    """Redirects file descriptors 1 and 2, as Ray and TensorFlow write from C++ and subprocesses."""

    def __enter__(self) -> Self:
        _flush()
        self._outputs = [_Output(os.dup(stream), "w") for stream in _STREAMS]
        self._originals = [
            io.TextIOWrapper(io.BufferedWriter(each), "utf-8", "replace", line_buffering=True)
            for each in self._outputs
        ]
        self.out, self.err = (console(file) for file in self._originals)
        # Capture output in memory until there is a run directory to hold the log.
        self._captured: list[IO[bytes]] = [open(os.memfd_create("output"), "w+b") for _ in _STREAMS]  # noqa: SIM115
        for stream, file in zip(_STREAMS, self._captured, strict=True):
            os.dup2(file.fileno(), stream)
        supervisor.note_output()
        return self

    def __exit__(self, *_: object) -> None:
        _flush()
        if self._captured:
            # With no log, show stdout, which has the user's print(). Libraries' noise is on stderr.
            printed = _drained(self._captured[0]).decode(errors="replace")
            self._originals[1].write(without_controls(redaction.blanked(printed)))
            self._captured[1].close()
        for stream, original in zip(_STREAMS, self._originals, strict=True):
            os.dup2(original.fileno(), stream)
            original.close()

    def log_to(self, path: Path) -> None:
        """Move the output captured so far into a file, and send all further output there."""
        _flush()
        for output in self._outputs:
            output.ignores_errors = True
        with path.open("ab", buffering=0) as log:
            for stream in _STREAMS:
                os.dup2(log.fileno(), stream)
                if self._captured:
                    with suppress(OSError):  # A full disk is reported by what writes the results.
                        log.write(_drained(self._captured.pop(0)))
        supervisor.note_output()


class _Console(Console):
    """Names, paths and exceptions come from anywhere, and must not drive the terminal."""

    def render(self, *arguments: Any, **named: Any) -> Iterable[Segment]:
        for segment in super().render(*arguments, **named):
            is_text = not (segment.control or segment.text.isprintable())
            yield segment._replace(text=without_controls(segment.text)) if is_text else segment


def console(file: IO[str]) -> Console:
    """A console that prints text without markup, and does not wrap lines that go to a file."""
    width = os.get_terminal_size(file.fileno()).columns or 80 if file.isatty() else 500
    return _Console(file=file, markup=False, highlight=False, emoji=False, width=width)


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()


def _drained(file: IO[bytes]) -> bytes:
    with file:
        file.seek(0)
        return file.read()
