"""Tables and warnings, in which the user's text cannot drive the terminal."""

import re
from collections.abc import Container, Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

Row = dict[str, str]
"""Cells by their columns' titles. A column that is empty in every row is left out."""
_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""What could move the cursor or reorder a line. Tabs cannot."""
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def printable(text: str) -> str:
    """One line without control characters."""
    return _CONTROL.sub("", text.replace("\n", " "))


def without_controls(text: str) -> str:
    """As `printable`, for several lines. Nothing is left of a colour's code."""
    return "\n".join(map(printable, _COLOUR.sub("", text).split("\n")))


def show_warnings(console: Console, warnings: Iterable[str]) -> None:
    if lines := [f"Warning: {each}" for each in dict.fromkeys(warnings)]:
        console.print("\n".join(lines), style="yellow")


def show_table(console: Console, rows: Sequence[Row]) -> None:
    """Long cells are folded, so that the table fits the terminal."""
    titles, *body = _cells(rows)
    table = Table(*(Column(Text(t), overflow="fold") for t in titles), box=None, pad_edge=False)
    for cells in body:
        table.add_row(*map(Text, cells))
    with console.capture() as capture:
        console.print(table, soft_wrap=False)
    console.print(Text.from_ansi("\n" + re.sub(" +\n", "\n", capture.get()).rstrip("\n")))


def aligned(rows: Sequence[Row], numbers: Container[str] = ()) -> list[str]:
    """A table with one line for each row. Rich would take seconds for thousands of rows."""
    lines = _cells(rows)
    # One long value must not push the next column away in every row.
    widths = [min(max(map(cell_len, column)), 80) for column in zip(*lines, strict=True)]

    def padded(cell: str, title: str, width: int) -> str:
        padding = " " * (width - cell_len(cell))
        return padding + cell if title in numbers else cell + padding

    return ["  ".join(map(padded, cells, lines[0], widths)).rstrip() for cells in lines]


def _cells(rows: Sequence[Row]) -> list[list[str]]:
    every = dict.fromkeys(title for row in rows for title in row)
    titles = [title for title in every if any(row.get(title) for row in rows)]
    lines = [titles, *([row.get(title, "") for title in titles] for row in rows)]
    return [[printable(cell).replace("\t", " ") for cell in cells] for cells in lines]
