"""What all commands share: common options, and turning errors into messages and exit codes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from harness.cli.terminal import Terminal
from harness.errors import ConfigError, HarnessError, Interrupted, explain

Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="PATH=VALUE", help="Override a setting, as in training.lr=1e-4."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
RunName = Annotated[
    str, typer.Argument(metavar="RUN", help="A run directory, or its s3:// address.")
]


@contextmanager
def session(as_json: bool = False) -> Iterator[Terminal]:
    with Terminal() as terminal:
        try:
            with _refusing_exits():
                yield terminal
        except (HarnessError, Interrupted) as error:
            if as_json:
                print_json(terminal, {"ok": False, "error": str(error)})
            terminal.err.print(str(error), style="red", soft_wrap=True)
            raise typer.Exit(error.exit_code) from None


@contextmanager
def _refusing_exits() -> Iterator[None]:
    """Wherever the user's code calls `sys.exit`, the command has not done its work."""
    try:
        yield
    except SystemExit as error:
        raise ConfigError(explain(error)) from None


def print_json(terminal: Terminal, document: Any) -> None:
    print(json.dumps(document, indent=2), file=terminal.out.file)
