"""The `harness` command."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import harness
from harness import config as configuration
from harness.cli import tables
from harness.cli.display import Display
from harness.cli.terminal import Terminal
from harness.config.document import native_path
from harness.errors import HarnessError, Interrupted

app = typer.Typer(
    help="Train multi-agent RLlib PPO and APPO from YAML.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Config = Annotated[
    str | None, typer.Argument(help="The experiment's YAML. Default: the built-in quick-start.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="PATH=VALUE", help="Override a setting, as in training.lr=1e-4."),
]


@app.command()
def train(
    config: Config = None,
    overrides: Overrides = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", parser=native_path, help="The run directory. Default: runs/NAME-TIME."
        ),
    ] = None,
) -> None:
    """Check an experiment, plan it for this machine, and train."""
    with _session() as terminal:
        study = configuration.load(config, overrides or ())
        from harness.training import run

        terminal.out.print("Checking the hardware and the environment.")
        run.train(study, out, Display(terminal))


@app.command()
def check(
    config: Config = None,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Validate an experiment, step its environment, and show the plan. Starts no Ray."""
    with _session(as_json) as terminal:
        description = harness.check(config, overrides=overrides or ())
        if as_json:
            _print_json(terminal, {"ok": True, **description})
        else:
            tables.show_plan(terminal.out, description)
            terminal.out.print("\nReady to train.")


@app.command()
def schema() -> None:
    """Print the JSON Schema of the YAML, for editors."""
    with _session() as terminal:
        _print_json(terminal, harness.schema())


@contextmanager
def _session(as_json: bool = False) -> Iterator[Terminal]:
    with Terminal() as terminal:
        try:
            yield terminal
        except (HarnessError, Interrupted) as error:
            if as_json:
                _print_json(terminal, {"ok": False, "error": str(error)})
            terminal.err.print(str(error), style="red", soft_wrap=True)
            raise typer.Exit(error.exit_code) from None


def _print_json(terminal: Terminal, document: Any) -> None:
    print(json.dumps(document, indent=2), file=terminal.out.file)
