"""The run directory's only writer. It records what the trials report, and tells the listener."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np

from harness.checks.prepare import Prepared
from harness.checks.replanner import Replanner
from harness.checks.resume import Revision
from harness.config import Trial
from harness.diagnosis import LearningDoctor
from harness.diagnosis.utilisation import Resources, Utilisation
from harness.errors import ConfigError, TrialError
from harness.events import RunListener
from harness.plan.resources import RUNNERS
from harness.runs import checkpoint
from harness.runs.checkpoint import Snapshot
from harness.runs.directory import SUMMARY, RunDirectory
from harness.runs.files import sources
from harness.runs.result import Result
from harness.runs.s3.lease import LeaseLost
from harness.runs.s3.mirror import BackgroundMirror, S3Mirror
from harness.runs.score_track import ScoreTrack
from harness.runs.summary import Status, Summary, TrialSummary, is_finished
from harness.runs.trial_directory import DROPPED, Change, record_checkpoints
from harness.training.tune.progress_table import ProgressTable
from harness.training.tune.rescue import Rescue
from harness.training.tune.state import TrialState

T = TypeVar("T")
_OVERTAKEN = (
    " Faster runners sampled the shares of slower ones, so this seed would not repeat exactly. "
    "With resources.sample_ahead: 0 they wait."
)
_FEW_TRIALS, _SECONDS_FOR_EACH_TRIAL = 20, 0.01
"""Writing summary.json and mirroring take time for every trial. With more than a few, they wait
that long for each between two writes, which keeps their share of the run's time constant."""
_QUICK_SECONDS = 0.5


