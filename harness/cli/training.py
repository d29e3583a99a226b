"""The commands that train, or check an experiment or a machine."""

import typer
from typer import Argument, Option

from harness import config as configuration
from harness.cli.display import ConsoleListener, Display
from harness.cli.tables import show_plan
from harness.cli.terminal import JSON, OVERRIDES, RUN, session
from harness.cli.text import show_warnings
from harness.config.document import native_path
from harness.errors import HardwareError, HarnessError

_CONFIG_HELP = "The experiment's YAML. Default: the built-in quick-start."


def train(
    configs: list[str] = Argument(
        None, metavar="[CONFIG]...", help=f"{_CONFIG_HELP} Several are trained in turn."
    ),
    overrides: list[str] = OVERRIDES,
    out: str | None = Option(
        None, metavar="DIR", help="The run directory, or an s3:// address. Default: runs/NAME-TIME."
    ),
) -> None:
    """Check an experiment, plan it for this machine, and train."""
    with session() as terminal:
        studies = [configuration.load(each, overrides) for each in configs or [None]]  # type: ignore[list-item]
        from harness.training import run

        out = out if out is None or "://" in out else str(native_path(out))
        terminal.out.print("Checking the hardware and the environment.")
        if len(studies) == 1:
            run.train(studies[0], out, Display(terminal))
            return
        directories, failures = run.places_for(studies, out), []
        for study in studies:  # Check every experiment before training any.
            run.check(study, ConsoleListener(terminal.out))
        for number, (study, directory) in enumerate(zip(studies, directories, strict=True), 1):
            terminal.out.print(f"\nExperiment {number} of {len(studies)}")
            try:
                run.train(study, directory, Display(terminal))
            except HarnessError as error:  # It does not stop the next.
                terminal.err.print(str(error), style="red")
                failures.append((study.experiment.name, error.exit_code))
        if failures:
            terminal.err.print(f"Failed: {', '.join(name for name, _ in failures)}", style="red")
            raise typer.Exit(max(code for _, code in failures))


def resume(run: str = RUN, overrides: list[str] = OVERRIDES) -> None:
    """Continue a run, replanned for this machine. To extend one: --set stop.iterations=N."""
    with session() as terminal:
        from harness.training import run as running

        terminal.out.print("Checking the run, the hardware and the environment.")
        running.resume(run, overrides, Display(terminal))


def check(
    config: str | None = Argument(None, help=_CONFIG_HELP),
    overrides: list[str] = OVERRIDES,
    as_json: bool = JSON,
) -> None:
    """Validate an experiment, step its environment, and show the plan. Starts no Ray."""
    with session(as_json) as terminal:
        study = configuration.load(config, overrides)
        from harness.training import run

        terminal.answer(description := run.check(study, ConsoleListener(terminal.err)))
        show_plan(terminal.out, description)
        terminal.out.print("\nReady to train.")


def doctor(
    framework: str | None = Option(
        None, help="tensorflow or torch. Default: the newest image's, or the installed one."
    ),
    native: bool = Option(False, "--native", help="Check training without Docker."),
    as_json: bool = JSON,
) -> None:
    """Check each step from the GPU driver to a Ray actor, and give the first failure's fix."""
    with session(as_json) as terminal:
        from harness.cluster.doctor import Doctor

        found = Doctor(framework, native=native).examine(ConsoleListener(terminal.out))
        terminal.answer(found)
        closing = "All checks passed." if found["ok"] else f"Fix: {found['links'][-1]['fix']}"
        terminal.out.print(f"\n{closing}", style="bold")
        show_warnings(terminal.out, found["warnings"])
        if not found["ok"]:
            raise typer.Exit(HardwareError.exit_code)


def node(
    join: str | None = Option(
        None, metavar="HOST:PORT", help="The head node to join. Default: be the head."
    ),
    host: str | None = Option(
        None, help="The address that other nodes reach this one at. A head's default: loopback."
    ),
    port: int = Option(6379, min=1, max=65535, help="The head's port."),
    cpus: int | None = Option(None, min=0, help="Cores to offer. Default: all."),
) -> None:
    """Run one machine's part of a Ray cluster, with the token in $RAY_AUTH_TOKEN, until stopped."""
    with session() as terminal:
        from harness.cluster import node as running

        running.serve(join, host, port, cpus, ConsoleListener(terminal.out))
