"""The run directory's only writer: it records what the trials report, and tells the observer."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np

from harness.config import Trial
from harness.errors import TrialError
from harness.runs import checkpoint
from harness.runs.checkpoint import Snapshot
from harness.runs.directory import SUMMARY, RunDirectory
from harness.runs.events import RunListener
from harness.runs.lease import LeaseLost
from harness.runs.progress_table import ProgressTable
from harness.runs.rescue import Rescue
from harness.runs.s3 import S3Mirror
from harness.runs.stopping import is_finished
from harness.runs.summary import Status, Summary, TrialSummary
from harness.runs.trial_directory import DROPPED, RESULTS, Change, note_checkpoints, task_of
from harness.runs.utilisation import Resources, Utilisation
from harness.training.preflight.prepare import Prepared
from harness.training.preflight.resume import Revision

MAX_WARNINGS = 20
_CUT = (
    "PBT's rounds cut episodes short, as its trials take turns in a process. Raise search.every, "
    "lower resources.envs_per_runner, or use a smaller population."
)
T = TypeVar("T")


class RunRecorder:
    def __init__(
        self,
        prepared: Prepared,
        run: RunDirectory,
        listener: RunListener,
        bucket: S3Mirror | None = None,
    ) -> None:
        experiment = prepared.study.experiment
        self.summary = Summary(experiment.name, experiment.algorithm, experiment.framework)
        self.run, self.listener, self._prepared, self._bucket = run, listener, prepared, bucket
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
        self._changes: dict[str, list[Change]] = defaultdict(list)
        self._rescue: Rescue | None = None
        self._is_rescued = False
        self.failure: TrialError | None = None
        """Why the run cannot go on where it is stored."""

    def take_over(self, earlier: Summary, revision: Revision) -> None:
        """Carry on from another process: each unfinished trial goes back to its checkpoint."""
        study = self._prepared.study
        for entry in earlier.trials:
            if not study.extremes:
                entry.params = self._trials[entry.id].params
            elif entry.params:
                entry.params = study.here(entry.params)
            self.entries[entry.id] = entry
            self._listed.add(entry.id)
        self._changes.update({name: self.run.trial(name).changes() for name in self.entries})
        tasks = (change.task for changes in self._changes.values() for change in changes)
        task = max(tasks, default=0) + bool(revision.task)
        for name, entry in self.entries.items():
            self._note_change(name, task, revision.kl_coeffs)
            if not (entry.status == "finished" and self._is_finished(name)):
                entry.sampler = self._prepared.plan.trials[name].sampler
                self.rewind(name)
            if self._is_finished(name):
                entry.status = "finished"
                self.unfinished.remove(name)
                self._listed.add(name)

    def open(self, description: dict[str, Any]) -> None:
        self._rescue = Rescue(self.run)
        self._rescue.back_up(self.run, self.run.path)
        self.listener.on_plan(description, self.run.path, len(self.unfinished))
        self.mirror()

    def trial(self, name: str) -> Trial:
        """The trial with the values that it has now."""
        trial = self._trials[name]
        return self._prepared.study.moved(trial, self.entries[name].params or trial.params)

    def rewind(self, name: str) -> None:
        self.follow_folder()
        entry, folder = self.entries[name], self.run.trial(name)
        newest = entry.checkpoint_iteration or 0
        valid, damaged = folder.rewind()
        self._changes[name] = folder.changes()
        if self._rescue and (results := folder.path / RESULTS).exists():
            self._rescue.note(self.run, results, results.read_bytes(), "wb")
        fresh = TrialSummary(name, entry.params, entry.seed, entry.sampler, "interrupted")
        for field in fields(entry):
            setattr(entry, field.name, getattr(fresh, field.name))
        self._rows.pop(name, None)
        self._incidents.pop(name, None)
        for row in folder.checked_rows():
            self._absorb(name, row)
        if valid:
            snapshot = checkpoint.read(valid[-1].path)
            entry.iterations, entry.seconds = snapshot.iteration, snapshot.metadata["seconds"]
            entry.return_mean, entry.score = snapshot.return_mean, snapshot.score
            for key in ("env_steps", "agent_steps", "agent_steps_trained"):
                setattr(entry, key, snapshot.metadata["scores"][key])
            if self._prepared.study.experiment.search.scheduler == "pbt":
                entry.params = snapshot.metadata["params"]
            note_checkpoints(entry, valid, self.run.path)
            entry.task = valid[-1].task
        for text in damaged:
            self.warn(
                name,
                f"{text} It is set aside, and {name} goes on from iteration {entry.iterations}.",
            )
        if newest > entry.iterations and not damaged:
            self.warn(
                name,
                f"The checkpoint of iteration {newest} is gone, so {name} goes on from iteration "
                f"{entry.iterations}. The later results are set aside in {folder.path / DROPPED}",
            )

    def start_of(self, name: str) -> Snapshot | None:
        """The newest checkpoint, without what the settings have overruled since."""
        if not (newest := self.entries[name].checkpoint):
            return self._prepared.initial
        snapshot = checkpoint.read(self.run.path / newest)
        if not self.run.trial(name).is_current(snapshot.iteration):
            snapshot = snapshot.without_episodes()
        since = (each for each in self._changes[name] if each.iteration >= snapshot.iteration)
        reset = {policy for each in since for policy in each.kl_coeffs}
        kept = {p: v for p, v in snapshot.metadata["kl_coeffs"].items() if not reset & {p, ""}}
        return replace(snapshot, metadata=snapshot.metadata | {"kl_coeffs": kept})

    def follow_folder(self) -> bool:
        """Move to where the run now is, if its folder was renamed or deleted. Returns if it was."""
        trials, lost = self._listed & self.unfinished, self.run
        if self._rescue is None or self._rescue.is_at(lost.path, trials):
            return False
        if renamed := self._rescue.renamed(trials):
            self.run, what = renamed, f"was renamed during training. The run is in {renamed.path}"
        else:
            self.run, self._is_rescued = self._rescue.restore(lost), True
            what = (
                f"was deleted or moved, in whole or in part, during training. The settings, code, "
                f"results and newest weights are saved in {self.run.path}"
            )
            for name, entry in self.entries.items():
                note_checkpoints(entry, self.run.trial(name).checkpoints()[0], self.run.path)
        self.failure = TrialError(f"{lost.path} {what}")
        self.listener.on_message(f"Warning: {self.failure}")
        return True

    def started(self, name: str, params: dict[str, Any]) -> None:
        entry = self.entries[name]
        entry.status, entry.params = "running", params
        self._listed.add(name)
        self._changed(name)

    def reported(self, name: str, result: dict[str, Any]) -> None:
        self._write(lambda run: run.check_room())
        line = self._write(lambda run: run.trial(name).append(result))
        if self._rescue:
            self._rescue.note(self.run, self.run.trial(name).path / RESULTS, line, "ab")
        self._absorb(name, result)
        self._timings[name].append(
            {key: result[key] for key in ("seconds", "gpu") if key in result}
        )
        if "fault" in result:
            self.listener.on_message(f"Warning: {name} went on after a fault:\n{result['fault']}")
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
        snapshot.metadata["params"] = entry.params
        count = self._prepared.study.experiment.checkpoint.keep
        kept = self._write(lambda run: run.trial(name).save(snapshot, count))
        note_checkpoints(entry, kept, self.run.path)
        self.save()
        self.mirror()

    def warn(self, name: str, text: str) -> None:
        self._incidents[name].append(text)
        self.entries[name].warnings.append(text)
        self.listener.on_message(f"Warning: {text}")

    def stopped(self, name: str, error: str | None = None, *, early: bool = False) -> None:
        entry = self.entries[name]
        entry.error, entry.stopped_early = error, early
        is_done = self._is_finished(name)
        entry.status = "failed" if error else "finished" if is_done else "interrupted"
        self.unfinished.discard(name)
        self._changed(name)
        if early:
            self._write(lambda run: run.trial(name).mark_stopped_early())
        if self._rescue:
            self._rescue.back_up(self.run, self.run.trial(name).path)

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
        try:
            self.save()
            for name in self._timings if self.failure else ():
                with suppress(OSError):  # Its logger wrote to the folder that is gone.
                    ProgressTable(self.run.trial(name)).rewrite()
        finally:
            if self._rescue:
                self._rescue.close()
                self._rescue = None

    def save(self) -> None:
        self.summary.trials = [entry for n, entry in self.entries.items() if n in self._listed]
        self._write(lambda run: run.write_json(SUMMARY, self.summary.to_json()))

    def mirror(self) -> bool:
        try:
            if self._bucket:
                self._bucket.mirror(self.run.path, delete=not self._is_rescued)
        except LeaseLost as error:
            self.failure = TrialError(f"{error} Its own work is in {self.run.path}")
            return False
        except OSError as error:
            self.listener.on_message(
                f"Warning: the bucket is behind, and {self.run.path} is the whole copy. {error}"
            )
            return False
        return True

    def _write(self, write: Callable[[RunDirectory], T]) -> T:
        """The run's folder may go at any moment, even between the look for it and the write."""
        self.follow_folder()
        try:
            return write(self.run)
        except (FileNotFoundError, checkpoint.Damaged):
            if not self.follow_folder():
                raise
        return write(self.run)

    def _is_finished(self, name: str) -> bool:
        entry = self.entries[name]
        is_current = self.run.trial(name).is_current(entry.iterations)
        return is_finished(entry, self.trial(name).experiment.stop, is_current)

    def _note_change(self, name: str, task: int, kl_coeffs: list[str]) -> None:
        changes = self._changes[name]
        if kl_coeffs or task != (changes[-1].task if changes else 0):
            # After a kill, result.json may be ahead of the summary. A rewind lowers the iteration.
            rows = self.run.trial(name).rows()
            last = max([self.entries[name].iterations, *(row["iterations"] for row in rows)])
            changes.append(Change(last, task, kl_coeffs))
            self.run.trial(name).write_changes(changes)

    def _absorb(self, name: str, result: dict[str, Any]) -> None:
        entry = self.entries[name]
        entry.absorb(result, task_of(result["iterations"], self._changes[name]))
        for policy, report in result["policies"].items():
            if "rows" in report:
                self._rows[name][policy] += report["rows"]
        if "fault" in result:
            cause = result["fault"].splitlines()[-1][:200]
            self._incidents[name].append(f"Iteration {entry.iterations} went on after: {cause}")
        if result.get("cut_episodes") and _CUT not in self._incidents[name]:
            self._incidents[name].append(_CUT)
        if result.get("cut_evaluation"):
            self._incidents[name].append(
                f"Iteration {entry.iterations} has no evaluation: the run was stopped before its "
                "episodes ended."
            )
        entry.warnings = _warnings(result, self._rows[name]) + self._incidents[name][-MAX_WARNINGS:]

    def _verdict(self, name: str, timings: list[dict[str, Any]]) -> str | None:
        plan, experiment = self._prepared.plan, self._trials[name].experiment
        own, usage = plan.trials[name], Utilisation.of(timings)
        cores = plan.num_cpus // plan.concurrent_trials
        means = Resources(
            own.env_runners, cores, experiment.batch_size, own.gpus > 0, experiment.env.is_external
        )
        return usage.verdict(means) if usage else None

    def _changed(self, name: str, result: dict[str, Any] | None = None) -> None:
        self.save()
        self.listener.on_trial_update(
            self.entries[name], result["progress"] if result else 0.0, result
        )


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
