"""The commands that list and compare runs."""

import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from enum import StrEnum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from harness.cli.plain_text import printable, table
from harness.cli.session import AsJson, RunName, print_json, session
from harness.cli.terminal import Terminal
from harness.config.document import native_path
from harness.errors import ConfigError
from harness.reporting.listing import Overview, find_runs, overview_of

if TYPE_CHECKING:
    from harness.reporting.comparison import Comparison, Difference

_MAX_NOTES_SHOWN = 40
_NUMBERS = ("Trials", "Steps", "Score", "Time")
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


class Status(StrEnum):
    running = "running"
    finished = "finished"
    failed = "failed"
    interrupted = "interrupted"
    damaged = "damaged"


def ls(
    folder: Annotated[
        str | None, typer.Argument(metavar="[FOLDER]", help="Where to look. Default: runs.")
    ] = None,
    statuses: Annotated[
        list[Status] | None,
        typer.Option("--status", help="Only runs with this status. Repeat it to allow several."),
    ] = None,
    tags: Annotated[
        list[str] | None,
        typer.Option("--tag", help="Only runs with this tag. Repeat it to require several."),
    ] = None,
    names: Annotated[
        list[str] | None,
        typer.Option("--name", help="Only runs whose name has this text, or fits this glob."),
    ] = None,
    environments: Annotated[
        list[str] | None, typer.Option("--env", help="Likewise, for the environment.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the runs below a folder, each with its true status."""
    with session(as_json) as terminal:
        warnings: list[str] = []
        found = list(map(overview_of, _runs_below(folder, warnings)))
        runs = [
            run
            for run in found
            if (not statuses or run.status in statuses)
            and set(tags or ()) <= set(run.tags)
            and _matches(run.name, names)
            and _matches(run.environment, environments)
        ]
        if as_json:
            print_json(terminal, {"ok": True, "runs": list(map(vars, runs)), "warnings": warnings})
            return
        if runs:
            print("\n".join(_listing(runs)), file=terminal.out.file)
        elif found:
            terminal.err.print(f"No run fits the filters. Without them there are {len(found):,}.")
        else:
            terminal.err.print(printable(f"There are no runs in {folder or 'runs'}."))
        _warn(terminal, warnings + [run.problem for run in runs if run.problem])


def diff(first: RunName, second: RunName, as_json: AsJson = False) -> None:
    """Show what differs between two runs: settings, code and versions."""
    with session(as_json) as terminal:
        from harness.reporting.comparison import compare

        comparison = compare(first, second)
        if as_json:
            print_json(terminal, {"ok": True, "a": first, "b": second, **asdict(comparison)})
            return
        for line, style in _comparison_lines(first, second, comparison):
            terminal.out.print(printable(line), style=style, soft_wrap=True)
        _warn(terminal, comparison.warnings)


def _runs_below(folder: str | None, warnings: list[str]) -> list[Path]:
    if folder is None and not os.path.lexists("runs"):
        return []
    if "://" in (folder or ""):
        raise ConfigError(f"{folder} is an address, and ls lists only a local folder.")
    path = native_path(folder or "runs")
    try:
        os.scandir(path).close()
    except OSError as error:
        raise ConfigError(f"Cannot list {path}: {error.strerror}.") from None
    return find_runs(path, warnings)


def _matches(text: str | None, patterns: list[str] | None) -> bool:
    text = (text or "").casefold()
    return not patterns or any(
        pattern in text or fnmatchcase(text, pattern) for pattern in map(str.casefold, patterns)
    )


def _warn(terminal: Terminal, warnings: list[str]) -> None:
    if warnings:
        text = "\n".join(f"Warning: {printable(each)}" for each in warnings)
        terminal.err.print(text, style="yellow", soft_wrap=True)


def _listing(runs: list[Overview]) -> list[str]:
    """A line for each run, without the columns that are empty for all."""
    rows = list(map(_cells, runs))
    if all((run.name or "") in os.path.basename(run.path) for run in runs):
        rows = [row | {"Name": ""} for row in rows]
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    right_aligned = {at for at, name in enumerate(columns) if name in _NUMBERS}
    return table([columns, *([row[name] for name in columns] for row in rows)], right_aligned)


def _cells(run: Overview) -> dict[str, str]:
    notes, score = " ".join((run.notes or "").split()), run.best_score
    minutes, seconds = divmod(round(run.seconds), 60)
    has_summary = run.name is not None
    return {
        "Run": run.path,
        "Name": run.name or "",
        "Status": run.status,
        "Environment": run.environment or "",
        "Trials": str(run.trials) * has_summary,
        "Steps": f"{run.env_steps:,}" * has_summary,
        "Score": "" if score is None else f"{score:,.0f}" if abs(score) >= 1000 else f"{score:.4g}",
        "Metric": (run.score_metric or "") + " (min)" * (run.score_mode == "min"),
        "Time": f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" * has_summary,
        "Updated": (run.updated or "")[:16].replace("T", " "),
        "Tags": ",".join(run.tags),
        "Notes": notes if len(notes) <= _MAX_NOTES_SHOWN else f"{notes[: _MAX_NOTES_SHOWN - 1]}…",
    }


def _comparison_lines(a: str, b: str, comparison: "Comparison") -> Iterator[tuple[str, str]]:
    """Each line, and its style."""
    yield from ((f"a: {a}", ""), (f"b: {b}", ""))
    yield from _section("Settings", comparison.settings)
    yield from _section("Git", comparison.git)
    yield from _section("Versions", comparison.versions)
    yield from (("", ""), ("Code" if comparison.files else "Code: no difference", "bold"))
    for file in comparison.files:
        if file.diff:
            lines = file.diff.removesuffix("\n").split("\n")
            yield from ((line, _DIFF_STYLES.get(line[:1], "")) for line in lines)
        elif file.only_in:
            yield f"{file.path} is only in {file.only_in}.", ""
        else:
            yield f"{file.path} differs, and is binary, large or has a secret.", ""


def _section(title: str, differences: "list[Difference] | None") -> Iterator[tuple[str, str]]:
    yield "", ""
    if not differences:
        yield f"{title}: {'not recorded' if differences is None else 'no difference'}", "bold"
        return
    rows = [(f"  {each.name}", _shown(each.a), _shown(each.b)) for each in differences]
    heading, *lines = table([(title, "a", "b"), *rows])
    yield heading, "bold"
    yield from ((line, "") for line in lines)


def _shown(value: Any) -> str:
    if value is None:
        return "(none)"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
