"""Writes report.html, which needs no other file and no network, and report.csv beside it."""

import csv
import io
import json
import shlex
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import pairwise
from pathlib import Path
from typing import Any

import jinja2

from harness.config.document import leaves
from harness.errors import ConfigError
from harness.reporting import curves
from harness.reporting.ranking import Configuration, rank, score_of, shown
from harness.reporting.win_matrix import WinMatrix
from harness.runs import atomic
from harness.runs.reader import StoredRun
from harness.runs.trial_directory import PlottedResult, task_of
from harness.runs.utilisation import Utilisation

MAX_POLICIES = 12
_COLUMNS = ["seed", "status", "stopped_early", "iterations", "env_steps", "seconds", "return_mean"]
_COLUMNS += ["evaluation_return_mean", "learner_device"]


def write(runs: Sequence[StoredRun], out: Path | None) -> dict[str, Any]:
    """`out` is the page's file. Default: in the run, or for several in the working directory."""
    path = out or (runs[0].path if len(runs) == 1 else Path()) / "report.html"
    if path.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"--out {path} must end in .html.")
    for run in runs:
        run.study()  # It checks the summary against the settings.
    ranking = rank(runs)
    rows = {
        (c.run.path, t.id): c.run.directory.trial(t.id).checked_rows(PlottedResult)
        for c in ranking
        for t in c.trials
    }
    best = next((each for each in ranking if each.iqm is not None), None)
    command = best and _reproduction(best)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    environment.filters.update(number=_number, score=score_of)
    # Matplotlib warns of missing glyphs, but the browser draws the text with its own fonts.
    with warnings.catch_warnings(action="ignore"):
        charts = _charts(ranking, rows)
    page = environment.get_template("report.html").render(
        runs=runs,
        ranking=ranking,
        charts=charts,
        most_lines=len(curves.COLOURS),
        usages=[(c, t, Utilisation.of(rows[c.run.path, t.id])) for c in ranking for t in c.trials],
        matrices=[
            (c, t, matrix)
            for c in ranking[: len(curves.COLOURS)]
            for t in c.trials
            if (matrix := WinMatrix.of(c.run, t))
        ],
        has_self_play=any(t.self_play for c in ranking for t in c.trials),
        differences=_differences(ranking),
        command=command,
    )
    try:
        atomic.replace(path, page.encode(errors="replace"))
        atomic.replace(path.with_suffix(".csv"), _table(ranking).encode("utf-8-sig", "replace"))
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
    return {
        "page": str(path),
        "csv": str(path.with_suffix(".csv")),
        "ranking": [each.to_json() for each in ranking],
        "reproduce": command,
        "warnings": [text for run in runs for text in run.warnings],
    }


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


def _charts(ranking: list[Configuration], rows: dict[Any, curves.Rows]) -> list[tuple[str, str]]:
    lines = [(f"{c.rank}. {c.label}", [rows[c.run.path, t.id] for t in c.trials]) for c in ranking]
    policies = list(dict.fromkeys(n for c in ranking for t in c.trials for n in t.policy_returns))
    wanted: dict[str, Any] = {
        # In self-play it adds up both sides.
        "Return": lambda row: None if "self_play" in row else row["return_mean"],
        "Evaluation return": lambda row: row.get("evaluation", {}).get("return_mean"),
    }
    for name in policies[:MAX_POLICIES] if len(policies) > 1 else ():
        wanted[f"Return of policy {name}"] = lambda row, name=name: (
            None if "self_play" in row else row["policies"].get(name, {}).get("return_mean")
        )
    marks = sorted(
        {step for c in ranking[: len(curves.COLOURS)] for step in _task_changes(c, rows)}
    )
    drawn = _self_play_charts(lines, marks) + [
        (title, curves.chart(lines, value, "Return", marks)) for title, value in wanted.items()
    ]
    stages = curves.chart(lines, lambda row: row.get(curves.STAGE), "Stage", marks)
    drawn.append(("Curriculum stage", stages))
    return [(title, svg) for title, svg in drawn if svg]


