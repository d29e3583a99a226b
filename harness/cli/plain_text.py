"""Tables as plain lines, for output that is too long for Rich or that holds the user's text."""

import re
from collections.abc import Container, Sequence

from rich.cells import cell_len

_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""What could move the cursor or reorder a line. Tabs cannot."""
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def printable(text: str) -> str:
    """One line without control characters."""
    return _CONTROL.sub("", text.replace("\n", " "))


def without_controls(text: str) -> str:
    """As `printable`, for several lines. Nothing is left of a colour's code."""
    return "\n".join(map(printable, _COLOUR.sub("", text).split("\n")))


def table(rows: Sequence[Sequence[str]], right_aligned: Container[int] = ()) -> list[str]:
    cells = [[printable(cell).replace("\t", " ") for cell in row] for row in rows]
    # One long value must not push the next column away in every row.
    widths = [min(max(map(cell_len, column)), 80) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return padding + cell if column in right_aligned else cell + padding

    return ["  ".join(padded(*each) for each in enumerate(row)).rstrip() for row in cells]
