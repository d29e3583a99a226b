"""Follows Tune's trials: briefs each, passes its results to the ledger, and sees to its end."""

import pickle
import secrets
import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import tune

from harness import clock
from harness.backends.rllib import activity_channel
from harness.cluster import ray_patches, remote
from harness.config.sweep import params_in
from harness.errors import HardwareError, HarnessError, TrialError
from harness.runs import sources
from harness.runs.checkpoint import Snapshot
from harness.signals import Signals
from harness.training.preflight.prepare import Prepared
from harness.training.tune.recorder import RunRecorder
from harness.training.tune.schedulers import name_of
from harness.training.tune.searcher import NotPickled, TrialQueue
from harness.training.tune.snapshots import LatestSnapshots
from harness.training.tune.stop_request import StopRequest
from harness.training.tune.watchdog import Watchdog

_DIED = (
    "The trial's process died without an exception: a crash in native code, os._exit(), a "
    "signal, too little memory, or a lost machine."
)


class TrialCallback(NotPickled, tune.Stopper, tune.Callback):
    def __init__(
        self, prepared: Prepared, recorder: RunRecorder, queue: TrialQueue, signals: Signals
    ) -> None:
        self._prepared, self._recorder, self._trial_queue = prepared, recorder, queue
        self._signals, self._experiment = signals, prepared.study.experiment
        self._watchdog = Watchdog(
            recorder,
            remote.nodes,
            remote.autoscaler_capacity,
            prepared.listening,
            self._activity_of,
        )
        self._last_look = clock.now()
        self._trials: dict[str, Any] = {}
        """Tune's newest trial for each of ours."""
        self._channels: dict[str, str] = {}
        self._reported: set[str] = set()
        """Those that have reported since they started."""
        self._waiting: set[str] = set()
        """Those that PBT holds between two iterations."""
        self._latest = LatestSnapshots()
        self._donors: dict[str, Snapshot] = {}
        self._errors: dict[str, str] = {}
        self._deaths: Counter[str] = Counter()
        self._stop: StopRequest | None = None
        self._failure: Exception | None = None

    @property
    def failure(self) -> Exception | None:
        """What ends the whole run."""
        return self._failure or (self._recorder.failure if self._recorder.unfinished else None)

    def reserve(self, name: str) -> Any:
        if name not in self._trials or self._trials[name].is_finished():
            self._prepared.replan(self._recorder.trial(name))
        return tune.PlacementGroupFactory(self._prepared.plan.trials[name].bundles())

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self._trials[name_of(trial)] = trial
        self.set_waiting(trial, False)
        self._guarded(name_of(trial), lambda: self._start(trial))

    def set_waiting(self, trial: Any, is_waiting: bool) -> None:
        if is_waiting:  # Its process may be given to another trial.
            self._guarded(name_of(trial), partial(self._latest.get, name_of(trial)))
        (self._waiting.add if is_waiting else self._waiting.discard)(name_of(trial))
        self._watchdog.heartbeat(name_of(trial))

    def clone(self, trial: Any, donor: Any) -> None:
        name = name_of(trial)
        if snapshot := self._latest.get(name_of(donor)):
            self._donors[name] = snapshot.without_episodes()
        if trial.status == trial.RUNNING:
            self._guarded(name, lambda: self._start(trial))

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Tune asks this first, while no scheduler can yet have taken the trial's process away."""
        name = result["config"]["trial"]["id"]
        self._watchdog.heartbeat(
            name, result["time_this_iter_s"] if name in self._reported else None
        )
        self._reported.add(name)
        self._guarded(name, lambda: self._record(name, result))
        return bool(self._signals.received or self.failure or name in self._errors)

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        name = name_of(trial)
        if name not in self._errors:
            self._save(name)
        is_done = trial.last_result.get("progress", 0) >= 1
        if self._failure or (self.failure and not is_done):
            return
        entry = self._recorder.entries[name]
        if name not in self._errors and entry.checkpoint_iteration != entry.iterations:
            self._errors[name] = _DIED
        is_cut = not is_done and not self._signals.received
        self._guarded(name, lambda: self._end(name, early=is_cut and name not in self._errors))

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        name, cause = name_of(trial), _cause(trial)
        if not (self._signals.received and cause == _DIED):  # It may have gone to every process.
            self._errors.setdefault(name, cause)
        self._guarded(name, lambda: self._end(name))

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        for name in self._latest.answered():
            self._guarded(name, partial(self._latest.get, name))
        if clock.now() - self._last_look < 1:
            return
        self._last_look, plans = clock.now(), self._prepared.plan.trials
        self._guarded("", self._recorder.follow_folder)
        running = [name_of(trial) for trial in self._training()]
        pending = {name_of(t): plans[name_of(t)] for t in trials if t.status == t.PENDING}
        if reason := self._watchdog.check(running, pending):
            self._failure = HardwareError(reason)

    def stop_all(self) -> bool:
        """After a signal, each trial is saved at once, and again if its iteration ends in time."""
        if not (self._signals.received or self.failure):
            return False
        if self._stop is None:
            self._stop = StopRequest()
            self._trial_queue.close()
            self.save_all()
            if self._signals.received:
                self._recorder.listener.on_message(
                    "Stopping after this iteration's checkpoint. Again to stop now."
                )
        training = [name_of(trial) for trial in self._training()]
        # An external environment's iteration may never end, as that is up to the clients.
        if not (self.failure or self._prepared.listening):
            if [name for name in training if self._is_worth_waiting_for(name, self._stop)]:
                return False
            for name in self._reported.intersection(training):
                self._give_up_on(name)
        for trial in self._trials.values():
            if trial.status == trial.RUNNING:
                ray.kill(ray_patches.actor_of(trial))  # Tune would wait for its iteration.
        return True

    def save_all(self) -> None:
        self._guarded("", self._recorder.follow_folder)
        for name in self._latest.names():
            self._save(name)

    def _training(self) -> list[Any]:
        running = (trial for trial in self._trials.values() if trial.status == trial.RUNNING)
        return [trial for trial in running if name_of(trial) not in self._waiting]

    def _activity_of(self, name: str) -> str:
        return activity_channel.read(self._channels[name]) if name in self._channels else ""

    def _is_worth_waiting_for(self, name: str, stop: StopRequest) -> bool:
        began, pace = self._watchdog.timing(name)
        if name not in self._reported:
            pace = None
        elif pace is None:
            pace = self._trials[name].last_result.get("time_this_iter_s", 0.0)
        return name in self._channels and stop.is_worth_waiting_for(
            self._channels[name], began, pace
        )

    def _give_up_on(self, name: str) -> None:
        done, doing = self._recorder.entries[name].iterations, self._activity_of(name)
        self._recorder.listener.on_message(
            f"Iteration {done + 1} of {name} is not ending, so iteration {done} is what is saved."
            + f" It is {doing}." * bool(doing)
        )

    def _start(self, trial: Any) -> None:
        name, search = name_of(trial), self._experiment.search
        point = self._recorder.trial(name)
        if search.scheduler == "pbt":
            point = self._prepared.study.moved(point, params_in(trial.config, search))
        self._channels[name] = f"harness/{secrets.token_hex(8)}"
        spec = replace(self._prepared.spec_for(point), channel=self._channels[name])
        # A cluster's workers start in a folder that holds source/.
        home = Path() if self._experiment.resources.address else self._recorder.run.path
        spec = replace(
            spec, experiment=sources.relocated(spec.experiment, self._prepared.moved, home)
        )
        start = (
            self._donors.pop(name, None) or self._latest.get(name) or self._recorder.start_of(name)
        )
        ray_patches.actor_of(trial).configure.remote(spec, start, trial.config)
        self._reported.discard(name)
        self._recorder.started(name, point.params)

    def _record(self, name: str, result: dict[str, Any]) -> None:
        request = ray_patches.actor_of(self._trials[name]).snapshot.remote()
        self._recorder.reported(name, result)
        # Only now, so that no checkpoint is ahead of the results.
        self._latest.expect(name, request)
        search, periods = self._experiment.search, [self._experiment.checkpoint.every]
        periods += [search.every] * (search.scheduler == "pbt")
        if any(result["iterations"] % period == 0 for period in periods):
            self._save(name)

    def _save(self, name: str) -> None:
        def keep() -> None:
            self._recorder.follow_folder()
            snapshot = self._latest.get(name)
            if snapshot and snapshot.iteration != self._recorder.entries[name].checkpoint_iteration:
                self._recorder.keep(name, snapshot)

        self._guarded(name, keep)

    def _end(self, name: str, *, early: bool = False) -> None:
        error = self._errors.get(name)
        again = error == _DIED and self._deaths[name] < self._experiment.recovery.restarts
        if not again or self._signals.received:
            self._save(name)
        self._errors.pop(name, None)
        self._donors.pop(name, None)
        self._latest.forget(name)
        self._reported.discard(name)
        if again:
            self._deaths[name] += 1
            self._recorder.rewind(name)
            if trial := self._trials.get(name):  # Or Tune would give the next start another name.
                shutil.rmtree(trial.local_path, ignore_errors=True)
            entry = self._recorder.entries[name]
            entry.faults += self._deaths[name]
            self._recorder.warn(name, f"{_DIED} {name} goes on from iteration {entry.iterations}.")
        else:
            self._recorder.stopped(name, error, early=early)
        self._trial_queue.ended(name, again=again and not self._signals.received)

    def _guarded(self, name: str, work: Callable[[], object]) -> None:
        """Within Tune, an exception would end the run with no word of its cause."""
        try:
            work()
        except HarnessError as error:
            self._errors[name] = str(error)
        except OSError as error:
            self._failure = self._failure or error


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