def _self_play_charts(lines: curves.Lines, marks: list[int]) -> list[tuple[str, str | None]]:
    def at(*keys: str) -> Callable[[dict[str, Any]], Any]:
        return lambda row: reduce(
            lambda found, key: (found or {}).get(key), keys, row.get("self_play")
        )

    bounds = at("rating_low"), at("rating_high")
    drawn = [("Rating", curves.chart(lines, at("rating"), "Rating", marks, bounds))]
    last = (rows[-1] for _, seeds in lines for rows in seeds if rows)
    names = dict.fromkeys(name for row in last for name in at("opponents")(row) or ())
    for name in (name for name in names if not name.startswith("past_")):
        value = at("opponents", name, "win_rate")
        drawn.append((f"Wins against {name}", curves.chart(lines, value, "Win rate", marks)))
    return drawn


def _task_changes(configuration: Configuration, rows: dict[Any, curves.Rows]) -> Iterator[int]:
    for trial in configuration.trials:
        changes = configuration.run.directory.trial(trial.id).changes()
        for row, following in pairwise(rows[configuration.run.path, trial.id]):
            if task_of(row["iterations"], changes) != task_of(following["iterations"], changes):
                yield row["env_steps"]


def _differences(ranking: list[Configuration]) -> dict[str, list[str]]:
    """Each setting that differs between the configurations, with its value in each."""
    stored = {each.run.path: each.run for each in ranking}
    base = {path: dict(leaves(run.document().data)) for path, run in stored.items()}
    for path, settings in base.items():
        # Each run has its own copy of the code, under the same name.
        base[path] = {
            k: v.replace(f"{path}/", "") if isinstance(v, str) else v for k, v in settings.items()
        }
    each = [base[c.run.path] | c.trials[0].params for c in ranking]
    keys = dict.fromkeys(key for settings in each for key in settings)
    return {
        key: [shown(settings[key]) if key in settings else "-" for settings in each]
        for key in keys
        if not key.startswith(("name", "seeds", "search."))
        and any(settings.get(key) != each[0].get(key) for settings in each)
    }


def _reproduction(best: Configuration) -> str:
    """The command that repeats the best trial.

    It fixes the numbers of runners and environments, since they decide where trajectories are cut.
    """
    run = best.run
    trial = max((t for t in best.trials if score_of(t) is not None), key=lambda t: score_of(t) or 0)
    study = run.study()
    values: dict[str, Any] = {}
    # Under PBT a trial depends on the whole population, so the whole search is repeated.
    if study.experiment.search.scheduler != "pbt":
        values = {"search": None} if trial.params else {}
        values |= run.trial_at(study, trial.id).params | {"seeds": [trial.seed]}
    plan = run.plan.get("plan", {}).get("trials", {}).get(trial.id, {})
    if not study.experiment.env.is_external:
        values |= {
            f"resources.{k}": plan[k] for k in ("env_runners", "envs_per_runner") if k in plan
        }
    folder = run.path.relative_to(Path.cwd()) if run.path.is_relative_to(Path.cwd()) else run.path
    words = ["harness", "train", str(folder / "experiment.yaml")]
    for path, value in values.items():
        words += ["--set", f"{path}={json.dumps(value, ensure_ascii=False)}"]
    return shlex.join(words)


def _table(ranking: list[Configuration]) -> str:
    paths = list(dict.fromkeys(path for each in ranking for path in each.trials[0].params))
    table: list[list[Any]] = [
        ["rank", "name", "run", "iqm", "low", "high", "trial", "score", *_COLUMNS, *paths]
    ]
    for each in ranking:
        shared = [each.rank, each.run.summary.name, each.run.path.name, each.iqm]
        table += [
            [*shared, *(each.interval or (None, None)), trial.id, score_of(trial)]
            + [getattr(trial, column) for column in _COLUMNS]
            + [trial.params.get(path) for path in paths]
            for trial in each.trials
        ]
    csv.writer(text := io.StringIO()).writerows([map(atomic.as_cell, row) for row in table])
    return text.getvalue()