class RunRecorder:
    def __init__(
        self,
        prepared: Prepared,
        run: RunDirectory,
        listener: RunListener,
        bucket: S3Mirror | None = None,
    ) -> None:
        experiment = prepared.study.experiment
        self.summary = Summary.of(experiment)
        self.run, self.listener, self._prepared = run, listener, prepared
        self.replanner = Replanner(prepared, listener.on_message)
        self.trials: dict[str, TrialState] = {}
        for trial in prepared.study.trials:
            # Optuna draws a trial's values only when the trial is about to start.
            params = {} if experiment.search.searcher == "optuna" else trial.params
            sampler = prepared.plan.trials[trial.id].sampler
            entry = TrialSummary(trial.id, params, trial.seed, sampler)
            entry.set_score_metric(experiment)
            self.trials[trial.id] = TrialState(trial, entry)
        self._mirror = BackgroundMirror(bucket) if bucket else None
        self._rescue: Rescue | None = None
        self._is_rescued = self._is_summary_behind = self._is_mirror_behind = False
        self._next_write = 0.0
        self._under_way: set[str] = set()
        """The trials that this process has started, and that have not ended."""
        self.failure: TrialError | None = None
        """Set when the run has lost its folder or its bucket, and so cannot go on."""
        self.score_error: ConfigError | None = None
        """Set when no trial has had the metric that a setting names, and waiting is of no use."""

    @property
    def unfinished(self) -> list[TrialState]:
        return [state for state in self.trials.values() if not state.has_ended]

    def take_over(self, earlier: Summary, revision: Revision) -> None:
        """Continue an earlier process's run: each unfinished trial goes back to its checkpoint."""
        study = self._prepared.study
        for entry in earlier.trials:
            state = self.trials[entry.id]
            if not study.extremes:
                entry.params = state.planned.params
            elif entry.params:
                entry.params = study.with_local_paths(entry.params)
            state.summary, state.is_listed = entry, True
        for state in self.trials.values():
            state.changes = self.run.trial(state.name).changes()
        tasks = (change.task for state in self.trials.values() for change in state.changes)
        task = max(tasks, default=0) + bool(revision.task)
        for state in self.trials.values():
            self._record_change(state, task, revision.kl_coeffs)
            if not (state.summary.status == "finished" and self._has_met_its_stop(state)):
                self._go_on_with(state)
            if self._has_met_its_stop(state):
                state.summary.status = "finished"
                state.has_ended = state.is_listed = True
        if not (self.unfinished or revision.task or revision.changes_evaluation):
            self.summary.final_seconds = earlier.final_seconds
            self.summary.warnings = earlier.warnings
            return
        for state in self.trials.values():  # All must be judged on the same episodes again.
            state.summary.final = None

    def open(self, description: dict[str, Any]) -> None:
        self._rescue = Rescue(self.run.path)
        self.listener.on_plan(description, self.run.path, len(self.unfinished))
        self._is_mirror_behind = True
        self._write_if_due()

    def current_trial(self, state: TrialState) -> Trial:
        """The trial with the searched values that it has now."""
        params = state.summary.params or state.planned.params
        return self._prepared.study.with_params(state.planned, params)

    def rewind(self, state: TrialState) -> None:
        """Take the trial's results and summary back to its newest valid checkpoint."""
        self.follow_folder()
        name, entry, folder = state.name, state.summary, self.run.trial(state.name)
        newest = entry.checkpoint_iteration or 0
        valid, damaged = folder.rewind()
        state.changes = folder.changes()
        state.saved_seconds = 0.0
        fresh = TrialSummary(name, entry.params, entry.seed, entry.sampler, "interrupted")
        for field in fields(entry):
            setattr(entry, field.name, getattr(fresh, field.name))
        entry.set_score_metric(self._prepared.study.experiment)
        state.policy_rows.clear()
        state.incidents.clear()
        state.doctor, state.scores = LearningDoctor(), ScoreTrack()
        for result in folder.results():
            state.add(result)
        if entry.iterations:
            self._diagnose(state)
        if valid:
            snapshot = checkpoint.read(valid[-1].path)
            entry.iterations, entry.seconds = snapshot.iteration, snapshot.metadata["seconds"]
            entry.return_mean, entry.score = snapshot.return_mean, snapshot.latest_score
            state.saved_seconds = entry.seconds
            for key in ("env_steps", "agent_steps", "agent_steps_trained"):
                setattr(entry, key, snapshot.metadata["scores"][key])
            study = self._prepared.study
            # Optuna's are missing if a kill came before the summary had them.
            if study.experiment.search.scheduler == "pbt" or not entry.params:
                entry.params = study.with_local_paths(snapshot.metadata.get("params", {}))
            rescored, _ = folder.checkpoints(state.verified, state.scores)
            record_checkpoints(entry, rescored, self.run.path)
            entry.task = valid[-1].score.task
        goes_on = f"{name} goes on from iteration {entry.iterations}."
        for text in damaged:
            self.warn(state, f"{text} It is set aside, and {goes_on}")
        if newest > entry.iterations and not damaged:
            aside = f"The later results are set aside in {folder.path / DROPPED}"
            self.warn(state, f"The checkpoint of iteration {newest} is gone, so {goes_on} {aside}")

    def starting_point(self, state: TrialState) -> Snapshot | None:
        """The newest checkpoint, less the returns and KL weights that a resume has since reset."""
        self._under_way.add(state.name)
        self.follow_folder()
        if not (newest := state.summary.checkpoint):
            return self._prepared.initial
        snapshot = checkpoint.read(self.run.path / newest)
        if not self.run.trial(state.name).is_current(snapshot.iteration):
            snapshot = snapshot.without_episodes()
        since = (each for each in state.changes if each.iteration >= snapshot.iteration)
        reset = {policy for each in since for policy in each.kl_coeffs}
        kept = {p: v for p, v in snapshot.metadata["kl_coeffs"].items() if not reset & {p, ""}}
        return replace(snapshot, metadata=snapshot.metadata | {"kl_coeffs": kept})

    def follow_folder(self) -> bool:
        """If the run's folder was renamed or deleted, switch to the new one, and return True."""
        lost = self.run
        found = self._rescue.find(lost.path, self._under_way) if self._rescue else lost.path
        if not self._rescue or found == lost.path:
            return False
        self.run = RunDirectory(found or self._rescue.restore(lost.path))
        if found:
            what = f"was renamed during training. The run is in {found}"
        else:
            self._is_rescued = True
            what = (
                "was deleted or moved, in whole or in part, during training. The settings, code, "
                f"results and newest weights are saved in {self.run.path}"
            )
            for state in self.trials.values():
                valid, _ = self.run.trial(state.name).checkpoints()
                record_checkpoints(state.summary, valid, self.run.path)
        self.failure = TrialError(f"{lost.path} {what}")
        self.listener.on_message(f"Warning: {self.failure}")
        return True

    def record_start(self, state: TrialState, params: dict[str, Any]) -> None:
        state.summary.status, state.summary.params, state.is_listed = "running", params, True
        self._under_way.add(state.name)
        self._publish(state)

    def record_result(self, state: TrialState, result: Result) -> None:
        name = state.name
        self._write(lambda run: run.check_room())
        self._write(lambda run: run.trial(name).append(result.row()))
        state.add(result)
        self._diagnose(state)
        for symptom, text in state.summary.diagnosis.items():
            if not result.done:
                self._say_once(state, symptom, f"Learning: {name}: {text}")
        state.timings.append({"seconds": result.seconds, "cpu": result.cpu, "gpu": result.gpu})
        state.has_overtaken |= result.runners_overtake
        if result.curriculum_stage_passed:
            self.listener.on_message(
                f"Curriculum: {name} has passed stage {result.curriculum_stage} in iteration "
                f"{result.iterations}."
            )
        for text in () if result.done else result.warnings:  # The summary is about to show them.
            self._say_once(state, re.sub(r"[-+\d.,e]", "", text), f"Warning: {name}: {text}")
        self._look_for_metrics(state, result)
        if result.fault:
            self.listener.on_message(f"Warning: {name} went on after a fault:\n{result.fault}")
        self._publish(state, result)

    def is_checkpoint_due(self, state: TrialState, result: Result) -> bool:
        experiment = self._prepared.study.experiment
        settings, search, score = experiment.checkpoint, experiment.search, experiment.score
        unsaved_seconds = result.seconds["total"] - state.saved_seconds
        return (
            result.iterations % settings.every == 0
            or (settings.every_time is not None and unsaved_seconds >= settings.every_time)
            or (search.scheduler == "pbt" and result.iterations % search.every == 0)
            or result.curriculum_stage_passed
            # Only the weights that an evaluation has played can be the best by its metric.
            or bool(score and score.is_evaluated and result.evaluation is not None)
        )

    def save_checkpoint(self, state: TrialState, snapshot: Snapshot) -> None:
        for policy, parts in snapshot.policies.items():
            if not all(np.isfinite(array).all() for array in parts.get("weights", {}).values()):
                raise TrialError(
                    f"The weights of policy {policy} hold NaN or infinity after iteration "
                    f"{snapshot.iteration}, and are not saved. Lower training.lr, or set "
                    "training.grad_clip."
                )
        snapshot.metadata["params"] = state.summary.params
        keep = self._prepared.study.experiment.checkpoint.keep
        known = state.verified, state.scores
        kept = self._write(lambda run: run.trial(state.name).save(snapshot, keep, *known))
        record_checkpoints(state.summary, kept, self.run.path)
        # A run that is killed must know its simulator's outputs too.
        for text in sources.free_native_outputs(is_over=False):
            self.listener.on_message(f"Warning: {text}")
        state.saved_seconds = snapshot.metadata["seconds"]
        self._is_summary_behind = self._is_mirror_behind = True
        self._write_if_due()

    def warn(self, state: TrialState, text: str) -> None:
        state.incidents.append(text)
        state.summary.warnings.append(text)
        self.listener.on_message(f"Warning: {text}")

    def record_end(
        self, state: TrialState, error: str | None = None, *, early: bool = False
    ) -> None:
        entry = state.summary
        entry.error, entry.stopped_early = error, early
        is_done = self._has_met_its_stop(state)
        entry.status = "failed" if error else "finished" if is_done else "interrupted"
        state.has_ended = True
        if early:
            self._write(lambda run: run.trial(state.name).mark_stopped_early())
        self._publish(state)
        self._under_way.discard(state.name)
        if self._rescue:
            self._rescue.back_up(self.run.path, self.run.trial(state.name).path)

    def reopen(self, state: TrialState) -> None:
        """Take back the scheduler's stop."""
        state.has_ended = state.summary.stopped_early = False
        state.summary.status = "interrupted"
        self._write(lambda run: run.trial(state.name).mark_stopped_early(False))
        self.listener.on_message(f"{state.name} goes on, as its other seeds have done better.")

    def close(self, status: Status, error: str | None = None) -> None:
        """End the run, giving that status to any trial that has not ended."""
        for state in self.trials.values():
            state.is_listed = True
            if not state.has_ended:
                state.summary.status, state.summary.error = status, error
        trained = [state for state in self.trials.values() if state.timings]
        for state in trained:
            state.summary.verdict = self._verdict(state)
        statuses = {state.summary.status for state in self.trials.values()}
        order: tuple[Status, ...] = ("interrupted", "failed", "finished")
        self.summary.status = next(status for status in order if status in statuses)
        self.run.use_reserve()
        try:
            self.save_summary()
            for state in trained if self.failure else ():
                with suppress(OSError):  # The trial's logger wrote to the folder that is gone.
                    ProgressTable(self.run.trial(state.name)).rewrite()
        finally:
            if self._rescue:
                self._rescue.close()
                self._rescue = None

    def save_summary(self) -> None:
        self.summary.trials = [state.summary for state in self.trials.values() if state.is_listed]
        self._write(lambda run: run.write_json(SUMMARY, self.summary.to_json()))
        self._is_summary_behind = False
        if (count := len(self.summary.trials)) > _FEW_TRIALS:
            self._next_write = time.monotonic() + count * _SECONDS_FOR_EACH_TRIAL

    def catch_up(self) -> None:
        """Call about once a second: for what has waited, and what went wrong in the background."""
        self.follow_folder()
        self._write_if_due()
        for error in self._mirror.take_errors() if self._mirror else ():
            self._report_mirror_error(error)

    def finish_mirror(self) -> bool:
        """Mirror the run and wait for that. Returns False if the bucket lacks a part of it."""
        try:
            if self._mirror:
                self._mirror.finish(self.run.path, delete=not self._is_rescued)
        except (LeaseLost, OSError) as error:
            self._report_mirror_error(error)
            return False
        return True

    def _write_if_due(self) -> None:
        if self._is_summary_behind and time.monotonic() >= self._next_write:
            self.save_summary()
        if self._mirror and self._is_mirror_behind and not self._is_summary_behind:
            self._is_mirror_behind = False
            self._mirror.start(self.run.path, delete=not self._is_rescued)

    def _report_mirror_error(self, error: Exception) -> None:
        if isinstance(error, LeaseLost):
            self.failure = TrialError(f"{error} Its own work is in {self.run.path}")
        else:
            self.listener.on_message(
                f"Warning: the bucket is behind, and {self.run.path} is the whole copy. {error}"
            )

    def _write(self, write: Callable[[RunDirectory], T]) -> T:
        """Write to the run's folder, and again to its new one if it vanished during the write."""
        self.follow_folder()
        try:
            return write(self.run)
        except (FileNotFoundError, checkpoint.Damaged):
            if not self.follow_folder():
                raise
        return write(self.run)

    def _say_once(self, state: TrialState, subject: str, message: str) -> None:
        if subject not in state.announced_symptoms:
            state.announced_symptoms.add(subject)
            self.listener.on_message(message)

    def _look_for_metrics(self, state: TrialState, result: Result) -> None:
        """A trial that lacks a metric while another has it only gets a warning."""
        experiment = state.planned.experiment
        for index, watch in enumerate(state.missing_metrics):
            if not (problem := watch.problem(experiment, result)):
                continue
            text, is_final = problem
            others = (each.missing_metrics[index] for each in self.trials.values())
            entries = (each.summary for each in self.trials.values())
            metric = watch.metric_in(experiment)
            scored = (e.score is not None and e.score_metric == metric for e in entries)
            if is_final and not (any(scored) or any(e.has_had(experiment) for e in others)):
                fix = f"A resume takes another: --set {watch.setting}=NAME"
                self.score_error = self.score_error or ConfigError(f"{text}\n  {fix}")
            else:
                self._say_once(state, watch.setting, f"Warning: {state.name}: {text}")

    def _go_on_with(self, state: TrialState) -> None:
        entry, folder = state.summary, self.run.trial(state.name)
        if entry.status == "finished":  # What it ended with may be in a paper by now.
            folder.pin(filter(None, (entry.checkpoint, entry.best_checkpoint)))
        entry.sampler = self._prepared.plan.trials[state.name].sampler
        self.rewind(state)
        entry.stopped_early = folder.is_stopped_early()  # A killed run's summary may lack it.

    def _has_met_its_stop(self, state: TrialState) -> bool:
        is_current = self.run.trial(state.name).is_current(state.summary.iterations)
        return is_finished(state.summary, self.current_trial(state).experiment.stop, is_current)

    def _record_change(self, state: TrialState, task: int, kl_coeffs: list[str]) -> None:
        if kl_coeffs or task != (state.changes[-1].task if state.changes else 0):
            # After a kill, result.json may be ahead of the summary. A rewind lowers the iteration.
            folder = self.run.trial(state.name)
            last = max([state.summary.iterations, *(row["iterations"] for row in folder.rows())])
            state.changes.append(Change(last, task, kl_coeffs))
            folder.write_changes(state.changes)

    def _diagnose(self, state: TrialState) -> None:
        experiment = self.current_trial(state).experiment
        layout = self.replanner.layout_for(experiment)
        state.summary.diagnosis = state.doctor.diagnose(experiment, layout)

    def _verdict(self, state: TrialState) -> str | None:
        plan, experiment = self._prepared.plan, state.planned.experiment
        own, usage = self.replanner.plans[state.name], Utilisation.of(state.timings)
        cores = plan.num_cpus // plan.concurrent_trials
        reasons = (
            c.reason for c in plan.choices if (c.what, c.value) == (RUNNERS, str(own.env_runners))
        )
        resources = Resources(
            own,
            cores,
            next(reasons, None) if experiment.resources.env_runners == "auto" else None,
            experiment.env.is_external,
            experiment.env.batched is True,
            state.acts_on_gpu,
            experiment.env.one_per_process,
            state.has_overtaken,
        )
        if not usage:
            return None
        return usage.verdict(resources) + (_OVERTAKEN if state.has_overtaken else "")

    def _publish(self, state: TrialState, result: Result | None = None) -> None:
        """Have summary.json written, and tell the listener that the trial has changed."""
        self._is_summary_behind = True
        # A result is on the disk already, and its trial waits for this. `catch_up` writes the rest.
        if not result or result.seconds["sampling"] + result.seconds["learning"] > _QUICK_SECONDS:
            self._write_if_due()
        self.listener.on_trial_update(state.summary, result.progress if result else 0.0, result)
