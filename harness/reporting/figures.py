"""Saves a ranking's plots as SVG and PDF files."""

import re
import warnings
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from harness.reporting.plots import Plot, Plots
from harness.reporting.tables import place_for

_CREATOR = "harness report, with Matplotlib"
_STYLE: Any = {
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # Many conferences refuse the default, Type 3.
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def save(environments: Sequence[Plots], folder: Path) -> list[Path]:
    """With several environments, a file's name begins with its environment's number."""
    folder.mkdir(parents=True, exist_ok=True)
    files, names = list[Path](), set[str]()
    # Matplotlib warns once for each character that its font lacks.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        for number, plots in enumerate(environments, 1):
            for plot in plots.plots:
                name = f"{number}-" if len(environments) > 1 else ""
                name += re.sub(r"\W+", "-", plot.title.lower()).strip("-")[:60]
                while name in names:
                    name += "_"
                names.add(name)
                figure = _draw(plots, plot)
                for suffix in ("svg", "pdf"):
                    files.append(place_for(folder / f"{name}.{suffix}", _CREATOR.encode()))
                    figure.savefig(files[-1], metadata={"Creator": _CREATOR})
    return files


def _draw(plots: Plots, plot: Plot) -> Figure:
    figure = Figure(figsize=(5.5, 3.1 + 0.18 * len(plots.lines)), layout="constrained")
    label = "Environment steps" if plot.axis == "steps" else "Training time (s)"
    axes = figure.add_subplot(xlabel=label, ylabel=plot.label)
    for level in plots.levels.get(plot.metric, ()):
        axes.axhline(level.value, color=level.colour, linestyle="--", linewidth=1, label=level.name)
        ends = level.value - level.margin, level.value + level.margin
        axes.axhspan(*ends, color=level.colour, alpha=0.12, linewidth=0)
    labelled = set()
    for line in (each for each in plots.lines if plot.metric in each.curves):
        x, mean, low, high = itemgetter(plot.axis, "mean", "low", "high")(line.curves[plot.metric])
        style = ("--" if line.dashed else "-") + ("o" if len(x) < 8 else "")
        axes.plot(x, mean, style, color=line.colour, label=line.label)
        axes.fill_between(x, low, high, color=line.colour, alpha=0.16, linewidth=0)
        for at, text in ((mark[plot.axis], mark["text"]) for mark in line.marks):
            axes.axvline(at, color=line.colour, linestyle=":", linewidth=1)
            if text not in labelled:
                labelled.add(text)
                look: Any = {"rotation": 90, "ha": "right", "va": "top", "color": line.colour}
                axes.annotate(text, (at, 1), xycoords=("data", "axes fraction"), **look)
    axes.grid(color="#e6e6e6")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(loc="outside lower center", frameon=False)
    return figure
