"""Renders rankings as a page that needs no other file and no network."""

import base64
import gzip
import hashlib
import json
import shlex
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from harness import wording
from harness.diagnosis.utilisation import METRICS, Utilisation
from harness.errors import ConfigError
from harness.reporting.configuration import RunResults, portable
from harness.reporting.plots import MAX_LINES, MAX_POLICIES, Plots
from harness.reporting.ranking import MIN_SEEDS_FOR_PROBABILITY, Ranking
from harness.runs import checkpoint, provenance
from harness.runs.reader import StoredRun
from harness.runs.summary import TrialSummary
from harness.selfplay import ratings
from harness.selfplay.ratings import Rating, Record

Content = tuple[list[tuple[str, str]], dict[str, Any]]
"""Pieces of HTML by id, so that a live page replaces only some, and each environment's curves."""
_FOLDER = Path(__file__).parent / "templates"
_SAMPLING = "env_runners", "envs_per_runner", "sample_ahead"
_MAX_MATRICES = 8
_MAX_SNAPSHOTS = 21
"""The default pool, and the newest weights."""


def content(runs: Sequence[RunResults], drawn: Sequence[Plots], warnings: Sequence[str]) -> Content:
    html, data = macros(), {}
    parts = [("runs", html.runs([(each.run, _commit(each.run)) for each in runs], warnings))]
    for plots in drawn:
        ranking, members = plots.ranking, plots.ranking.configurations
        name = "env-" + hashlib.sha256(ranking.key.encode()).hexdigest()[:8]
        trials = [(each, trial) for each in members for trial in each.trials]
        matrices = [(c, t, WinMatrix.of(c.run, t)) for c, t in trials if c.rank <= _MAX_MATRICES]
        timings = ([c.results.histories[t.id][metric] for metric in METRICS] for c, t in trials)
        usages = zip(trials, map(Utilisation.of_columns, timings), strict=True)
        sections = {
            "ranking": html.ranking(ranking, trials),
            "plots": html.plots(name, ranking, plots),
            "video": html.video(ranking),
            "matrices": html.matrices([each for each in matrices if each[2]]),
            "time": html.time_use(usages),
            "settings": html.settings(ranking, _differences(ranking), reproduction(ranking)),
        }
        parts += [(f"{name}-{part}", text) for part, text in sections.items()]
        data[name] = _plot_data(plots)
    return [*parts, ("method", html.method())] if drawn else parts, data


def render(title: str, read: Callable[[], Content], *, is_live: bool = False) -> Iterator[bytes]:
    """The page in pieces. `read` is called once the scripts have been given out."""
    script = "".join((_FOLDER / name).read_text("utf-8") for name in ("plots.js", "page.js"))
    library, library_hash = _plotly()
    code = {"script": script, "library": library, "hashes": [_hash(script), library_hash]}
    page = _templates().get_template("page.html")
    pieces = page.generate(code, title=title, read_content=read, is_live=is_live)
    return (each.encode(errors="replace") for each in pieces)


def macros(file: str = "report.html") -> Any:
    return _templates().get_template(file).module


def reproduction(ranking: Ranking) -> str | None:
    """The command that repeats the best trial.

    It fixes the plan's sampling, which decides where trajectories are cut, and which weights act.
    """
    run, study = ranking.best.run, ranking.best.results.study
    if not (trial := ranking.best_trial):
        return None
    values: dict[str, Any] = {}
    # Under PBT a trial depends on the whole population, so the whole search is repeated.
    if not run.summary.is_population:
        values = {"search": None} if trial.params else {}
        values |= run.trial_at(study, trial.id).params | {"seeds": [trial.seed]}
    plan = run.plan.get("plan", {}).get("trials", {}).get(trial.id, {})
    keys = () if study.experiment.env.is_external else _SAMPLING
    values |= {f"resources.{key}": plan[key] for key in keys if key in plan}
    folder = run.path.relative_to(Path.cwd()) if run.path.is_relative_to(Path.cwd()) else run.path
    words = ["harness", "train", str(folder / "experiment.yaml")]
    for path, value in values.items():
        words += ["--set", f"{path}={json.dumps(value, ensure_ascii=False)}"]
    return shlex.join(words)


