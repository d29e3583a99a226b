"""What all commands share: options, exit codes, and a terminal that has only our own output."""

import errno
import io
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import typer
from rich.console import Console
from rich.segment import Segment

from harness import redaction
from harness.cli import supervisor
from harness.cli.text import without_controls
from harness.config.document import native_path
from harness.errors import ConfigError, HarnessError, Interrupted, explain

RUN = typer.Argument(metavar="RUN", help="A run directory, or its s3:// address.")
JSON = typer.Option(False, "--json", help="Print one JSON document.")
OVERRIDES = typer.Option(
    [], "--set", metavar="PATH=VALUE", help="Override a setting, as in training.lr=1e-4."
)
_STREAMS = (1, 2)


def path_option(help: str, metavar: str = "FILE", default: Any = None) -> Any:
    return typer.Option(default, metavar=metavar, parser=native_path, help=help)


@contextmanager
def session(as_json: bool = False) -> Iterator["Terminal"]:
    """Turns an expected failure into its message and its exit code."""
    terminal = Terminal(as_json)
    try:
        yield terminal
    except (HarnessError, Interrupted, SystemExit) as caught:
        # Wherever the user's code calls `sys.exit`, the command has not done its work.
        error = ConfigError(explain(caught)) if isinstance(caught, SystemExit) else caught
        terminal.answer({"ok": False, "error": str(error)})
        terminal.err.print(str(error), style="red")
        raise typer.Exit(error.exit_code) from None
    finally:
        terminal.close()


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

    def __init__(self, as_json: bool) -> None:
        _flush()
        self._outputs = [_Output(os.dup(stream), "w") for stream in _STREAMS]
        self._originals = [
            io.TextIOWrapper(io.BufferedWriter(each), "utf-8", "replace", line_buffering=True)
            for each in self._outputs
        ]
        self.out, self.err = map(_Console, self._originals)
        self.out.quiet = as_json  # Then standard output has only the document.
        # Capture output in memory until there is a run directory to hold the log.
        self._captured: list[IO[bytes]] = [open(os.memfd_create("output"), "w+b") for _ in _STREAMS]  # noqa: SIM115
        for stream, file in zip(_STREAMS, self._captured, strict=True):
            os.dup2(file.fileno(), stream)
        supervisor.note_output()

    def answer(self, document: dict[str, Any]) -> None:
        """With --json, print the command's result."""
        if self.out.quiet:
            print(json.dumps({"ok": True} | document, indent=2), file=self.out.file)

    def close(self) -> None:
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

    def __init__(self, file: IO[str]) -> None:
        width = os.get_terminal_size(file.fileno()).columns or 80 if file.isatty() else 500
        super().__init__(
            file=file, markup=False, highlight=False, emoji=False, width=width, soft_wrap=True
        )

    def render(self, *arguments: Any, **named: Any) -> Iterable[Segment]:
        for segment in super().render(*arguments, **named):
            is_text = not (segment.control or segment.text.isprintable())
            yield segment._replace(text=without_controls(segment.text)) if is_text else segment


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()


def _drained(file: IO[bytes]) -> bytes:
    with file:
        file.seek(0)
        return file.read()
