"""Follows Tune's trials: briefs each, passes its results to the ledger, and sees to its end."""

import pickle
import shutil
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray import tune

from harness.backends.protocol import Job
from harness.config import Trial as Point
from harness.errors import HardwareError, HarnessError, TrialError
from harness.runs.checkpoint import Snapshot
from harness.training import remote, schedulers
from harness.training.agenda import Agenda, Unsaved
from harness.training.ledger import Ledger
from harness.training.prepare import Prepared
from harness.training.schedulers import name_of
from harness.training.signals import Signals
from harness.training.watchdog import Watchdog

_DIED = (
    "The trial's process died without an exception: a crash in native code, os._exit(), too "
    "little memory, or a lost machine."
)


class Supervisor(Unsaved, tune.Stopper, tune.Callback):
    def __init__(
        self,
        prepared: Prepared,
        ledger: Ledger,
        agenda: Agenda,
        signals: Signals,
        moved: dict[str, str],
    ) -> None:
        self._prepared, self._ledger, self._agenda = prepared, ledger, agenda
        self._signals, self._moved = signals, moved
        self._experiment = prepared.study.experiment
        self._watchdog = Watchdog(ledger, remote.nodes, remote.growth, prepared.listening)
        self._last_look = time.monotonic()
        self._trials: dict[str, Any] = {}
        """Tune's newest trial for each of ours."""
        self._busy: set[str] = set()
        """Those that have reported since they started."""
        self._held: dict[str, Snapshot | None] = {}
        self._errors: dict[str, str] = {}
        self._deaths: Counter[str] = Counter()
        self._is_stopping = False
        self.failure: Exception | None = None

    def reserve(self, name: str) -> Any:
        if name not in self._trials or self._trials[name].is_finished():
            self._prepared.fit_to(self._ledger.trial(name))
        return tune.PlacementGroupFactory(self._prepared.plan.trials[name].bundles())

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        name, search = name_of(trial), self._experiment.search
        self._trials[name] = trial
        point = self._ledger.trial(name)
        if search.scheduler == "pbt":
            point = self._prepared.study.moved(point, schedulers.params_in(trial.config, search))
        self._watchdog.heard(name)
        self._guarded(name, lambda: self._start(trial, point))

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Tune asks this first, while no scheduler can yet have taken the trial's process away."""
        name = result["config"]["trial"]["id"]
        self._watchdog.heard(name, result["time_this_iter_s"] if name in self._busy else None)
        self._busy.add(name)
        self._guarded(name, lambda: self._record(name, result))
        return bool(self._signals.received or self.failure or name in self._errors)

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        name = name_of(trial)
        if name not in self._errors and not self.failure:
            self._guarded(name, lambda: self._checkpoint(name))
        if self.failure:
            return
        entry = self._ledger.entries[name]
        if name not in self._errors and entry.checkpoint_iteration != entry.iterations:
            self._errors[name] = _DIED
        is_cut = trial.last_result.get("progress", 0) < 1 and not self._signals.received
        self._guarded(name, lambda: self._end(name, early=is_cut and name not in self._errors))

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        name = name_of(trial)
        self._errors.setdefault(name, _cause(trial))
        self._guarded(name, lambda: self._end(name))

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        if time.monotonic() - self._last_look < 1:
            return
        self._last_look, plans = time.monotonic(), self._prepared.plan.trials
        running = [name_of(trial) for trial in trials if trial.status == trial.RUNNING]
        pending = {name_of(t): plans[name_of(t)] for t in trials if t.status == t.PENDING}
        if reason := self._watchdog.look(running, pending):
            self.failure = HardwareError(reason)

    def stop_all(self) -> bool:
        """After a signal, each trial ends its iteration. One with no result yet just stops."""
        if not self._signals.received:
            return self.failure is not None
        if not self._is_stopping:
            self._is_stopping = True
            self._agenda.close()
            self._ledger.observer.said(
                "Stopping after this iteration's checkpoint. Again to stop now."
            )
        for name in list(self._held):
            # Its iteration may never end, as that is up to the clients.
            self._guarded(name, lambda name=name: self._keep(name, self._held.pop(name)))  # type: ignore[misc]
            self._busy.discard(name)
        waits = [trial for trial in self._trials.values() if trial.status == trial.RUNNING]
        if self.failure is None and any(name_of(trial) in self._busy for trial in waits):
            return False
        for trial in waits:
            ray.kill(trial.temporary_state.ray_actor)  # Tune would wait for its iteration.
        return True

    def _start(self, trial: Any, point: Point) -> None:
        job: Job = self._prepared.job_for(point)
        if self._experiment.resources.address:
            job = replace(job, experiment=remote.shipped(job.experiment, self._moved))
        start = None if trial.checkpoint else self._ledger.start_of(point.id)
        trial.temporary_state.ray_actor.brief.remote(job, start)
        self._busy.discard(point.id)
        self._ledger.started(point.id, point.params)

    def _record(self, name: str, result: dict[str, Any]) -> None:
        self._ledger.reported(name, result)
        search, periods = self._experiment.search, [self._experiment.checkpoint.every]
        periods += [search.every] * (search.scheduler == "pbt")
        if any(result["iterations"] % period == 0 for period in periods):
            self._checkpoint(name)
        if self._prepared.listening:
            self._held[name] = self._snapshot(name)

    def _checkpoint(self, name: str) -> None:
        entry = self._ledger.entries[name]
        if entry.checkpoint_iteration != entry.iterations:
            self._keep(name, self._snapshot(name))

    def _snapshot(self, name: str) -> Snapshot | None:
        actor = self._trials[name].temporary_state.ray_actor
        with suppress(ray.exceptions.RayActorError):  # Tune finds that out for itself.
            return ray.get(actor.snapshot.remote())
        return None

    def _keep(self, name: str, snapshot: Snapshot | None) -> None:
        if snapshot and snapshot.iteration != self._ledger.entries[name].checkpoint_iteration:
            self._ledger.keep(name, snapshot)

    def _end(self, name: str, *, early: bool = False) -> None:
        error = self._errors.pop(name, None)
        self._busy.discard(name)
        self._held.pop(name, None)
        again = error == _DIED and self._deaths[name] < self._experiment.recovery.restarts
        if again:
            self._deaths[name] += 1
            self._ledger.rewind(name)
            if trial := self._trials.get(name):  # Or Tune would give the next start another name.
                shutil.rmtree(trial.local_path, ignore_errors=True)
            entry = self._ledger.entries[name]
            entry.faults += self._deaths[name]
            self._ledger.warn(name, f"{_DIED} {name} goes on from iteration {entry.iterations}.")
        else:
            self._ledger.stopped(name, error, early=early)
        self._agenda.ended(name, again=again and not self._signals.received)

    def _guarded(self, name: str, work: Callable[[], None]) -> None:
        """Within Tune, an exception would end the run with no word of its cause."""
        try:
            work()
        except HarnessError as error:
            self._errors[name] = str(error)
        except OSError as error:
            self.failure = self.failure or error


def _cause(trial: Any) -> str:
    # Tune's own getters look in the run directory, to which these files are not copied yet.
    if not trial.pickled_error_file:
        return Path(trial.error_file).read_text()
    error = pickle.loads(Path(trial.pickled_error_file).read_bytes())
    cause = getattr(error, "cause", None)
    if isinstance(cause, TrialError):
        return str(cause)
    is_death = isinstance(error, ray.exceptions.RayActorError | ray.exceptions.OutOfMemoryError)
    return _DIED if is_death else str(error)
