"""Writes report.html and report.csv, and what else is asked for. Returns the ranking as JSON."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from harness.config.document import native_path
from harness.config.score import Mode
from harness.errors import ConfigError
from harness.reporting import page, tables
from harness.reporting.configuration import open_runs, runs_inside
from harness.reporting.playback import RANDOM_SECONDS, play_trial
from harness.reporting.plots import Plots
from harness.reporting.ranking import Ranking, rank
from harness.runs import atomic
from harness.runs.reader import Location, StoredRun
from harness.runs.s3.mirror import is_address

Say = Callable[[str], None]
MIN_STEPS_TO_PLAY = 10_000
"""After a shorter run, playing would cost about as much as the training did."""
_PAGE_SIGNATURE = b'<script type="application/octet-stream" id="plotly">'


def write_in_run(run: Path, say: Say, seconds: float = 0) -> None:
    """The run's own report and table. `seconds` are for playing a random policy."""
    summary = (stored := StoredRun.open(run)).summary
    is_long = sum(trial.env_steps for trial in summary.trials) >= MIN_STEPS_TO_PLAY
    play = bool(seconds) and is_long and summary.status == "finished"
    play = play and stored.study().experiment.report.play
    if not (has_final := any(trial.final for trial in summary.trials)):
        for outdated in tables.paper_files(run / "table"):
            outdated.unlink(missing_ok=True)
    write([run], say, play=play, seconds=seconds, table=run / "table" if has_final else None)


def write(
    locations: Sequence[Location],
    say: Say,
    out: Path | None = None,
    metric: str | None = None,
    mode: Mode | None = None,
    figures: Path | None = None,
    play: bool = False,
    table: Path | None = None,
    columns: Sequence[str] = (),
    seconds: float = RANDOM_SECONDS,
) -> dict[str, Any]:
    """`out` is the page's file. Default: in the one run or folder, else the working directory."""
    if mode not in (None, "min", "max"):
        raise ConfigError(f"--mode is {mode}: it must be min or max.")
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"--out {out} must end in .html.")
    if columns and not table:
        raise ConfigError("--column would be ignored: it needs --table FILE.")
    runs, warnings = open_runs(locations)
    folder = runs[0].run.path if len(runs) == 1 and not is_address(locations[0]) else Path()
    if len(locations) == 1 and runs_inside(locations[0]):
        folder = native_path(os.fspath(locations[0]))
    path = out or tables.place_for(folder / "report.html", _PAGE_SIGNATURE)
    if not path.parent.is_dir():
        raise ConfigError(f"Cannot write {path}: there is no folder {path.parent}.")
    if table and table.resolve().with_suffix("") == path.resolve().with_suffix(""):
        raise ConfigError(f"--table {table} would take the place of the report's own CSV file.")
    rankings, images = rank(runs, metric, mode), []
    for each in (c for r in rankings for c in r.configurations if table and not c.finals):
        warnings.append(f"{each.label} is not in the table, as it has had no final evaluation.")
    title = ", ".join(dict.fromkeys(each.run.summary.name for each in runs))
    title = title if len(title) < 80 else f"{len(runs)} runs"
    try:
        for_paper = tables.write_for_paper(rankings, table, columns) if table else []
        for ranking in rankings:
            best, trial = ranking.best, ranking.best_trial
            playback = best.stored_playback()
            if play and (playback is None or playback.has_failed):
                can_play = not best.experiment.env.is_external
                playback = play_trial(best.run, trial, say, seconds) if trial and can_play else None
                is_own = not (metric or mode) and path.parent.resolve() == best.run.path
                if playback and is_own:
                    playback.write(path.parent)
            ranking.add_playback(playback)
        drawn = list(map(Plots, rankings))
        pieces = page.render(title, lambda: page.content(runs, drawn, warnings))
        atomic.replace(path, b"".join(pieces))
        csv = tables.write_report_csv(rankings, path.with_suffix(".csv"))
        if figures:
            from harness.reporting.figures import save

            images = save(drawn, figures)
    except OSError as error:
        place = Path(error.filename).parent if error.filename else "the report"
        raise ConfigError(f"Cannot write to {place}: {error.strerror}.") from None
    failed = (each.playback for each in rankings if each.playback and each.playback.has_failed)
    failures = [text for each in failed for text in each.notes]
    environments = list(map(_described, rankings))
    return {
        "page": str(path),
        "csv": str(csv),
        "figures": list(map(str, images)),
        "tables": list(map(str, for_paper)),
        "ranking": [row for ranking in rankings for row in _rows(ranking)],
        "environments": environments,
        "reproduce": next((each["reproduce"] for each in environments if each["reproduce"]), None),
        "warnings": warnings + failures,
        "play_failures": failures,
    }


def _rows(ranking: Ranking) -> list[dict[str, Any]]:
    return [
        {
            "rank": each.rank,
            "label": each.label,
            "run": str(each.run.path),
            "environment": ranking.title,
            "params": each.params,
            "iqm": each.iqm,
            "mean": each.mean,
            "interval": each.interval,
            "final": each.is_judged,
            "versus_first": each.versus_first,
            "seeds": [
                {"trial": trial.id, "seed": trial.seed, "score": score}
                for trial, score in zip(each.trials, each.scores, strict=True)
            ],
            "caveats": each.caveats,
        }
        for each in ranking.configurations
    ]


def _described(ranking: Ranking) -> dict[str, Any]:
    random = ranking.random_level()
    return {
        "environment": ranking.title,
        "metric": ranking.metric or "score",
        "mode": ranking.mode,
        "configurations": len(ranking.configurations),
        "random": random and random.mean,
        "baselines": [
            {"name": each.label, "score": each.mean, "interval": each.interval}
            | {"differences": {str(rank): d._asdict() for rank, d in each.differences.items()}}
            for each in ranking.baselines
        ],
        "probability_of_improvement": [
            each._asdict() | {"first": each.first.label, "second": each.second.label}
            for each in ranking.comparisons
        ],
        "reproduce": page.reproduction(ranking),
    }
