"""The run directory's only writer: it records what the trials report, and tells the observer."""

from collections import Counter, defaultdict
from dataclasses import fields
from typing import Any

import numpy as np

from harness.config import Trial
from harness.config.settings import Stop
from harness.errors import TrialError
from harness.runs import checkpoint
from harness.runs.bucket import Bucket
from harness.runs.checkpoint import Snapshot
from harness.runs.directory import SUMMARY, RunDirectory
from harness.runs.summary import Status, Summary, TrialSummary
from harness.runs.trial_folder import Stored, best_of
from harness.runs.usage import Means, Usage
from harness.training.observer import Observer
from harness.training.prepare import Prepared

MOST_WARNINGS = 20


def progress(stop: Stop, result: dict[str, Any]) -> float:
    """How far along the nearest rule is: 1 when one is met. A return counts only once reached."""
    shares = [0.0]
    for limit, reached in (
        (stop.iterations, result["iterations"]),
        (stop.env_steps, result["env_steps"]),
        (stop.time, result["seconds"]["total"]),
    ):
        if limit:
            shares.append(reached / limit)
    if stop.return_ is not None and result["return_mean"] is not None:
        shares.append(float(result["return_mean"] >= stop.return_))
    return min(1.0, max(shares))


def is_finished(trial: TrialSummary, stop: Stop) -> bool:
    reached = vars(trial) | {"seconds": {"total": trial.seconds + 0.001}}
    return trial.stopped_early or (trial.iterations > 0 and progress(stop, reached) >= 1)


