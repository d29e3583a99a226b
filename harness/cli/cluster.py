"""The commands that check a machine, or make it a node of a cluster."""

from typing import Annotated

import typer

from harness.cli.display import ConsoleListener
from harness.cli.session import AsJson, print_json, session
from harness.errors import HardwareError
from harness.events import RunListener


def doctor(
    framework: Annotated[
        str | None,
        typer.Option(
            help="tensorflow or torch. Default: the newest image's, or the installed one."
        ),
    ] = None,
    native: Annotated[
        bool, typer.Option("--native", help="Check training without Docker.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check each step from the GPU driver to a Ray actor, and give the first failure's fix."""
    with session(as_json) as terminal:
        from harness.cluster.doctor import Doctor

        found = Doctor(framework, native=native).examine(
            RunListener() if as_json else ConsoleListener(terminal.out)
        )
        if as_json:
            print_json(terminal, found)
        else:
            closing = "All checks passed." if found["ok"] else f"Fix: {found['links'][-1]['fix']}"
            terminal.out.print(f"\n{closing}", style="bold", soft_wrap=True)
            for warning in found["warnings"]:
                terminal.out.print(f"Warning: {warning}", style="yellow", soft_wrap=True)
        if not found["ok"]:
            raise typer.Exit(HardwareError.exit_code)


def node(
    join: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="The head node to join. Default: be the head."),
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(
            help="The address that other nodes reach this one at. A head's default: loopback."
        ),
    ] = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The head's port.")] = 6379,
    cpus: Annotated[int | None, typer.Option(min=0, help="Cores to offer. Default: all.")] = None,
) -> None:
    """Run one machine's part of a Ray cluster, with the token in $RAY_AUTH_TOKEN, until stopped."""
    with session() as terminal:
        from harness.cluster import node as running

        running.serve(join, host, port, cpus, ConsoleListener(terminal.out))