class WinMatrix(NamedTuple):
    """Who beat whom in a self-play trial, from its newest checkpoint."""

    players: dict[str, Rating]
    """The fixed opponents, and then the snapshots by the numbers of their iterations."""
    cells: dict[tuple[str, str], tuple[float, Record]]
    """The points and the record of each pair that has met."""
    cycles: list[tuple[str, str, str]]

    @classmethod
    def of(cls, run: StoredRun, trial: TrialSummary) -> "WinMatrix | None":
        try:
            valid = run.directory.trial(trial.id).checkpoints()[0] if trial.self_play else []
            snapshot = checkpoint.read(valid[-1].path)
        except (IndexError, ConfigError):  # A run that is going on may have deleted it.
            return None
        if "ratings" not in (league := snapshot.metadata["league"]):
            return None
        records = {(a, b): Record(*rest) for a, b, *rest in league["history"]["records"]}
        for name, each in ratings.added_up(league["recent"]).items():
            records[str(snapshot.iteration), name] = each
        rated = {name: Rating(*each) for name, each in league["ratings"].items()}
        past = sorted(rated.keys() & {*league["pool"], str(snapshot.iteration)}, key=int)
        names = [name for name in rated if not name.isdecimal()] + past[-_MAX_SNAPSHOTS:]
        scale = ratings.full_margin(records.values())
        met = {pair: each for pair, each in records.items() if set(pair) <= set(names)}
        cells = {pair: (each.points(scale), each) for pair, each in ratings.both_ways(met).items()}
        return cls({n: rated[n] for n in names}, cells, ratings.find_cycles(met)) if names else None


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(_FOLDER)
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    templates.filters.update(number=wording.number, span=wording.span, duration=wording.duration)
    templates.filters.update(base64=_base64)
    templates.globals.update(zip=zip, max_lines=MAX_LINES, max_policies=MAX_POLICIES)
    templates.globals.update(min_seeds=MIN_SEEDS_FOR_PROBABILITY)
    return templates


@cache
def _plotly() -> tuple[str, str]:
    """The library, compressed to under half its size, and the hash that lets the page run it."""
    from plotly.offline import get_plotlyjs

    code = get_plotlyjs()
    return _base64(gzip.compress(code.encode(), 6, mtime=0)), _hash(code)


def _commit(run: StoredRun) -> str | None:
    git = next((each["git"] for each in provenance.read(run.path) if each["git"]), None)
    if not (git and git["commit"]):
        return None
    return f"commit {git['commit'][:10]}" + (" with uncommitted changes" if git["dirty"] else "")


def _differences(ranking: Ranking) -> dict[str, list[str]]:
    """Each setting that differs between the configurations, with its value in each."""
    each = [
        {key: portable(value, c.run.path) for key, value in (c.results.settings | c.params).items()}
        for c in ranking.configurations
    ]
    return {
        key: [wording.as_text(settings[key]) if key in settings else "-" for settings in each]
        for key in dict.fromkeys(key for settings in each for key in settings)
        if not key.startswith(("name", "seeds", "search.", "tags", "notes"))
        and any(settings.get(key) != each[0].get(key) for settings in each)
    }


def _plot_data(plots: Plots) -> dict[str, Any]:
    """Arrays are base64 doubles, in a list that the curves index into, as many are the same."""
    arrays: dict[bytes, int] = {}

    def indexed(curve: dict[str, np.ndarray]) -> dict[str, int]:
        packed = {key: values.astype("<f8").tobytes() for key, values in curve.items()}
        return {key: arrays.setdefault(each, len(arrays)) for key, each in packed.items()}

    lines = [
        line._asdict() | {"curves": {name: indexed(each) for name, each in line.curves.items()}}
        for line in plots.lines
    ]
    levels = {name: [level._asdict() for level in each] for name, each in plots.levels.items()}
    return {"lines": lines, "levels": levels, "arrays": list(map(_base64, arrays))}


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _hash(script: str) -> str:
    return _base64(hashlib.sha256(script.encode()).digest())
