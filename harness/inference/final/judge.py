"""Starts the final evaluation's process, waits for it, and stores what it finds."""

import math
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Self

from harness import backends, invocation
from harness.config import Experiment
from harness.diagnosis.returns import below_baseline
from harness.environ import ONE_THREAD
from harness.errors import TrialError
from harness.estimates import MIN_IDENTICAL
from harness.inference.final.rounds import FAILED, Outcome, Request
from harness.inference.workers.count import most_workers
from harness.inference.workers.process import HUNG
from harness.processes import keeper, last_words
from harness.runs import checkpoint
from harness.runs.directory import RunDirectory
from harness.runs.files import sources
from harness.runs.reader import StoredRun
from harness.runs.summary import Summary

SHARE_OF_TRAINING, MIN_SECONDS = 0.1, 5.0
SECONDS_PER_TRIAL = 0.05
"""To read its checkpoints and load them, however briefly it has trained."""
MIN_PATIENCE, MAX_PATIENCE = 60.0, 1800.0
"""A step counts as hung after twice the longest trial's time, but within these limits."""
_TIME_TO_START, _TIME_TO_STORE = 5.0, 0.25
_VARIABLES = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "PYTHONHASHSEED": "0"}


def is_wanted(experiment: Experiment) -> bool:
    """An external environment cannot be played, nor can connectors outside RLlib's sampler."""
    has_connectors = any("env_runners" in setting for setting in experiment.rllib.connectors())
    is_possible = not (experiment.env.is_external or has_connectors)
    return is_possible and experiment.evaluation.final_episodes != 0


def time_allowed(summary: Summary, concurrent_trials: int) -> float:
    seconds = [trial.seconds for trial in summary.trials if math.isfinite(trial.seconds)]
    training = max([sum(seconds) / max(1, concurrent_trials), *seconds])
    return max(MIN_SECONDS, SHARE_OF_TRAINING * training, SECONDS_PER_TRIAL * len(seconds))


def request_for(
    run: StoredRun, summary: Summary, experiment: Experiment, *, is_cold: bool
) -> Request:
    """`is_cold` if the process was not started during training, and has its imports to do."""
    seconds = time_allowed(summary, run.concurrent_trials) + (_TIME_TO_START if is_cold else 0)
    number = experiment.evaluation.final_episodes
    least, episodes = MIN_IDENTICAL if is_cold else 0, None if number == "auto" else number
    longest = max((trial.seconds for trial in summary.trials), default=0.0)
    patience = max(MIN_PATIENCE, min(MAX_PATIENCE, 2 * longest))
    patience = experiment.rllib.env_runners.sample_timeout_s or patience
    deadline, inputs = time.monotonic() + seconds, sources.inputs(experiment, run.path)
    workers = most_workers(run, experiment)
    return Request(run.path, workers, deadline, least, episodes, patience, inputs=inputs)


def raise_if_crashed(summary: Summary) -> None:
    """Call it once the findings are stored. Raises if an exit, a crash or a hang cost a player."""
    signs = last_words.DIED, "\nSystemExit", HUNG
    for text in summary.warnings:
        if text.startswith(FAILED) and any(sign in text for sign in signs):
            raise TrialError(text)


class Judge:
    """Its process can be started long before it is needed, as importing a framework is slow."""

    def __init__(
        self, experiment: Experiment, run: RunDirectory, *, preloads: bool, sees_gpu: bool = False
    ) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        variables = (
            _VARIABLES | os.environ | ONE_THREAD | backends.ENVIRONMENT[experiment.framework]
        )
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        variables |= {} if sees_gpu else {"CUDA_VISIBLE_DEVICES": ""}
        arguments = str(theirs.fileno()), experiment.framework if preloads else ""
        with theirs, (run.logs / "harness.log").open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=variables,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        below = keeper.descendants([self._process.pid])
        self._process.kill()
        self._process.wait()
        keeper.wait_for(below)
        self._connection.close()

    def judge(
        self,
        request: Request,
        summary: Summary,
        show: Callable[[str, float], None],
        is_stopped: Callable[[], object] = bool,
    ) -> None:
        """Put the findings into the checkpoints and the summary, which the caller then writes."""
        began = time.monotonic()
        if (outcome := self._wait(request, began, show, is_stopped)) is None:
            return
        run = RunDirectory(request.run)
        summary.warnings = outcome.warnings + _about_time(outcome)
        if summary.final_seconds and not outcome.finals:  # The earlier evaluation stands.
            return
        for folder, changes in outcome.changes.items():
            checkpoint.amend(folder, changes)
        for trial in summary.trials:
            trial.final = outcome.finals.get(trial.id)
            if best := outcome.checkpoints.get(trial.id):
                trial.best_checkpoint = str(best.relative_to(run.path))
            trial.diagnosis.pop("below_baseline", None)
            if text := below_baseline(trial, run.trial(trial.id).current_results):
                trial.diagnosis["below_baseline"] = text
        summary.final_seconds = round(time.monotonic() - began, 3) if outcome.finals else None

    def _wait(
        self,
        request: Request,
        began: float,
        show: Callable[[str, float], None],
        is_stopped: Callable[[], object],
    ) -> Outcome | None:
        share, allowed = 0.0, request.deadline - began
        text = f"on {request.workers} cores" if request.workers > 1 else "on one core"
        text += "" if request.least or request.episodes else f", for up to {allowed:,.0f} s"
        request = replace(request, deadline=request.deadline - _TIME_TO_STORE)
        with suppress(EOFError, OSError):
            self._connection.send(request)
            while not is_stopped():
                taken = 0 if request.episodes else (time.monotonic() - began) / allowed
                show(f"Final evaluation: {text}", min(1.0, taken or share))
                if not self._connection.poll(0.2):
                    if self._process.poll() is not None:
                        break
                elif isinstance(message := self._connection.recv(), Outcome):
                    return message
                else:
                    text, share = message
        if is_stopped():
            return None
        log = RunDirectory(request.run).logs / "harness.log"
        return Outcome(warnings=[f"{FAILED}. Its process {last_words.DIED}. See {log}"])


def _about_time(outcome: Outcome) -> list[str]:
    more = f"{invocation.command()} evaluate RUN --set evaluation.final_episodes=N"
    if outcome.late and outcome.finals:
        names = ", ".join(sorted(outcome.late))
        return [f"The final evaluation had no time for {names}. To wait for it: {more}"]
    if not outcome.is_undecided:
        return []
    what = "no episode, so the scores are training's"
    if final := next(iter(outcome.finals.values()), None):
        what = (
            f"too few episodes to tell the closest two apart: {final.pick_episodes:,} to choose "
            f"and {final.episodes:,} to score"
        )
    return [f"The final evaluation's time allowed {what}. For more: {more}"]
