"""Keeps summary.json and the observer up to date with what the trials report."""

import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from harness.runs.directory import RunDirectory
from harness.runs.summary import Status, Summary, TrialSummary
from harness.training.observer import Observer
from harness.training.prepare import Prepared

QUIET_SECONDS = 60


class Ledger:
    def __init__(self, prepared: Prepared, run: RunDirectory, observer: Observer) -> None:
        experiment = prepared.study.experiment
        self.summary = Summary(experiment.name, experiment.algorithm, experiment.framework)
        self._run, self._observer = run, observer
        self._trials = {
            trial.id: TrialSummary(
                trial.id, trial.params, trial.seed, prepared.plan.trials[trial.id].sampler
            )
            for trial in prepared.study.trials
        }
        self._progress: dict[str, float] = {}
        self._rows: dict[str, Counter[str]] = defaultdict(Counter)
        self._last_news = self._last_word = time.monotonic()
        self._save()

    def running(self) -> list[TrialSummary]:
        return [trial for trial in self.summary.trials if trial.status == "running"]

    def started(self, name: str) -> None:
        self._changed(name)

    def reported(self, name: str, result: dict[str, Any]) -> None:
        trial = self._trials[name]
        for key in ("iterations", "env_steps", "agent_steps", "agent_steps_trained"):
            setattr(trial, key, result[key])
        trial.return_mean, trial.learner_device = result["return_mean"], result["learner_device"]
        trial.seconds = round(result["seconds"]["total"], 3)
        for policy, report in result["policies"].items():
            self._rows[name][policy] += report["rows"]
            if "return_mean" in report:
                trial.policy_returns[policy] = report["return_mean"]
        if "evaluation" in result:
            trial.evaluation_return_mean = result["evaluation"]["return_mean"]
        trial.warnings = _warnings(result, self._rows[name])
        self._progress[name] = result["progress"]
        self._changed(name)

    def checkpointed(self, name: str, folder: Path) -> None:
        trial = self._trials[name]
        trial.checkpoint_iteration = trial.iterations
        trial.checkpoint = str(folder.relative_to(self._run.path))
        self._save()

    def stopped(self, name: str, error: str | None = None) -> None:
        trial, is_done = self._trials[name], self._progress.get(name, 0) >= 1
        trial.status = "failed" if error else "finished" if is_done else "interrupted"
        trial.error = error
        self._changed(name)

    def break_silence(self) -> None:
        """Say what the run waits for, if it has had no news for a while."""
        now = time.monotonic()
        if now - max(self._last_news, self._last_word) >= QUIET_SECONDS:
            self._last_word = now
            waits = [f"iteration {each.iterations + 1} of {each.id}" for each in self.running()]
            self._observer.said(
                f"Waiting for {', '.join(waits) or 'Ray to start a trial'}: "
                f"no news for {now - self._last_news:.0f} s."
            )

    def close(self, unfinished: Status) -> None:
        """End the run, giving that status to any trial that has not ended."""
        self.summary.trials = list(self._trials.values())
        for trial in self.running():
            trial.status = unfinished
        statuses = {trial.status for trial in self.summary.trials}
        order: tuple[Status, ...] = ("interrupted", "failed", "finished")
        self.summary.status = next(status for status in order if status in statuses)
        self._save()
        self._observer.ended(self.summary, self._run.path)

    def _changed(self, name: str) -> None:
        self._progress.setdefault(name, 0.0)
        self.summary.trials = [self._trials[each] for each in sorted(self._progress)]
        self._last_news = time.monotonic()
        self._save()
        self._observer.changed(self._trials[name], self._progress[name])

    def _save(self) -> None:
        self._run.write_json("summary.json", self.summary.to_json())


def _warnings(result: dict[str, Any], rows: Counter[str]) -> list[str]:
    found = [f"Policy {name} has had no agent to learn from." for name, n in rows.items() if not n]
    if not result["episodes"]:
        found.append("No episode has ended, so there is no return.")
    if count := result["uncredited_rewards"]:
        found.append(
            f"{count:,} rewards came before an agent's first observation or after it was done. "
            "They count in the return, but no action is credited with them."
        )
    return found
