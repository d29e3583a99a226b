"""Learning curves, as SVG."""

import io
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import median_low
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

Rows = list[dict[str, Any]]
Lines = Sequence[tuple[str, Sequence[Rows]]]
Value = Callable[[dict[str, Any]], Any]
Series = tuple[np.ndarray, np.ndarray]

MAX_POINTS = 300
STAGE = "curriculum_stage"
# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444", "#999933")
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "harness",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def band(seeds: Sequence[Series]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The steps to plot, and at each the mean, minimum and maximum of the seeds that reach it."""
    steps = np.unique(np.concatenate([x for x, _ in seeds]))
    steps = steps[np.unique(np.linspace(0, len(steps) - 1, MAX_POINTS).round().astype(int))]
    values = np.array([np.interp(steps, x, y, left=np.nan, right=np.nan) for x, y in seeds])
    return steps, np.nanmean(values, 0), np.nanmin(values, 0), np.nanmax(values, 0)


def chart(
    lines: Lines,
    value: Value,
    name: str,
    task_changes: Sequence[int] = (),
    bounds: tuple[Value, Value] | None = None,
) -> str | None:
    """An SVG with a line for each label, from its seeds' result rows. None if none has the value.

    `task_changes` are the environment steps after which a resume changed the task. With `bounds`,
    the band runs from the seeds' lowest lower bound to their highest upper one.
    """
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, 3.4), layout="constrained")
        axes = figure.add_subplot(xlabel="Environment steps", ylabel=name)
        for colour, (label, seeds) in zip(COLOURS, lines, strict=False):
            if series := _series(seeds, value):
                steps, mean, low, high = band(series)
                if bounds:
                    lower, upper = (band(_series(seeds, each)) for each in bounds)
                    low, high = lower[2], upper[3]
                label = "".join(filter(str.isprintable, label))
                short = label if len(label) <= 48 else f"{label[:47]}…"
                axes.plot(
                    steps, mean, color=colour, label=short, marker="o" if len(steps) < 8 else ""
                )
                axes.fill_between(steps, low, high, color=colour, alpha=0.16, linewidth=0)
                _mark_stages(axes, seeds, colour, is_labelled=not axes.texts)
        if not axes.lines:
            return None
        for number, step in enumerate(task_changes):
            label = "_" if number else "Task changed"  # The legend leaves out "_".
            axes.axvline(step, color="#444444", linestyle="--", linewidth=1, label=label)
        axes.grid(color="#e6e6e6")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        figure.legend(loc="outside right upper", frameon=False)
        figure.savefig(drawn := io.StringIO(), format="svg", metadata=dict.fromkeys(_METADATA))
    return drawn.getvalue()[drawn.getvalue().index("<svg") :]


def _series(seeds: Sequence[Rows], value: Value) -> list[Series]:
    points = ([(r["env_steps"], value(r)) for r in rows if value(r) is not None] for rows in seeds)
    return [(np.array(each)[:, 0], np.array(each)[:, 1]) for each in points if each]


def _mark_stages(axes: Any, seeds: Sequence[Rows], colour: str, *, is_labelled: bool) -> None:
    """A line where the middle one of the seeds that reach a stage of the curriculum begins it."""
    starts: dict[int, list[int]] = defaultdict(list)
    for rows in seeds:
        for row, following in pairwise(rows):
            if (stage := following.get(STAGE, 0)) > row.get(STAGE, 0):
                starts[stage].append(row["env_steps"])
    for stage, steps in starts.items():
        place = median_low(steps), 1
        axes.axvline(place[0], color=colour, linestyle=":", linewidth=1)
        if is_labelled:
            style = {"rotation": 90, "ha": "right", "va": "top", "color": colour, "size": 8}
            axes.annotate(f"Stage {stage}", place, xycoords=("data", "axes fraction"), **style)


_METADATA = ("Creator", "Date", "Format", "Type")
