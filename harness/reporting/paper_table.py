"""The table for a paper: configurations and baselines by their final metrics, as CSV and LaTeX."""

import csv
import difflib
import io
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from harness.config.score import episode_metric
from harness.errors import ConfigError
from harness.estimates import interval_over_seeds
from harness.reporting.own_files import place_for
from harness.reporting.ranking import Ranking
from harness.runs import atomic
from harness.runs.final import Figures

_HEADER = ("name", "kind", "environment", "seeds", "episodes")
_COMMENT = "% Means over seeds on held-out episodes, plus or minus half of the 95% interval."
_SIGNATURES = {".csv": ",".join(_HEADER).encode("utf-8-sig"), ".tex": _COMMENT.encode()}
_ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_ESCAPES |= {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
}
_ESCAPES |= {sign: f"\\{sign}" for sign in "&%$#_{}"}


class _Row(NamedTuple):
    environment: str
    name: str
    is_baseline: bool
    seeds: Sequence[Figures]
    notes: str = ""

    def cell(self, metric: str) -> tuple[float | None, float | None]:
        """The mean over the seeds, and half the width of its 95% interval."""
        found = [
            each.estimate(None if metric == "score" else episode_metric(metric) or metric)
            for each in self.seeds
        ]
        if not (known := [each for each in found if each]) or len(known) < len(found):
            return None, None
        mean, interval = fmean(each.mean for each in known), interval_over_seeds(known)
        return mean, interval and interval[1] - mean


def write(rankings: Sequence[Ranking], path: Path, columns: Sequence[str]) -> list[Path]:
    """`path` may end in .csv or .tex, and both files are written."""
    if not (rows := list(_rows(rankings))):
        raise ConfigError(
            "--table needs a final evaluation. `harness evaluate RUN` gives a run one."
        )
    infos = dict.fromkeys(f"info/{key}" for row in rows for key in row.seeds[0].info)
    known = dict.fromkeys(
        ["score", *(name for row in rows for name in row.seeds[0].metrics), *infos]
    )
    for name in (each for each in columns if (episode_metric(each) or each) not in known):
        close = difflib.get_close_matches(name, known, 1) or [f"info/{name}"]
        hint = f" Did you mean {close[0]}?" if close[0] in known else ""
        raise ConfigError(f"--column {name} is no metric.{hint} There are: {', '.join(known)}.")
    is_named = any(episode_metric(each.criterion.metric or "") in infos for each in rankings)
    columns = list(dict.fromkeys(columns or ["return_mean" if is_named else "score", *infos]))
    stem = path.with_suffix("") if path.suffix.lower() in (".csv", ".tex") else path
    files = [
        path if path.suffix.lower() == suffix else place_for(Path(f"{stem}{suffix}"), signature)
        for suffix, signature in _SIGNATURES.items()
    ]
    atomic.replace(files[0], _as_csv(rows, columns).encode("utf-8-sig", "replace"))
    atomic.replace(files[1], _as_latex(rows, columns).encode("utf-8", "replace"))
    return files


def remove(stem: Path) -> None:
    """Delete a table that is out of date."""
    for suffix, signature in _SIGNATURES.items():
        place_for(Path(f"{stem}{suffix}"), signature).unlink(missing_ok=True)


def _rows(rankings: Sequence[Ranking]) -> Iterator[_Row]:
    for ranking in rankings:
        for each in ranking.configurations:
            if finals := [trial.final for trial in each.trials if trial.final]:
                notes = each.irregularities()
                if each.environment_params != ranking.best.environment_params:
                    notes.append("its environment has other settings than the first's")
                yield _Row(ranking.title, each.label, False, finals, "; ".join(notes))
        for baseline in ranking.baselines:
            note = "" if baseline.label == baseline.name else f"beside {baseline.host.label}"
            yield _Row(ranking.title, baseline.name, True, [baseline.figures], note)


def _as_csv(rows: Sequence[_Row], columns: Sequence[str]) -> str:
    table: list[list[object]] = [
        [*_HEADER, *(m + end for m in columns for end in ("", "_low", "_high")), "notes"]
    ]
    for row in rows:
        kind, seeds = ("baseline", None) if row.is_baseline else ("configuration", len(row.seeds))
        table.append([row.name, kind, row.environment, seeds, row.seeds[0].episodes])
        for mean, margin in map(row.cell, columns):
            ends = (
                (None, None) if mean is None or margin is None else (mean - margin, mean + margin)
            )
            table[-1] += [mean, *ends]
        table[-1].append(row.notes)
    csv.writer(text := io.StringIO()).writerows([map(atomic.as_cell, row) for row in table])
    return text.getvalue()


def _as_latex(rows: Sequence[_Row], columns: Sequence[str]) -> str:
    """It needs no package."""
    header = ["", "Seeds", *(_escaped(each.removeprefix("info/")) for each in columns)]
    lines = [
        _COMMENT,
        rf"\begin{{tabular}}{{l{'r' * (len(columns) + 1)}}}",
        r"\hline",
        " & ".join(header) + r" \\",
    ]
    has_several, cells = (
        len({row.environment for row in rows}) > 1,
        [list(map(row.cell, columns)) for row in rows],
    )
    notes = list(dict.fromkeys(row.notes for row in rows if row.notes))
    decimals = [_decimals(column) for column in zip(*cells, strict=True)]
    for before, row, own in zip([None, *rows], rows, cells, strict=False):
        is_new = not before or before.environment != row.environment
        if is_new or (before and before.is_baseline != row.is_baseline):
            lines.append(r"\hline")
        if is_new and has_several:
            lines.append(rf"\multicolumn{{{len(header)}}}{{l}}{{{_escaped(row.environment)}}} \\")
        numbers = (_number(*cell, places) for cell, places in zip(own, decimals, strict=True))
        seeds = "" if row.is_baseline else str(len(row.seeds))
        mark = f"$^{{{notes.index(row.notes) + 1}}}$" if row.notes else ""
        lines.append(" & ".join([_escaped(row.name) + mark, seeds, *numbers]) + r" \\")
    lines.append(r"\hline")
    for number, text in enumerate(notes, 1):
        note = rf"\footnotesize $^{{{number}}}$ {_escaped(text)}"
        lines.append(rf"\multicolumn{{{len(header)}}}{{l}}{{{note}}} \\")
    return "\n".join([*lines, r"\end{tabular}", ""])


def _decimals(column: Sequence[tuple[float | None, float | None]]) -> int:
    """Enough for two digits of the widest margin, and three of the largest mean."""
    margin, mean = (max(abs(cell[part] or 0) for cell in column) for part in (1, 0))
    wanted = (
        digits - 1 - math.floor(math.log10(x))
        for x, digits in ((margin, 2), (mean, 3))
        if x > 1e-9 * mean
    )
    return max([0, *wanted])


def _number(mean: float | None, margin: float | None, decimals: int) -> str:
    if mean is None:
        return "--"
    return f"${mean:z.{decimals}f}" + ("$" if margin is None else rf" \pm {margin:.{decimals}f}$")


def _escaped(text: str) -> str:
    return "".join(
        _ESCAPES.get(each, each) for each in re.sub(r"\s+", " ", text) if each.isprintable()
    )
