"""The commands that list, compare and report on runs."""

import os
from contextlib import suppress
from enum import StrEnum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from typer import Argument, Option

from harness.cli.score_tables import show_report
from harness.cli.terminal import JSON, RUN, path_option, session
from harness.cli.text import Row, aligned, printable, show_warnings
from harness.config.document import native_path
from harness.errors import ConfigError, TrialError
from harness.reporting.listing import Overview, check_readable, find_runs, overview_of
from harness.signals import Signals
from harness.wording import as_text

_MAX_NOTES_SHOWN = 40
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
Status = StrEnum("Status", ["running", "finished", "failed", "interrupted", "damaged"])


def ls(
    folder: str | None = Argument(None, metavar="[FOLDER]", help="Where to look. Default: runs."),
    statuses: list[Status] = Option(
        [], "--status", help="Only runs with this status. Repeat it to allow several."
    ),
    tags: list[str] = Option(
        [], "--tag", help="Only runs with this tag. Repeat it to require several."
    ),
    names: list[str] = Option(
        [], "--name", help="Only runs whose name has this text, or fits this glob."
    ),
    environments: list[str] = Option([], "--env", help="Likewise, for the environment."),
    as_json: bool = JSON,
) -> None:
    """List the runs below a folder, each with its true status."""
    with session(as_json) as terminal:
        if "://" in (folder or ""):
            raise ConfigError(f"{folder} is an address, and ls lists only a local folder.")
        path, found, warnings = native_path(folder or "runs"), [], list[str]()
        if folder is not None or os.path.lexists(path):  # A new project has no runs/ yet.
            check_readable(path, "list")
            found = list(map(overview_of, find_runs(path, warnings)))
        runs = [
            run
            for run in found
            if (not statuses or run.status in statuses) and set(tags) <= set(run.tags)
            if _matches(run.name, names) and _matches(run.environment, environments)
        ]
        if as_json:
            return terminal.answer({"runs": list(map(vars, runs)), "warnings": warnings})
        if runs:
            has_names = not all((run.name or "") in os.path.basename(run.path) for run in runs)
            rows = [_row(run, has_names) for run in runs]
            lines = aligned(rows, numbers=("Trials", "Steps", "Score", "Time"))
            print("\n".join(lines), file=terminal.out.file)
        elif found:
            terminal.err.print(f"No run fits the filters. Without them there are {len(found):,}.")
        else:
            terminal.err.print(printable(f"There are no runs in {folder or 'runs'}."))
        warnings += [run.problem for run in runs if run.problem]
        show_warnings(terminal.err, map(printable, warnings))


def _matches(text: str | None, patterns: list[str]) -> bool:
    text, patterns = (text or "").casefold(), list(map(str.casefold, patterns))
    return not patterns or any(each in text or fnmatchcase(text, each) for each in patterns)


def _row(run: Overview, has_names: bool) -> Row:
    row = {"Run": run.path, "Name": (run.name or "") if has_names else "", "Status": run.status}
    row["Environment"] = run.environment or ""
    if run.name is None:  # It has no summary.
        return row
    notes, score = " ".join((run.notes or "").split()), run.best_score
    minutes, seconds = divmod(round(run.seconds), 60)
    return row | {
        "Trials": str(run.trials),
        "Steps": f"{run.env_steps:,}",
        "Score": "" if score is None else f"{score:,.0f}" if abs(score) >= 1000 else f"{score:.4g}",
        "Metric": (run.score_metric or "") + (" (min)" if run.score_mode == "min" else ""),
        "Time": f"{minutes // 60}:{minutes % 60:02}:{seconds:02}",
        "Updated": (run.updated or "")[:16].replace("T", " "),
        "Tags": ",".join(run.tags),
        "Notes": notes if len(notes) <= _MAX_NOTES_SHOWN else f"{notes[: _MAX_NOTES_SHOWN - 1]}…",
    }


def diff(first: str = RUN, second: str = RUN, as_json: bool = JSON) -> None:
    """Show what differs between two runs: settings, code and versions."""
    with session(as_json) as terminal:
        from harness.reporting.comparison import compare

        found = compare(first, second)
        if as_json:
            return terminal.answer({"a": first, "b": second} | found)
        show = terminal.out.print
        show(f"a: {printable(first)}\nb: {printable(second)}")
        for title in ("Settings", "Git", "Versions"):
            differences = found[title.lower()]
            rows = [
                {title: f"  {each['name']}"}
                | {side: "(none)" if each[side] is None else as_text(each[side]) for side in "ab"}
                for each in differences or ()
            ]
            why_empty = f"{title}: {'not recorded' if differences is None else 'no difference'}"
            show("\n".join(["", *(aligned(rows) if rows else [why_empty])]))
        show("\nCode" if found["files"] else "\nCode: no difference")
        for file in found["files"]:
            why = "differs, and is binary, large or has a secret"
            why = f"is only in {file['only_in']}" if file["only_in"] else why
            text = file["diff"] or f"{printable(file['path'])} {why}."
            for line in text.removesuffix("\n").split("\n"):
                show(printable(line), style=_DIFF_STYLES.get(line[:1]))
        show_warnings(terminal.err, map(printable, found["warnings"]))


def report(
    runs: list[str] = Argument(metavar="RUN...", help="Run directories, or folders of them."),
    out: Path | None = path_option(
        "Default: report.html in the run or folder, or here for several."
    ),
    metric: str | None = Option(
        None, metavar="NAME", help="Rank and plot by this metric. Default: the score."
    ),
    mode: Literal["min", "max"] | None = Option(None, help="With min, lower is better."),
    figures: Path | None = path_option("Save each plot as SVG and PDF here.", "DIR"),
    play: bool = Option(False, help="Run the runs' code, for a random policy's level and a video."),
    table: Path | None = path_option(
        "Write configurations and baselines by their metrics, as FILE.csv and FILE.tex."
    ),
    columns: list[str] = Option(
        [], "--column", metavar="NAME", help="A metric for --table. Default: all infos."
    ),
    as_json: bool = JSON,
) -> None:
    """Write report.html and report.csv, and print the ranking."""
    with session(as_json) as terminal:
        from harness.reporting.report import write

        written = write(runs, terminal.err.print, out, metric, mode, figures, play, table, columns)
        if play and (failures := written["play_failures"]):
            raise TrialError("\n".join([*failures, f"The rest is in {written['page']}"]))
        if as_json:
            return terminal.answer(written)
        show_report(terminal.out, written)


def watch(
    folder: Path = Argument(
        "runs", metavar="[FOLDER]", parser=native_path, help="A folder of runs."
    ),
    host: str = Option(
        "127.0.0.1", help="Any address but loopback needs a token, in $HARNESS_TOKEN."
    ),
    port: int = Option(9800, min=1, max=65535),
    new_token: bool = Option(
        False, "--new-token", help="Without $HARNESS_TOKEN, make a token and print it."
    ),
    board: bool = Option(False, "--tensorboard", help="Serve TensorBoard in place of the page."),
) -> None:
    """Serve a live, read-only page of the runs below a folder, until stopped."""
    with session() as terminal, Signals(), suppress(KeyboardInterrupt):
        from harness.reporting.watch import serve

        serve(folder, host, port, terminal.out.print, new_token, board)
