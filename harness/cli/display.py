"""Live progress: bars on a terminal, and plain lines anywhere else."""

import math
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn

from harness import clock
from harness.cli import tables
from harness.cli.final_table import show_final
from harness.cli.terminal import Terminal
from harness.cli.trend import Trend
from harness.errors import ConfigError
from harness.events import RunListener
from harness.runs.directory import RunDirectory
from harness.runs.result import Result
from harness.runs.summary import Summary, TrialSummary

SECONDS_BETWEEN_LINES = 5.0
_FINAL = "final evaluation"


class ConsoleListener(RunListener):
    def __init__(self, console: Console) -> None:
        self._console = console
        self._last_line: dict[str, float] = {}

    def on_final_evaluation(self, text: str, progress: float) -> None:
        if time.monotonic() - self._last_line.get(_FINAL, -math.inf) >= SECONDS_BETWEEN_LINES:
            self._last_line[_FINAL] = time.monotonic()
            self.on_message(text)

    def on_message(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)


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
        self._has_reported: set[str] = set()
        self._estimator = TimeEstimator(1, 1)
        self._run: RunDirectory | None = None
        self._trends: dict[str, tuple[Trend, int]] = {}
        """Each trial's trend, and the iteration that it has got to."""

    def on_plan(self, description: dict[str, Any], run: Path, trials: int) -> None:
        self._terminal.log_to(run / "logs" / "harness.log")
        self._run = RunDirectory(run)
        tables.show_plan(self._console, description)
        if not trials:
            self.on_message(
                "\nEvery trial has met its stop. To go on, raise it with --set stop.RULE=VALUE."
            )
            return
        verb = "Joining" if description["hardware"]["nodes"] else "Starting"
        self.on_message(f"\n{verb} Ray. Results go to {run}")
        if url := description["listening"]:
            self.on_message(f"Waiting for clients. The trial listens at {url} once it has started.")
        self._estimator = TimeEstimator(trials, description["plan"]["concurrent_trials"])
        self._bars.start()

    def on_trial_update(self, trial: TrialSummary, progress: float, result: Result | None) -> None:
        is_running = trial.status == "running"
        left = self._estimator.seconds_left(trial.id, progress if is_running else 1.0)
        line = _line(trial, left, result, str(self._trend(trial, result)))
        if trial.id not in self._tasks:
            self._tasks[trial.id] = self._bars.add_task(line, total=1.0)
        self._bars.update(self._tasks[trial.id], description=line, completed=progress)
        if not is_running:
            self._bars.remove_task(self._tasks.pop(trial.id))
        is_due = time.monotonic() - self._last_line.get(trial.id, 0) >= SECONDS_BETWEEN_LINES
        is_first = result is not None and trial.id not in self._has_reported
        self._has_reported.update([trial.id] * is_first)
        if not is_running or (self._bars.disable and (is_due or is_first)):
            self._last_line[trial.id] = time.monotonic()
            self.on_message(line)
        if trial.error and self._estimator.has_unfinished_trials():
            # The run goes on, and its closing report may be hours away.
            self._terminal.err.print(trial.error, soft_wrap=True)

    def on_activity(self, trial: TrialSummary, activity: str) -> None:
        line = f"{trial.id} is {activity}"
        if not self._bars.disable and trial.id in self._tasks:
            self._bars.update(self._tasks[trial.id], description=line)
        elif time.monotonic() - self._last_line.get(trial.id, 0) >= 2 * SECONDS_BETWEEN_LINES:
            self._last_line[trial.id] = time.monotonic()
            self.on_message(line)

    def on_final_evaluation(self, text: str, progress: float) -> None:
        if self._bars.disable:
            super().on_final_evaluation(text, progress)
            return
        self._bars.start()
        if _FINAL not in self._tasks:
            self._tasks[_FINAL] = self._bars.add_task(text, total=1.0)
        self._bars.update(self._tasks[_FINAL], description=text, completed=progress)

    def on_end(self, summary: Summary, run: Path) -> None:
        if not self._bars.disable:
            self._bars.stop()
        tables.show_training(self._console, summary)
        show_final(self._console, summary)
        tables.show_findings(self._console, summary, run)

    def _trend(self, trial: TrialSummary, result: Result | None) -> Trend:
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
    parts = [
        f"iteration {trial.iterations}",
        f"{trial.env_steps:,} steps",
        f"return {tables.score(trial.return_mean)}",
    ]
    if trial.self_play:
        parts[-1] = f"rating {tables.rating(tables.default_score(trial))}"
        if result and (high := result.value("self_play/rating_high")) is not None:
            parts[-1] += f" ± {high - (result.unnamed_score[0] or 0):,.0f}"
    if trial.curriculum_stages > 1:
        parts.insert(0, f"stage {trial.curriculum_stage}")
    is_own = tables.score(trial.score) not in ("-", tables.score(trial.return_mean))
    if trial.score_metric or (is_own and not trial.self_play):
        parts.append(f"{trial.score_metric or 'score'} {tables.score(trial.score)}")
    parts[-1] += f" {trend}" * bool(trend)
    if trial.evaluation_return_mean is not None:
        parts.append(f"evaluation {tables.score(trial.evaluation_return_mean)}")
    if result:
        seconds, gpu = result.seconds, result.gpu
        parts.append(f"sampling {seconds['sampling']:.1f} s, learning {seconds['learning']:.1f} s")
        figures = {"utilisation": "{:.0f}%", "memory_mib": "{:,.0f} MiB"}
        if gpu:
            parts.append(" ".join(["GPU", *(figures[key].format(gpu[key]) for key in gpu)]))
    if trial.status != "running":
        parts.append("stopped early" if trial.stopped_early else trial.status)
    elif left is not None:
        parts.append(f"{timedelta(seconds=round(left))} left")
    return f"{trial.id}: {', '.join(parts)}"
