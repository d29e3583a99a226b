"""Live progress: bars on a terminal, and plain lines anywhere else."""

import math
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn

from harness import clock
from harness.cli import tables
from harness.cli.terminal import Terminal
from harness.errors import ConfigError
from harness.events import RunListener
from harness.runs.directory import RunDirectory
from harness.runs.result import Result
from harness.runs.summary import Summary, TrialSummary
from harness.wording import duration, number

SECONDS_BETWEEN_LINES = 5.0
_BARS, _TREND_WIDTH, _MIN_POINTS, _MAX_POINTS = "▁▂▃▄▅▆▇█", 10, 3, 1000
_MIN_RANGE = 12
"""The least height of a trend, in standard errors. Each level of a bar is then 1.5 of them."""


class ConsoleListener(RunListener):
    def __init__(self, console: Console) -> None:
        self._console = console

    def on_message(self, message: str) -> None:
        self._console.print(message)


class Display(ConsoleListener):
    def __init__(self, terminal: Terminal) -> None:
        super().__init__(terminal.out)
        self._terminal = terminal
        self._bars = Progress(
            SpinnerColumn(),
            BarColumn(bar_width=10),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._console.is_terminal,
        )
        self._tasks: dict[str, TaskID] = {}
        self._last_line: dict[str, float] = {}
        self._has_reported: set[str] = set()
        self._estimator = TimeEstimator(1, 1)
        self._run: RunDirectory | None = None
        self._trends: dict[str, tuple[Trend, int]] = {}
        """Each trial's trend, and the iteration that it has got to."""

    def on_plan(self, description: dict[str, Any], run: Path, trials: int) -> None:
        self._terminal.log_to(run / "logs" / "harness.log")
        self._run = RunDirectory(run)
        self._estimator = TimeEstimator(trials, description["plan"]["concurrent_trials"])
        tables.show_plan(self._console, description)
        if not trials:
            self.on_message("\nEvery trial has met its stop. Raise it with --set stop.RULE=VALUE.")
            return
        verb = "Joining" if description["hardware"]["nodes"] else "Starting"
        self.on_message(f"\n{verb} Ray. Results go to {run}")
        if url := description["listening"]:
            self.on_message(f"Waiting for clients. The trial listens at {url} once it has started.")

    def on_trial_update(self, trial: TrialSummary, progress: float, result: Result | None) -> None:
        is_running = trial.status == "running"
        left = self._estimator.seconds_left(trial.id, progress if is_running else 1.0)
        line = _line(trial, left, result, str(self._trend(trial, result)))
        if result and trial.id not in self._has_reported:  # Print its first result at once.
            self._has_reported.add(trial.id)
            self._last_line.pop(trial.id, None)
        if is_running:
            self._show(trial.id, line, progress)
        else:
            if trial.id in self._tasks:
                self._bars.remove_task(self._tasks.pop(trial.id))
            self.on_message(line)
        if trial.error and self._estimator.has_unfinished_trials():
            # The run goes on, and its closing report may be hours away.
            self._terminal.err.print(trial.error)

    def on_activity(self, trial: TrialSummary, activity: str) -> None:
        self._show(trial.id, f"{trial.id} is {activity}", None)

    def on_final_evaluation(self, text: str, progress: float) -> None:
        self._show("final evaluation", text, progress)

    def on_end(self, summary: Summary, run: Path) -> None:
        if self._bars.live.is_started:
            self._bars.stop()
        tables.show_summary(self._console, summary, run)

    def _show(self, key: str, line: str, progress: float | None) -> None:
        """Update that bar, or without bars, print the line unless its last one is too recent."""
        if not self._bars.disable:
            self._bars.start()
            if key not in self._tasks:
                self._tasks[key] = self._bars.add_task(line, total=1.0)
            self._bars.update(self._tasks[key], description=line, completed=progress)
        elif time.monotonic() - self._last_line.get(key, -math.inf) >= SECONDS_BETWEEN_LINES:
            self._last_line[key] = time.monotonic()
            self.on_message(line)

    def _trend(self, trial: TrialSummary, result: Result | None) -> "Trend":
        """After a resume or a restart, it is read again from the trial's results."""
        trend, iteration = self._trends.get(trial.id, (Trend(), 0))
        if trial.iterations != iteration + bool(result):
            trend = Trend()
            with suppress(OSError, ConfigError):  # The recorder reports a folder that is gone.
                for row in self._run.trial(trial.id).current_results() if self._run else ():
                    trend.add(row)
        elif result:
            trend.add(result)
        self._trends[trial.id] = trend, trial.iterations
        return trend


