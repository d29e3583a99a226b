"""progress.csv: a trial's results with a column for every metric that any iteration has."""

import csv
import io
from pathlib import Path
from typing import Any

from harness.config.document import leaves
from harness.runs import atomic
from harness.runs.trial_directory import TrialDirectory

_REWRITES, _FREE_ROWS = 4, 1000
"""A new column means writing every row again. Beyond so many times over, it waits its turn."""


class ProgressTable:
    def __init__(self, folder: TrialDirectory) -> None:
        self._folder, self._columns = folder, dict[str, None]()
        self._rows = self._rewritten_rows = 0
        self._lacks_columns = False

    @property
    def _file(self) -> Path:
        return self._folder.path / "progress.csv"

    def rewrite(self) -> None:
        """Write the whole table again from result.json, which is the authoritative copy."""
        rows = list(map(_cells, self._folder.rows()))
        self._columns = dict.fromkeys(name for row in rows for name in row)
        atomic.replace(self._file, self._text(rows, with_header=bool(rows)))
        self._rows, self._lacks_columns = len(rows), False
        self._rewritten_rows += len(rows)

    def add(self, result: dict[str, Any]) -> None:
        """Add the result that has just been appended to result.json."""
        row, self._rows = _cells(result), self._rows + 1
        self._lacks_columns |= not row.keys() <= self._columns.keys()
        if self._lacks_columns and self._rewritten_rows <= _FREE_ROWS + _REWRITES * self._rows:
            self.rewrite()
        else:
            with self._file.open("ab") as file:
                file.write(self._text([row], with_header=False))

    def complete(self) -> None:
        if self._lacks_columns:
            self.rewrite()

    def _text(self, rows: list[dict[str, Any]], *, with_header: bool) -> bytes:
        writer = csv.DictWriter(text := io.StringIO(), list(self._columns), extrasaction="ignore")
        if with_header:
            writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode(errors="replace")


def _cells(result: dict[str, Any]) -> dict[str, Any]:
    metrics = {key: value for key, value in result.items() if key != "config"}
    return {name: atomic.as_cell(value) for name, value in leaves(metrics, sep="/")}
