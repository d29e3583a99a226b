"""Writes report.html and report.csv, and the figures if they are asked for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.config.document import native_path
from harness.config.score import Mode
from harness.errors import ConfigError
from harness.reporting import details, page, paper_table, playing
from harness.reporting.configuration import configurations_of
from harness.reporting.own_files import place_for
from harness.reporting.plots import Plots
from harness.reporting.ranking import Ranking, rank
from harness.reporting.selection import open_runs, runs_inside
from harness.reporting.table import CSV_SIGNATURE, as_csv
from harness.runs import atomic
from harness.runs.reader import Location, StoredRun
from harness.runs.s3.mirror import is_address

MIN_STEPS_TO_PLAY = 10_000
"""After a shorter run, playing would cost about as much as the training did."""
_PAGE_SIGNATURE = b'<script type="application/octet-stream" id="plotly">'


def write_in_run(run: Path, say: Callable[[str], None], seconds: float = 0) -> None:
    """The run's own report and table. `seconds` are for playing a random policy."""
    stored = StoredRun.open(run)
    summary = stored.summary
    is_long = sum(trial.env_steps for trial in summary.trials) >= MIN_STEPS_TO_PLAY
    play = bool(seconds) and is_long and summary.status == "finished"
    play = play and stored.study().experiment.report.play
    if not (has_final := any(trial.final for trial in summary.trials)):
        paper_table.remove(run / "table")
    write([run], say=say, play=play, seconds=seconds, table=run / "table" if has_final else None)


def write(
    locations: Sequence[Location],
    *,
    say: Callable[[str], None],
    out: Path | None = None,
    metric: str | None = None,
    mode: Mode | None = None,
    figures: Path | None = None,
    play: bool = False,
    seconds: float = playing.RANDOM_SECONDS,
    table: Path | None = None,
    columns: Sequence[str] = (),
) -> dict[str, Any]:
    """`out` is the page's file. Default: in the one run or folder, else the working directory."""
    if mode not in (None, "min", "max"):
        raise ConfigError(f"--mode is {mode}: it must be min or max.")
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"--out {out} must end in .html.")
    if columns and not table:
        raise ConfigError("--column would be ignored: it needs --table FILE.")
    results, warnings = open_runs(locations)
    runs = [each.run for each in results]
    path = out or place_for(_default_folder(locations, runs) / "report.html", _PAGE_SIGNATURE)
    if not path.parent.is_dir():
        raise ConfigError(f"Cannot write {path}: there is no folder {path.parent}.")
    rankings = rank(configurations_of(results), metric, mode)
    if table and table.resolve().with_suffix("") == path.resolve().with_suffix(""):
        raise ConfigError(f"--table {table} would take the place of the report's own CSV file.")
    with _writing():
        tables = paper_table.write(rankings, table, columns) if table else []
    for each in (
        c
        for r in rankings
        for c in r.configurations
        if table and not any(t.final for t in c.trials)
    ):
        warnings.append(f"{each.label} is not in the table, as it has had no final evaluation.")
    for ranking in rankings:
        playback = playing.stored_playback(ranking.best)
        if play and (playback is None or playback.has_failed):
            playback = playing.play(ranking, say, seconds)
            is_runs_own = not (metric or mode) and path.parent.resolve() == ranking.best.run.path
            if playback and is_runs_own:
                with _writing():
                    playback.write(path.parent)
        ranking.add_playback(playback or playing.borrowed_playback(ranking))
    drawn = [(ranking, Plots(ranking)) for ranking in rankings]
    title = ", ".join(dict.fromkeys(run.summary.name for run in runs))
    title = title if len(title) < 80 else f"{len(runs)} runs"
    html = b"".join(page.render(title, lambda: page.content(runs, drawn, warnings)))
    with _writing():
        atomic.replace(path, html)
        csv = place_for(path.with_suffix(".csv"), CSV_SIGNATURE)
        atomic.replace(csv, as_csv(rankings))
        files = _save_figures([plots for _, plots in drawn], figures) if figures else []
    failed = (each.playback for each in rankings if each.playback and each.playback.has_failed)
    failures = [text for each in failed for text in each.notes]
    environments = list(map(_described, rankings))
    return {
        "page": str(path),
        "csv": str(csv),
        "figures": list(map(str, files)),
        "tables": list(map(str, tables)),
        "ranking": [row for ranking in rankings for row in ranking.rows()],
        "environments": environments,
        "reproduce": next((each["reproduce"] for each in environments if each["reproduce"]), None),
        "warnings": warnings + failures,
        "play_failures": failures,
    }


def _default_folder(locations: Sequence[Location], runs: Sequence[StoredRun]) -> Path:
    if is_address(first := locations[0]):
        return Path()
    if len(locations) == 1 and runs_inside(first):
        return native_path(str(first))
    return runs[0].path if len(runs) == 1 else Path()


def _save_figures(environments: Sequence[Plots], folder: Path) -> list[Path]:
    from harness.reporting import figures

    return figures.save(environments, folder)


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        folder = Path(error.filename).parent if error.filename else "the report"
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}.") from None


def _described(ranking: Ranking) -> dict[str, Any]:
    random = ranking.random_level()
    return {
        "environment": ranking.title,
        "metric": ranking.criterion.metric or "score",
        "mode": ranking.criterion.mode,
        "configurations": len(ranking.configurations),
        "random": random and random.mean,
        "baselines": [
            {
                "name": each.label,
                "score": level and level.mean,
                "interval": level and level.interval(),
                "differences": {str(rank): d._asdict() for rank, d in each.differences.items()},
            }
            for each in ranking.baselines
            for level in [ranking.level_of(each)]
        ],
        "probability_of_improvement": [
            {
                "first": each.first.label,
                "second": each.second.label,
                "probability": each.probability,
                "interval": each.interval,
            }
            for each in ranking.comparisons
        ],
        "reproduce": details.reproduction(ranking),
    }