class Trend:
    """A sparkline of the score in the latest stage, on a scale at which noise looks flat."""

    def __init__(self) -> None:
        self._points: list[tuple[float, float]] = []
        """Each score with its standard error, which is NaN if unknown."""
        self._stage = self._count = 0
        self._stride = 1
        """A long run keeps one score in this many."""

    def add(self, result: Result) -> None:
        if (stage := result.curriculum_stage) != self._stage:
            self._points, self._stage, self._count, self._stride = [], stage, 0, 1
        if not result.has_new_score or (score := result.value("score")) is None:
            return
        if self._count % self._stride == 0:
            self._points.append((score, math.nan if result.score_sem is None else result.score_sem))
        self._count += 1
        if len(self._points) > _MAX_POINTS:
            self._points, self._stride = self._points[::2], 2 * self._stride

    def __str__(self) -> str:
        if len(self._points) < _MIN_POINTS:
            return ""
        scores = [score for score, _ in self._points]
        errors = [error for _, error in self._points if math.isfinite(error)]
        error, width = median(errors) if errors else _noise(scores), min(_TREND_WIDTH, len(scores))
        edges = [len(scores) * number // width for number in range(width + 1)]
        means = [fmean(scores[start:end]) for start, end in pairwise(edges)]
        low, high, top = min(means), max(means), len(_BARS) - 1
        # The last term keeps rounding errors in a constant score from filling the height.
        height = max(high - low, _MIN_RANGE * error, 1e-9 * abs(high)) or 1.0
        shares = (0.5 + (mean - (low + high) / 2) / height for mean in means)
        # The middle lies between two bars, and rounds down.
        return "".join(_BARS[round(share * top - 0.01)] for share in shares)


def _noise(scores: list[float]) -> float:
    """One score's standard deviation, from second differences, which a steady rise leaves at 0."""
    changes = [after - before for before, after in pairwise(scores)]
    return median(abs(b - a) for a, b in pairwise(changes)) / (0.6745 * math.sqrt(6))


class TimeEstimator:
    """Estimates the time left in the whole run, from the pace of the trials so far."""

    def __init__(self, trials: int, at_once: int) -> None:
        self._trials, self._at_once = trials, at_once
        self._latest: dict[str, tuple[float, float]] = {}
        """When each trial last reported, and its progress then."""
        self._under_way: dict[str, float] = {}
        """The progress of those that have not ended."""
        self._seconds = self._progress = 0.0
        """What all trials have taken and gained since their first reports."""

    def has_unfinished_trials(self) -> bool:
        return len(self._latest) - len(self._under_way) < self._trials

    def seconds_left(self, trial: str, progress: float, now: float | None = None) -> float | None:
        if progress:
            now = clock.now() if now is None else now
            # Timing starts after the first iteration, which includes starting up.
            then, before = self._latest.get(trial, (now, progress))
            self._seconds += now - then
            self._progress += progress - before
            self._latest[trial], self._under_way[trial] = (now, progress), progress
            if progress >= 1:
                del self._under_way[trial]
        if self._progress <= 0:
            return None
        remaining = [1 - share for share in self._under_way.values()]
        waiting = self._trials - len(self._latest)
        longest = 1.0 if waiting > 0 else max(remaining, default=0.0)
        rounds = (sum(remaining) + waiting) / self._at_once
        return self._seconds / self._progress * max(rounds, longest)


def _line(trial: TrialSummary, left: float | None, result: Result | None, trend: str) -> str:
    if not trial.iterations:
        return f"{tables.label(trial)}: {'starting' if trial.status == 'running' else trial.status}"
    parts = [f"stage {trial.curriculum_stage}"] if trial.curriculum_stages > 1 else []
    parts += [f"iteration {trial.iterations}", f"{trial.env_steps:,} steps"]
    if trial.self_play:
        parts.append(f"rating {tables.rating(trial)}")
        if result and (high := result.value("self_play/rating_high")) is not None:
            parts[-1] += f" ± {high - (result.unnamed_score[0] or 0):,.0f}"
    else:
        parts.append(f"return {number(trial.return_mean)}")
    if tables.own_score(trial):
        parts.append(f"{trial.score_metric or 'score'} {number(trial.score)}")
    parts[-1] = f"{parts[-1]} {trend}".rstrip()
    if trial.evaluation_return_mean is not None:
        parts.append(f"evaluation {number(trial.evaluation_return_mean)}")
    if result:
        seconds, gpu = result.seconds, result.gpu
        parts.append(f"sampling {seconds['sampling']:.1f} s, learning {seconds['learning']:.1f} s")
        figures = {"utilisation": "{:.0f}%", "memory_mib": "{:,.0f} MiB"}
        if gpu:
            parts.append(" ".join(["GPU", *(figures[key].format(gpu[key]) for key in gpu)]))
    if trial.status != "running":
        parts.append(tables.status(trial))
    elif left is not None:
        parts.append(f"{duration(left)} left")
    return f"{trial.id}: {', '.join(parts)}"
