"""The commands as functions. Slow imports wait until the configuration is validated."""

import logging
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from harness import config as configuration
from harness import environ
from harness.checks.slow_check import playing
from harness.config.document import native_path
from harness.errors import ConfigError
from harness.events import LoggingListener, RunListener
from harness.processes.fresh import contained

if TYPE_CHECKING:
    import pandas

    from harness.inference.policy import Policy

StrPath = str | os.PathLike[str]
_say = logging.getLogger("harness").warning


@dataclass(frozen=True)
class Run:
    """A finished run."""

    path: Path
    summary: dict[str, Any]
    """The content of its summary.json."""

    def __fspath__(self) -> str:
        return str(self.path)


@contained
def train(
    config: StrPath | None = None, *, overrides: Sequence[str] = (), out: StrPath | None = None
) -> Run:
    """Check, plan and train an experiment, or the quick-start. Overrides are `path=value`.

    Raises ConfigError, HardwareError or TrialError, and KeyboardInterrupt after a signal.
    """
    study = configuration.load(config, overrides)
    from harness.training import run

    path, summary = run.train(study, out, LoggingListener())
    return Run(path, summary.to_json())


@contained
def resume(run: StrPath, *, overrides: Sequence[str] = ()) -> Run:
    """Continue a run's unfinished trials, replanned for this machine. Raises as `train` does."""
    from harness.training import run as running

    path, summary = running.resume(run, overrides, LoggingListener())
    return Run(path, summary.to_json())


@contained
def check(config: StrPath | None = None, *, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Validate an experiment, step its environment, and return the policy mapping and the plan."""
    study = configuration.load(config, overrides)
    from harness.training import run

    return run.check(study, LoggingListener())


@contained
def doctor(*, framework: str | None = None, native: bool = False) -> dict[str, Any]:
    """Check each step from the GPU driver to a Ray actor. The result's `ok` says if all passed."""
    from harness.cluster.doctor import Doctor

    return Doctor(framework, native=native).examine(RunListener())


@contained
@playing()
@environ.updated(environ.ONE_THREAD)
def evaluate(
    run: StrPath,
    *,
    episodes: int = 20,
    seed: int = 0,
    trial: str | None = None,
    iteration: int | None = None,
    overrides: Sequence[str] = (),
    explore: bool | None = None,
    video: StrPath | None = None,
    against: StrPath | Sequence[StrPath] = (),
    sides: Sequence[str] = (),
) -> dict[str, Any]:
    """Score the best checkpoint, or a trial's or an iteration's, beside random and the baselines.

    With `against`, it plays those opponents from both sides instead. A run that has had no final
    evaluation gets one first.
    """
    from harness.inference import evaluation
    from harness.inference.final.later import judge_if_due
    from harness.inference.games.players import Entry
    from harness.inference.games.tournament import Tournament
    from harness.inference.video import VideoRecorder

    entry = Entry.of_run(run, trial, iteration)
    if sides and not against:
        raise ConfigError("--side would be ignored: it needs --against.")
    options = evaluation.Options(episodes, seed, overrides, explore)
    games = Tournament(options, sides) if against else None
    recorder = None if video is None else VideoRecorder(Path(video).absolute())
    notes = judge_if_due(entry.location, entry.iteration, overrides) if entry.is_run else []
    if games:
        opponents = [against] if isinstance(against, str | os.PathLike) else against
        scores = games.one_against_others(entry, opponents, recorder)
    else:
        scores = evaluation.evaluate(entry, options, recorder)
    if video is not None:
        scores["video"] = str(Path(video))
    return scores | {"warnings": notes + scores["warnings"]}


@contained
@playing()
@environ.updated(environ.ONE_THREAD)
def tournament(
    *players: StrPath,
    episodes: int = 50,
    seed: int = 0,
    sides: Sequence[str] = (),
    overrides: Sequence[str] = (),
    greedy: bool | None = None,
) -> dict[str, Any]:
    """Play everyone against everyone, and rate them with the random player at 0."""
    from harness.inference.evaluation import Options
    from harness.inference.games.tournament import Tournament

    explore = None if greedy is None else not greedy
    return Tournament(Options(episodes, seed, overrides, explore), sides).round_robin(players)


def load_policy(
    run: StrPath,
    *,
    trial: str | None = None,
    iteration: int | None = None,
    explore: bool | None = None,
    seed: int | None = None,
) -> "Policy":
    """A run's or an export's policies, whose `act` turns observations by agent id into actions.

    They act as they did when they were scored, unless `explore` is True or False.
    """
    from harness.inference.policy import Policy, open_policies

    loaded = open_policies(run, trial, iteration, seed, explore)
    for text in loaded.warnings:
        warnings.warn(text, stacklevel=2)
    return Policy(loaded)


@contained
@playing()
def export(
    run: StrPath,
    out: StrPath,
    *,
    trial: str | None = None,
    iteration: int | None = None,
    without_wrappers: bool = False,
) -> dict[str, Any]:
    """Write the policies as ONNX, with all that is needed to use them.

    With `without_wrappers`, you apply any `env.wrappers` that change observations or actions.
    """
    from harness.inference import export as exporting
    from harness.inference.final.later import unless_judged

    with environ.restored():
        folder = Path(out).absolute()
        written = exporting.export(run, folder, trial, iteration, without_wrappers=without_wrappers)
    notes = unless_judged(run, iteration) + written["warnings"]
    return written | {"out": str(Path(out)), "warnings": notes}


def serve(
    run: StrPath,
    *,
    host: str = "127.0.0.1",
    port: int = 9900,
    trial: str | None = None,
    iteration: int | None = None,
    explore: bool | None = None,
) -> None:
    """Serve a run's or an export's policies over HTTP, until KeyboardInterrupt."""
    from harness.inference import policy

    policy.serve(run, {"host": host, "port": port}, trial, iteration, explore, _say)


def report(
    *runs: StrPath,
    out: StrPath | None = None,
    metric: str | None = None,
    mode: Literal["min", "max"] | None = None,
    figures: StrPath | None = None,
    play: bool = False,
    table: StrPath | None = None,
    columns: Sequence[str] = (),
) -> dict[str, Any]:
    """Write report.html and report.csv for runs or folders of runs, and return the ranking.

    `metric` and `mode` replace the runs' score. `figures` is a folder for SVG and PDF files. `play`
    runs the runs' code, for a random policy's level and a video, unless the run has those stored.
    `table` names a CSV and a LaTeX file, for the final evaluation's metrics in `columns`.
    """
    from harness.reporting.report import write

    page, folder, paper = (None if each is None else Path(each) for each in (out, figures, table))
    columns = [columns] if isinstance(columns, str) else columns
    return write(runs, _say, page, metric, mode, folder, play, paper, columns)


def curves(*runs: StrPath) -> "pandas.DataFrame":
    """Every metric of runs or folders of runs, with a row for each value.

    The columns are `run`, `trial`, `seed`, `iteration`, `env_steps`, `metric` and `value`, and one
    for each searched setting.
    """
    from harness.reporting import tidy

    return tidy.data_frame(runs)


def import_experiment(file: StrPath, *, name: str | None = None) -> tuple[str, list[str]]:
    """An `rllib train` file or a params.json as our YAML, and notes on what was left out."""
    from harness.importing import translate

    translated = translate(native_path(os.fspath(file)), name)
    return translated.text, translated.notes
