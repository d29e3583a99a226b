"""Renders rankings as a page that needs no other file and no network."""

import base64
import gzip
import hashlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from harness.diagnosis.utilisation import Utilisation
from harness.reporting import details, seeds
from harness.reporting.history import History
from harness.reporting.plots import MAX_LINES, MAX_POLICIES, Plots
from harness.reporting.ranking import Ranking
from harness.reporting.win_matrix import WinMatrix
from harness.runs import provenance
from harness.runs.reader import StoredRun

Parts = list[tuple[str, str]]
"""Pieces of HTML with their ids. A live page replaces only those that have changed."""
Content = tuple[Parts, dict[str, Any]]
_FOLDER = Path(__file__).parent / "templates"
_MAX_MATRICES, _MAX_TIMED_ITERATIONS = 8, 2000


def content(
    runs: Sequence[StoredRun], drawn: Sequence[tuple[Ranking, Plots]], warnings: Sequence[str]
) -> Content:
    """The HTML, and for each environment the data that its plots are drawn from."""
    parts = [("runs", macros().runs([(run, _commit(run)) for run in runs], warnings))]
    data = {}
    for ranking, plots in drawn:
        name = "env-" + hashlib.sha256(ranking.key.encode()).hexdigest()[:8]
        parts += [(f"{name}-{part}", html) for part, html in _sections(name, ranking, plots)]
        data[name] = _plot_data(plots)
    return parts + [("method", macros().method())] * bool(drawn), data


def render(
    title: str, read_content: Callable[[], Content], *, is_live: bool = False
) -> Iterator[bytes]:
    """The page in pieces. `read_content` is called once the scripts have been given out."""
    script = "".join((_FOLDER / name).read_text("utf-8") for name in ("plots.js", "page.js"))
    library, library_hash = _plotly()
    pieces = (
        _templates()
        .get_template("page.html")
        .generate(
            title=title,
            read_content=read_content,
            is_live=is_live,
            script=script,
            library=library,
            hashes=[_hash(script), library_hash],
        )
    )
    return (each.encode(errors="replace") for each in pieces)


def macros(file: str = "report.html") -> Any:
    return _templates().get_template(file).module


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER), autoescape=True, trim_blocks=True
    )
    templates.filters.update(number=number, duration=_duration, base64=_base64)
    templates.globals.update(
        zip=zip,
        max_lines=MAX_LINES,
        max_policies=MAX_POLICIES,
        min_seeds=seeds.MIN_SEEDS_FOR_PROBABILITY,
    )
    return templates


@cache
def _plotly() -> tuple[str, str]:
    """Compressed, it is less than half the size. The hash allows the page to run it."""
    from plotly.offline import get_plotlyjs

    code = get_plotlyjs()
    return _base64(gzip.compress(code.encode(), 6, mtime=0)), _hash(code)


def _commit(run: StoredRun) -> str | None:
    git = next((each["git"] for each in provenance.read(run.path) if each["git"]), None)
    if not (git and git["commit"]):
        return None
    return f"commit {git['commit'][:10]}" + (" with uncommitted changes" if git["dirty"] else "")


def _sections(name: str, ranking: Ranking, plots: Plots) -> Iterator[tuple[str, str]]:
    trials = [(each, trial) for each in ranking.configurations for trial in each.trials]
    histories = [history for each in ranking.configurations for history in each.histories]
    matrices = [
        (each, trial, matrix)
        for each, trial in trials
        if each.rank <= _MAX_MATRICES and (matrix := WinMatrix.of(each.run, trial))
    ]
    usages = [(*pair, _utilisation(each)) for pair, each in zip(trials, histories, strict=True)]
    yield "ranking", macros().ranking(ranking, trials)
    yield "plots", macros().plots(name, ranking, plots)
    yield "film", macros().film(ranking)
    yield "matrices", macros().matrices(matrices)
    yield "time", macros().time_use(usages)
    yield (
        "settings",
        macros().settings(ranking, details.differences(ranking), details.reproduction(ranking)),
    )


def _utilisation(history: History) -> Utilisation | None:
    """Of a long trial, from an even sample of its iterations."""
    names = {
        "seconds": ("sampling", "learning", "environment"),
        "gpu": ("utilisation", "memory_mib"),
    }
    stride = len(history) // _MAX_TIMED_ITERATIONS + 1
    rows: list[dict[str, Any]] = [{"seconds": {}, "gpu": {}} for _ in range(len(history))[::stride]]
    for block, keys in names.items():
        for key in keys:
            values = history[f"{block}/{key}"][::stride]
            for at in np.flatnonzero(np.isfinite(values)):
                rows[at][block][key] = float(values[at])
    return Utilisation.of(rows)


def _plot_data(plots: Plots) -> dict[str, Any]:
    """Arrays are base64 doubles, in a list that the curves index into, as many are the same."""
    arrays: dict[bytes, int] = {}

    def index(values: np.ndarray) -> int:
        return arrays.setdefault(values.astype("<f8").tobytes(), len(arrays))

    lines = [
        {
            "id": line.id,
            "label": line.label,
            "colour": line.colour,
            "dashed": line.is_dashed,
            "marks": [
                mark._asdict() | {"seconds": float(line.place(mark.steps, "seconds"))}
                for mark in line.marks
            ],
            "curves": {
                name: {key: index(values) for key, values in band._asdict().items()}
                | {"seconds": index(line.place(band.steps, "seconds"))}
                for name, band in line.bands.items()
            },
        }
        for line in plots.lines
    ]
    levels = {name: [level._asdict() for level in each] for name, each in plots.levels.items()}
    return {"lines": lines, "levels": levels, "arrays": list(map(_base64, arrays))}


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _hash(script: str) -> str:
    return _base64(hashlib.sha256(script.encode()).digest())
