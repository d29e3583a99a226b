"""The commands that show runs as a page."""

from contextlib import suppress
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from harness.cli.display import ConsoleListener
from harness.cli.final_table import sentence
from harness.cli.plain_text import printable
from harness.cli.session import AsJson, print_json, session
from harness.cli.tables import score, show_table, show_warnings, span
from harness.config.document import native_path
from harness.errors import TrialError
from harness.signals import Signals


class Mode(StrEnum):
    min = "min"
    max = "max"


def report(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="Run directories, or folders of them.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            parser=native_path,
            help="Default: report.html in the run or folder, or here for several.",
        ),
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Rank and plot by this metric. Default: the score."),
    ] = None,
    mode: Annotated[Mode | None, typer.Option(help="With min, lower is better.")] = None,
    figures: Annotated[
        Path | None,
        typer.Option(metavar="DIR", parser=native_path, help="Save each plot as SVG and PDF here."),
    ] = None,
    play: Annotated[
        bool,
        typer.Option(help="Run the runs' code, for a random policy's level and a film."),
    ] = False,
    table: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            parser=native_path,
            help="Write configurations and baselines by their metrics, as FILE.csv and FILE.tex.",
        ),
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option("--column", metavar="NAME", help="A metric for --table. Default: all infos."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write report.html and report.csv, and print the ranking."""
    with session(as_json) as terminal:
        from harness.reporting.report import write

        written = write(
            runs,
            say=lambda text: terminal.err.print(printable(text), soft_wrap=True),
            out=out,
            metric=metric,
            mode=None if mode is None else mode.value,
            figures=figures,
            play=play,
            table=table,
            columns=columns or (),
        )
        if play and (failures := written["play_failures"]):
            raise TrialError("\n".join([*failures, f"The rest is in {written['page']}"]))
        if as_json:
            print_json(terminal, {"ok": True, **written})
        else:
            _show_report(terminal.out, written)


def watch(
    folder: Annotated[
        Path, typer.Argument(metavar="[FOLDER]", parser=native_path, help="A folder of runs.")
    ] = "runs",  # type: ignore[assignment]
    host: Annotated[
        str, typer.Option(help="Any address but loopback needs a token, in $HARNESS_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 9800,
    new_token: Annotated[
        bool, typer.Option("--new-token", help="Without $HARNESS_TOKEN, make a token and print it.")
    ] = False,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Serve TensorBoard in place of the page.")
    ] = False,
) -> None:
    """Serve a live, read-only page of the runs below a folder, until stopped."""
    with session() as terminal, Signals(), suppress(KeyboardInterrupt):
        from harness.reporting.watch import serve

        say = ConsoleListener(terminal.out).on_message
        serve(folder, host, port, say, new_token, tensorboard)


def _show_report(console: Console, report: dict[str, Any]) -> None:
    ranked = iter(report["ranking"])
    for environment in report["environments"]:
        _show_ranking(console, environment, list(islice(ranked, environment["configurations"])))
    show_warnings(console, report["warnings"])
    if figures := report["figures"]:
        console.print(f"Figures: {len(figures)} in {Path(figures[0]).parent}", soft_wrap=True)
    if tables := report["tables"]:
        console.print(f"Table: {' and '.join(tables)}", soft_wrap=True)
    if Path(report["csv"]) != Path(report["page"]).with_suffix(".csv"):
        console.print(f"CSV: {report['csv']}, as another file has its usual name", soft_wrap=True)
    console.print(f"Report: {report['page']}", style="bold", soft_wrap=True)


def _show_ranking(console: Console, environment: dict[str, Any], ranked: list[Any]) -> None:
    heading = "{environment}, by {metric}".format(**environment)
    heading += " (lower is better)" * (environment["mode"] == "min")
    heading += " in the final evaluation" if ranked[0]["final"] else " in training"
    if environment["random"] is not None:
        heading += f". A random policy gets {score(environment['random'])}."
    console.print(printable(heading), style="bold", soft_wrap=True)
    rows = [
        (
            str(each["rank"]),
            printable(each["label"]),
            score(each["iqm"]),
            score(each["mean"]),
            span(each["interval"]),
            ", ".join(score(seed["score"]) for seed in each["seeds"]),
            "; ".join(each["caveats"]),
        )
        for each in ranked
    ]
    for each in environment["baselines"]:
        name, mean = printable(f"baseline {each['name']}"), score(each["score"])
        rows.append(("", name, mean, mean, span(each["interval"]), "", ""))
    header = "#", "Configuration", "IQM", "Mean", "95% interval", "Seeds", "Caveats"
    show_table(console, header, rows)
    for each in environment["baselines"]:
        if difference := each["differences"].get("1"):
            text = sentence(ranked[0]["label"], each["name"], **difference)
            console.print(printable(text), soft_wrap=True)
    pairs = environment["probability_of_improvement"]
    for each in (pair for pair in pairs if pair["first"] == pairs[0]["first"]):
        text = "{first} beats {second} with probability {probability:.0%}".format(**each)
        text += " ({:.0%} to {:.0%}).".format(*each["interval"])
        console.print(printable(text), soft_wrap=True)
    if command := environment["reproduce"]:
        console.print(f"\nTo reproduce the best trial: {command}", soft_wrap=True)
    console.print()
