"""report.csv, and the table for a paper, which has the final metrics as CSV and LaTeX."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from harness.config.score import episode_metric
from harness.errors import ConfigError
from harness.estimates import Interval, interval_over_seeds
from harness.reporting.ranking import OTHER_SETTINGS, Ranking
from harness.runs import atomic
from harness.runs.final import Figures
from harness.wording import closest

_REPORT_HEADER = ("rank", "name", "run", "iqm", "low", "high", "trial", "score")
_OF_TRIAL = ["seed", "status", "stopped_early", "iterations", "env_steps", "seconds", "return_mean"]
_OF_TRIAL += ["evaluation_return_mean", "learner_device"]
_OF_RANKING = ("environment", "score_metric", "score_mode", "random_score", "mean")
_PAPER_HEADER = ("name", "kind", "environment", "seeds", "episodes")
_COMMENT = "% Means over seeds on held-out episodes, plus or minus half of the 95% interval."
_SIGNATURES = {".csv": ",".join(_PAPER_HEADER).encode("utf-8-sig"), ".tex": _COMMENT.encode()}
_ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
_ESCAPES |= {"[": "{[}", "*": "{*}"} | {sign: f"\\{sign}" for sign in "&%$#_{}"}
_BYTES_READ, _NO_ENDS = 1 << 24, (None, None)


def place_for(file: Path, signature: bytes) -> Path:
    """The file, or if a file of the user's has that name, the same with a number added.

    A file that we wrote has the `signature`. A table must begin with it, as a paper may have our
    table pasted in.
    """

    def is_free(name: Path) -> bool:
        if name.is_file() and not name.is_symlink():
            with suppress(OSError), name.open("rb") as opened:
                found = opened.read(_BYTES_READ).find(signature)
                return found == 0 if name.suffix in _SIGNATURES else found >= 0
        return not os.path.lexists(name)

    numbered = (file.with_stem(f"{file.stem}-{number}") for number in itertools.count(2))
    return next(filter(is_free, itertools.chain([file], numbered)))


def write_report_csv(rankings: Sequence[Ranking], path: Path) -> Path:
    """It has a row for each trial and each baseline."""
    searched = list(dict.fromkeys(p for r in rankings for c in r.configurations for p in c.params))
    lines: list[list[Any]] = [[*_REPORT_HEADER, *_OF_TRIAL, *searched, *_OF_RANKING]]
    for ranking in rankings:
        shared = {"environment": ranking.title, "score_metric": ranking.metric}
        shared["score_mode"] = ranking.mode
        for each in ranking.configurations:
            random = ranking.random_level() if ranking.has_task_of_best(each) else None
            own = each.rank, each.run.summary.name, each.run.path.name, each.iqm
            lines += [
                [*own, *(each.interval or _NO_ENDS), trial.id, score]
                + [getattr(trial, column) for column in _OF_TRIAL]
                + [*map(trial.params.get, searched), *shared.values()]
                + [random and random.mean, each.mean]
                for trial, score in zip(each.trials, each.scores, strict=True)
            ]
        for baseline in ranking.baselines:
            cells: dict[str, Any] = dict.fromkeys(("iqm", "mean", "score"), baseline.mean) | shared
            cells.update(name=baseline.label, run=baseline.host.run.path.name, status="baseline")
            cells["low"], cells["high"] = baseline.interval or _NO_ENDS
            lines.append(list(map(cells.get, lines[0])))
    path = place_for(path, ",".join(_REPORT_HEADER).encode("utf-8-sig"))
    atomic.replace(path, atomic.csv_text(lines).encode("utf-8-sig", "replace"))
    return path


class _Row(NamedTuple):
    name: str
    kind: str
    environment: str
    seeds: int | None
    figures: Sequence[Figures]
    notes: str

    def cell(self, metric: str) -> tuple[float | None, Interval | None]:
        """The mean over the seeds, and its 95% interval."""
        name = None if metric == "score" else episode_metric(metric) or metric
        known = [found for each in self.figures if (found := each.estimate(name))]
        if len(known) < len(self.figures):
            return None, None
        return fmean(each.mean for each in known), interval_over_seeds(known)


def write_for_paper(rankings: Sequence[Ranking], path: Path, columns: Sequence[str]) -> list[Path]:
    """`path` may end in .csv or .tex, and both files are written."""
    if not (rows := list(_rows(rankings))):
        raise ConfigError(
            "--table needs a final evaluation. `harness evaluate RUN` gives a run one."
        )
    infos = dict.fromkeys(f"info/{key}" for row in rows for key in row.figures[0].info)
    known = dict.fromkeys(["score", *(n for row in rows for n in row.figures[0].metrics), *infos])
    for name in (each for each in columns if (episode_metric(each) or each) not in known):
        hint = f" Did you mean {close}?" if (close := closest(name, known)) else ""
        raise ConfigError(f"--column {name} is no metric.{hint} There are: {', '.join(known)}.")
    is_named = any(episode_metric(each.metric or "") in infos for each in rankings)
    columns = list(dict.fromkeys(columns or ["return_mean" if is_named else "score", *infos]))
    stem = path.with_suffix("") if path.suffix.lower() in _SIGNATURES else path
    files = [path if each.suffix == path.suffix.lower() else each for each in paper_files(stem)]
    atomic.replace(files[0], atomic.csv_text(_csv(rows, columns)).encode("utf-8-sig", "replace"))
    atomic.replace(files[1], "".join(f"{line}\n" for line in _latex(rows, columns)).encode())
    return files


def paper_files(stem: Path) -> list[Path]:
    return [place_for(Path(f"{stem}{suffix}"), each) for suffix, each in _SIGNATURES.items()]


def _rows(rankings: Sequence[Ranking]) -> Iterator[_Row]:
    for ranking in rankings:
        for each in (each for each in ranking.configurations if each.finals):
            notes = each.irregularities() + [t for t in each.caveats if t == OTHER_SETTINGS]
            seeds, text = len(each.finals), "; ".join(notes)
            yield _Row(each.label, "configuration", ranking.title, seeds, each.finals, text)
        for baseline in ranking.baselines:
            text = "" if baseline.label == baseline.name else f"beside {baseline.host.label}"
            yield _Row(baseline.name, "baseline", ranking.title, None, [baseline.figures], text)


def _csv(rows: Sequence[_Row], columns: Sequence[str]) -> Iterator[list[Any]]:
    yield [*_PAPER_HEADER, *(c + end for c in columns for end in ("", "_low", "_high")), "notes"]
    for row in rows:
        numbers = (x for mean, ends in map(row.cell, columns) for x in (mean, *(ends or _NO_ENDS)))
        yield [*row[:4], row.figures[0].episodes, *numbers, row.notes]


def _latex(rows: Sequence[_Row], columns: Sequence[str]) -> Iterator[str]:
    """The lines of a table that needs no package."""
    header = ["", "Seeds", *(_escaped(each.removeprefix("info/")) for each in columns)]
    across = rf"\multicolumn{{{len(header)}}}{{l}}"
    yield from (_COMMENT, rf"\begin{{tabular}}{{l{'r' * (len(columns) + 1)}}}", r"\hline")
    yield " & ".join(header) + r" \\"
    has_several = len({row.environment for row in rows}) > 1
    notes = list(dict.fromkeys(row.notes for row in rows if row.notes))
    cells = [_latex_column([row.cell(name) for row in rows]) for name in columns]
    for before, row, *numbers in zip([None, *rows], rows, *cells, strict=False):
        is_new = not before or before.environment != row.environment
        if is_new or (before and before.kind != row.kind):
            yield r"\hline"
        if is_new and has_several:
            yield rf"{across}{{{_escaped(row.environment)}}} \\"
        mark = f"$^{{{notes.index(row.notes) + 1}}}$" if row.notes else ""
        yield " & ".join([_escaped(row.name) + mark, str(row.seeds or ""), *numbers]) + r" \\"
    yield r"\hline"
    for number, text in enumerate(notes, 1):
        yield rf"{across}{{\footnotesize $^{{{number}}}$ {_escaped(text)}}} \\"
    yield r"\end{tabular}"


def _latex_column(cells: Sequence[tuple[float | None, Interval | None]]) -> Iterator[str]:
    """With enough decimals for two digits of the widest margin, and three of the largest mean."""
    margins = [ends and (ends[1] - ends[0]) / 2 for _, ends in cells]
    largest, widest = max(abs(mean or 0) for mean, _ in cells), max(each or 0 for each in margins)
    wanted = ((widest, 2), (largest, 3))
    places = max([0, *(n - 1 - math.floor(math.log10(x)) for x, n in wanted if x > 1e-9 * largest)])
    for (mean, _), margin in zip(cells, margins, strict=True):
        spread = "" if margin is None else rf" \pm {margin:.{places}f}"
        yield "--" if mean is None else f"${mean:z.{places}f}{spread}$"


def _escaped(text: str) -> str:
    return "".join(_ESCAPES.get(c, c) for c in re.sub(r"\s+", " ", text) if c.isprintable())