class Ledger:
    def __init__(
        self,
        prepared: Prepared,
        run: RunDirectory,
        observer: Observer,
        bucket: Bucket | None = None,
    ) -> None:
        experiment = prepared.study.experiment
        self.summary = Summary(experiment.name, experiment.algorithm, experiment.framework)
        self.run, self.observer, self._prepared, self._bucket = run, observer, prepared, bucket
        self._trials = {trial.id: trial for trial in prepared.study.trials}
        is_drawn = experiment.search.searcher != "optuna"
        self.entries = {
            name: TrialSummary(
                name, t.params if is_drawn else {}, t.seed, prepared.plan.trials[name].sampler
            )
            for name, t in self._trials.items()
        }
        self.unfinished = set(self._trials)
        self._listed: set[str] = set()
        self._rows: dict[str, Counter[str]] = defaultdict(Counter)
        self._timings: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._incidents: dict[str, list[str]] = defaultdict(list)

    def take_over(self, earlier: Summary) -> None:
        """Carry on from another process: each unfinished trial goes back to its checkpoint."""
        study = self._prepared.study
        for entry in earlier.trials:
            if not study.extremes:
                entry.params = self._trials[entry.id].params
            elif entry.params:
                entry.params = study.here(entry.params)
            self.entries[entry.id] = entry
            self._listed.add(entry.id)
        for name, entry in self.entries.items():
            if not (entry.status == "finished" and is_finished(entry, self._stop_of(name))):
                self.rewind(name)
            if is_finished(entry, self._stop_of(name)):
                entry.status = "finished"
                self.unfinished.remove(name)
                self._listed.add(name)

    def open(self, description: dict[str, Any]) -> None:
        self.observer.planned(description, self.run.path, len(self.unfinished))
        self.mirror()

    def trial(self, name: str) -> Trial:
        """The trial with the values that it has now."""
        trial = self._trials[name]
        return self._prepared.study.moved(trial, self.entries[name].params or trial.params)

    def rewind(self, name: str) -> None:
        entry, folder = self.entries[name], self.run.trial(name)
        whole, damaged = folder.rewind()
        fresh = TrialSummary(name, entry.params, entry.seed, entry.sampler, "interrupted")
        for field in fields(entry):
            setattr(entry, field.name, getattr(fresh, field.name))
        self._rows.pop(name, None)
        self._incidents.pop(name, None)
        for row in folder.rows():
            self._absorb(name, row)
        if whole:
            snapshot = checkpoint.read(whole[-1].path)
            entry.iterations, entry.seconds = snapshot.iteration, snapshot.facts["seconds"]
            entry.return_mean, entry.score = snapshot.return_mean, snapshot.score
            for key in ("env_steps", "agent_steps", "agent_steps_trained"):
                setattr(entry, key, snapshot.facts["scores"][key])
            if self._prepared.study.experiment.search.scheduler == "pbt":
                entry.params = snapshot.facts["params"]
            self._note_checkpoints(entry, whole)
        for text in damaged:
            self.warn(
                name,
                f"{text} It is set aside, and {name} goes on from iteration {entry.iterations}.",
            )

    def start_of(self, name: str) -> Snapshot | None:
        newest = self.entries[name].checkpoint
        return checkpoint.read(self.run.path / newest) if newest else self._prepared.initial

    def started(self, name: str, params: dict[str, Any]) -> None:
        entry = self.entries[name]
        entry.status, entry.params = "running", params
        self._listed.add(name)
        self._changed(name)

    def reported(self, name: str, result: dict[str, Any]) -> None:
        self.run.check_room()
        self.run.trial(name).append(result)
        self._absorb(name, result)
        self._timings[name].append(
            {key: result[key] for key in ("seconds", "gpu") if key in result}
        )
        if "fault" in result:
            self.observer.said(f"Warning: {name} went on after a fault:\n{result['fault']}")
        self._changed(name, result)

    def keep(self, name: str, snapshot: Snapshot) -> None:
        entry = self.entries[name]
        for policy, parts in snapshot.policies.items():
            if not all(np.isfinite(array).all() for array in parts.get("weights", {}).values()):
                raise TrialError(
                    f"The weights of policy {policy} hold NaN or infinity after iteration "
                    f"{snapshot.iteration}, and are not saved. Lower training.lr, or set "
                    "training.grad_clip."
                )
        snapshot.facts["params"] = entry.params
        kept = self.run.trial(name).save(snapshot, self._prepared.study.experiment.checkpoint.keep)
        self._note_checkpoints(entry, kept)
        self.save()
        self.mirror()

    def warn(self, name: str, text: str) -> None:
        self._incidents[name].append(text)
        self.entries[name].warnings.append(text)
        self.observer.said(f"Warning: {text}")

    def stopped(self, name: str, error: str | None = None, *, early: bool = False) -> None:
        entry = self.entries[name]
        entry.error, entry.stopped_early = error, early
        is_done = is_finished(entry, self._stop_of(name))
        entry.status = "failed" if error else "finished" if is_done else "interrupted"
        self.unfinished.discard(name)
        self._changed(name)

    def close(self, status: Status, error: str | None = None) -> None:
        """End the run, giving that status to any trial that has not ended."""
        self._listed.update(self.entries)
        for name in self.unfinished:
            self.entries[name].status, self.entries[name].error = status, error
        for name, timings in self._timings.items():
            self.entries[name].verdict = self._verdict(name, timings)
        statuses = {entry.status for entry in self.entries.values()}
        order: tuple[Status, ...] = ("interrupted", "failed", "finished")
        self.summary.status = next(status for status in order if status in statuses)
        self.run.use_reserve()
        self.save()

    def save(self) -> None:
        self.summary.trials = [entry for n, entry in self.entries.items() if n in self._listed]
        self.run.write_json(SUMMARY, self.summary.to_json())

    def mirror(self) -> bool:
        try:
            if self._bucket:
                self._bucket.mirror(self.run.path)
        except OSError as error:
            self.observer.said(
                f"Warning: the bucket is behind, and {self.run.path} is the whole copy. {error}"
            )
            return False
        return True

    def _stop_of(self, name: str) -> Stop:
        return self.trial(name).experiment.stop

    def _absorb(self, name: str, result: dict[str, Any]) -> None:
        entry = self.entries[name]
        for key in ("iterations", "env_steps", "agent_steps", "agent_steps_trained"):
            setattr(entry, key, result[key])
        entry.return_mean, entry.learner_device = result["return_mean"], result["learner_device"]
        entry.score = result.get("score", entry.return_mean)
        entry.seconds = round(result["seconds"]["total"], 3)
        for policy, report in result["policies"].items():
            if "rows" in report:
                self._rows[name][policy] += report["rows"]
            if "return_mean" in report:
                entry.policy_returns[policy] = report["return_mean"]
        if "evaluation" in result:
            entry.evaluation_return_mean = result["evaluation"]["return_mean"]
        if "fault" in result:
            entry.faults += result["faults"]
            cause = result["fault"].splitlines()[-1][:200]
            self._incidents[name].append(f"Iteration {entry.iterations} went on after: {cause}")
        entry.warnings = (
            _warnings(result, self._rows[name]) + self._incidents[name][-MOST_WARNINGS:]
        )

    def _note_checkpoints(self, entry: TrialSummary, whole: list[Stored]) -> None:
        entry.checkpoint_iteration = whole[-1].iteration
        entry.checkpoint = str(whole[-1].path.relative_to(self.run.path))
        entry.best_checkpoint = str(best_of(whole).path.relative_to(self.run.path))

    def _verdict(self, name: str, timings: list[dict[str, Any]]) -> str | None:
        plan, experiment = self._prepared.plan, self._trials[name].experiment
        own, usage = plan.trials[name], Usage.of(timings)
        cores = plan.num_cpus // plan.concurrent_trials
        means = Means(
            own.env_runners, cores, experiment.batch_size, own.gpus > 0, experiment.env.is_external
        )
        return usage.verdict(means) if usage else None

    def _changed(self, name: str, result: dict[str, Any] | None = None) -> None:
        self.save()
        self.observer.changed(self.entries[name], result["progress"] if result else 0.0, result)


def _warnings(result: dict[str, Any], rows: Counter[str]) -> list[str]:
    found = [f"Policy {name} has had no agent to learn from." for name, n in rows.items() if not n]
    if not result["episodes"]:
        found.append("No episode has ended, so there is no return.")
    if count := result["uncredited_rewards"]:
        found.append(
            f"{count:,} rewards came before an agent's first observation or after it was done. "
            "They count in the return, but no action is credited with them."
        )
    if names := result.get("unapplied_masks"):
        found.append(
            f"The action_mask of policy {names} is not applied. If the first one comes late, write "
            "env.action_mask: true. If a custom module chooses its own actions, apply it there."
        )
    return found
