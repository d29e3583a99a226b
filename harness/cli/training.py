"""The commands that take an experiment."""

from typing import Annotated

import typer

import harness
from harness import config as configuration
from harness.cli import tables
from harness.cli.display import ConsoleListener, Display
from harness.cli.session import AsJson, Overrides, RunName, print_json, session
from harness.cli.terminal import Terminal
from harness.config import Study
from harness.config.document import native_path
from harness.errors import HarnessError

_CONFIG_HELP = "The experiment's YAML. Default: the built-in quick-start."


def train(
    configs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CONFIG]...", help=f"{_CONFIG_HELP} Several are trained in turn."),
    ] = None,
    overrides: Overrides = None,
    out: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="The run directory, or an s3:// address. Default: runs/NAME-TIME."
        ),
    ] = None,
) -> None:
    """Check an experiment, plan it for this machine, and train."""
    with session() as terminal:
        studies = [configuration.load(each, overrides or ()) for each in configs or [None]]  # type: ignore[list-item]
        from harness.training import run

        out = out if out is None or "://" in out else str(native_path(out))
        terminal.out.print("Checking the hardware and the environment.")
        if len(studies) == 1:
            run.train(studies[0], out, Display(terminal))
        else:
            _train_one_by_one(studies, out, terminal)


def _train_one_by_one(studies: list[Study], out: str | None, terminal: Terminal) -> None:
    """Check every experiment before training any. One that fails does not stop the next."""
    from harness.training import run

    directories, failures = run.places_for(studies, out), []
    for study in studies:
        run.check(study, ConsoleListener(terminal.out))
    for number, (study, directory) in enumerate(zip(studies, directories, strict=True), 1):
        terminal.out.print(f"\nExperiment {number} of {len(studies)}")
        try:
            run.train(study, directory, Display(terminal))
        except HarnessError as error:
            terminal.err.print(str(error), style="red", soft_wrap=True)
            failures.append((study.experiment.name, error.exit_code))
    if failures:
        terminal.err.print(f"Failed: {', '.join(name for name, _ in failures)}", style="red")
        raise typer.Exit(max(code for _, code in failures))


def resume(run: RunName, overrides: Overrides = None) -> None:
    """Continue a run, replanned for this machine. To extend one: --set stop.iterations=N."""
    with session() as terminal:
        from harness.training import run as running

        terminal.out.print("Checking the run, the hardware and the environment.")
        running.resume(run, overrides or (), Display(terminal))


def check(
    config: Annotated[str | None, typer.Argument(help=_CONFIG_HELP)] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Validate an experiment, step its environment, and show the plan. Starts no Ray."""
    with session(as_json) as terminal:
        study = configuration.load(config, overrides or ())
        from harness.training import run

        description = run.check(study, ConsoleListener(terminal.err))
        if as_json:
            print_json(terminal, {"ok": True, **description})
        else:
            tables.show_plan(terminal.out, description)
            terminal.out.print("\nReady to train.")


def import_experiment(
    file: Annotated[str, typer.Argument(help="A file of `rllib train`, or a trial's params.json.")],
    name: Annotated[
        str | None, typer.Option(help="Which of the file's experiments. Default: the first.")
    ] = None,
) -> None:
    """Print an old RLlib experiment as harness YAML. Notes go to standard error."""
    with session() as terminal:
        text, notes = harness.import_experiment(file, name=name)
        print(text, end="", file=terminal.out.file, flush=True)
        for note in notes:
            terminal.err.print(note, soft_wrap=True)


def schema() -> None:
    """Print the JSON Schema of the YAML, for editors."""
    with session() as terminal:
        print_json(terminal, harness.schema())
