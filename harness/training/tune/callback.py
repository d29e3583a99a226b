"""Tune's callback and stopper: configures each trial, records its results, and handles its end."""

import copy
import pickle
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray import tune

from harness import clock
from harness.checks.prepare import Prepared
from harness.cluster import local, ray_patches, remote
from harness.config.sweep import params_in
from harness.errors import HardwareError, HarnessError, TrialError
from harness.processes import last_words
from harness.runners import deaths
from harness.runs.checkpoint import POOL_PART, Snapshot
from harness.runs.files import sources
from harness.runs.result import Result
from harness.signals import Signals
from harness.training.tune.recorder import RunRecorder
from harness.training.tune.schedulers import name_of
from harness.training.tune.searcher import NotPickled, TrialQueue
from harness.training.tune.state import TrialState
from harness.training.tune.watchdog import Watchdog, activity_of, is_worth_waiting_for

_DIED = f"The trial's process {last_words.DIED}"


class TrialCallback(NotPickled, tune.Stopper, tune.Callback):
    def __init__(
        self, prepared: Prepared, recorder: RunRecorder, queue: TrialQueue, signals: Signals
    ) -> None:
        self._prepared, self._recorder, self._trial_queue = prepared, recorder, queue
        self._signals, self._experiment = signals, prepared.study.experiment
        self._watchdog = Watchdog(
            recorder, remote.nodes, remote.autoscaler_capacity, prepared.listening
        )
        self._last_check = clock.now()
        self._due: list[TrialState] = []
        """The trials to save once their next iteration is under way."""
        self._actors: dict[TrialState, Any] = {}
        """Tune forgets a trial's actor before it says that the trial has failed."""
        self._closing: dict[Any, tuple[TrialState, Any]] = {}
        """The trials that have ended and their actors, by the call that closes each one."""
        self._stopped_at: float | None = None
        self._failure: Exception | None = None

    @property
    def failure(self) -> Exception | None:
        """The error that ends the whole run, if there is one."""
        lost = self._recorder.failure
        return self._failure or (lost if lost and self._recorder.unfinished else None)

    def resources_for(self, name: str) -> Any:
        state = self._recorder.trials[name]
        if state.tune_trial is None or state.tune_trial.is_finished():
            self._recorder.replanner.replan(self._recorder.current_trial(state))
        return tune.PlacementGroupFactory(self._recorder.replanner.plans[name].bundles())

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        state = self._state_of(trial)
        state.tune_trial, self._actors[state] = trial, ray_patches.actor_of(trial)
        self.set_waiting(trial, False)
        with self._catching_errors(state):
            self._start(state)

    def set_waiting(self, trial: Any, is_waiting: bool) -> None:
        state = self._state_of(trial)
        if is_waiting:  # Fetch its weights now, as its process may be ended.
            with self._catching_errors(state):
                latest_snapshot(state)
        state.is_waiting = is_waiting
        self._watchdog.heartbeat(state)

    def clone(self, trial: Any, donor: Any) -> None:
        """Have a waiting trial's next start take the donor's weights."""
        state = self._state_of(trial)
        if snapshot := latest_snapshot(self._state_of(donor)):
            state.donor = snapshot.without_episodes()
            state.scores.note_replacement(state.summary.iterations)

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        """Record a result, and return whether the trial must stop.

        Tune calls the stopper before the scheduler, which may take the trial's process away.
        """
        state = self._recorder.trials[result["config"]["trial"]["id"]]
        self._watchdog.heartbeat(state, result["time_this_iter_s"] if state.has_reported else None)
        state.has_reported = True
        with self._catching_errors(state):
            self._record(state, Result.of(result))
        return bool(self._signals.received or self.failure or state.error is not None)

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        state = self._state_of(trial)
        if state.error is None:
            self._save(state)
        is_done = trial.last_result.get("progress", 0) >= 1
        if self._failure or (self.failure and not is_done):
            return
        if state.error is None and state.summary.checkpoint_iteration != state.summary.iterations:
            state.error = f"{_DIED}."
        elif state.error is None and state.is_running and not self._signals.received:
            actor = self._actors[state]
            self._closing[actor.cleanup.remote()] = state, actor
        is_stopped_by_scheduler = not (is_done or self._signals.received)
        with self._catching_errors(state):
            self._end(state, early=is_stopped_by_scheduler and state.error is None)

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        state = self._state_of(trial)
        self._check_temp_room()
        if state.error is None and not self._failure:
            state.error = self._cause(state, trial)
        with self._catching_errors(state):
            self._end(state)

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        while self._due:
            self._save(self._due.pop())
        for state in self._trial_queue.with_tune:
            if state.snapshot_request and ray.wait([state.snapshot_request], timeout=0)[0]:
                with self._catching_errors(state):
                    latest_snapshot(state)
        if clock.now() - self._last_check < 1:
            return
        self._last_check, plans = clock.now(), self._recorder.replanner.plans
        with self._catching_errors():
            self._recorder.catch_up()
        self._check_temp_room()
        self.check_closings(timeout=0)
        pending = {name_of(t): plans[name_of(t)] for t in trials if t.status == t.PENDING}
        if reason := self._watchdog.check(self._training(), pending):
            self._failure = HardwareError(reason)

    def check_closings(self, timeout: float) -> None:
        """Fail a trial whose simulator exits or crashes as it is closed. Tune would ignore that."""
        calls = list(self._closing)
        for call in ray.wait(calls, num_returns=len(calls), timeout=timeout)[0]:
            state, actor = self._closing.pop(call)
            try:
                ray.get(call)
                continue
            except ray.exceptions.RayTaskError as error:
                cause, is_fatal = str(error.cause), isinstance(error.cause, TrialError)
            except ray.exceptions.RayError as error:
                cause = f"The trial's process {deaths.explain(actor, error)}"
                is_fatal = last_words.blames_code(cause)  # Tune ends one that takes too long.
            text = f"{state.name} is saved, but its environment did not close. {cause}"
            with self._catching_errors():
                if is_fatal and state.has_ended:
                    self._recorder.record_end(state, text, early=state.summary.stopped_early)
                else:
                    self._recorder.warn(state, text)

    def stop_all(self) -> bool:
        """After a signal, each trial is saved at once, and again if its iteration ends in time."""
        if not (self._signals.received or self.failure):
            return False
        if self._stopped_at is None:
            self._stopped_at = clock.now()
            self._trial_queue.close()
            self.save_all()
            if self._signals.received:
                self._recorder.listener.on_message(
                    "Stopping after this iteration's checkpoint. Again to stop now."
                )
        # An external environment's iteration may never end, as that is up to the clients.
        if not (self.failure or self._prepared.listening):
            training, waited = self._training(), clock.now() - self._stopped_at
            # Ask about every trial: asking is also what cuts a long evaluation short.
            if [state for state in training if is_worth_waiting_for(state, waited)]:
                return False
            for state in training:
                if state.has_reported:
                    self._report_unended_iteration(state)
        for state in self._recorder.trials.values():
            if state.is_running:  # Tune would wait for its iteration to end.
                ray.kill(ray_patches.actor_of(state.tune_trial))
        return True

    def save_all(self) -> None:
        with self._catching_errors():
            self._recorder.follow_folder()
        for state in self._recorder.trials.values():
            if state.snapshot or state.snapshot_request is not None:
                self._save(state)

    def _state_of(self, trial: Any) -> TrialState:
        return self._recorder.trials[name_of(trial)]

    def _training(self) -> list[TrialState]:
        return [s for s in self._trial_queue.with_tune if s.is_running and not s.is_waiting]

    def _check_temp_room(self) -> None:
        try:
            local.check_temp_room()
        except HardwareError as error:
            self._failure = self._failure or error

    def _cause(self, state: TrialState, trial: Any) -> str | None:
        if not trial.pickled_error_file:
            return Path(trial.error_file).read_text()
        error = pickle.loads(Path(trial.pickled_error_file).read_bytes())
        if isinstance(cause := getattr(error, "cause", None), TrialError):
            return str(cause)
        if not isinstance(error, ray.exceptions.RayActorError | ray.exceptions.OutOfMemoryError):
            return str(error)
        if self._signals.received:  # It may have gone to every process, which is no failure.
            return None
        if state.tune_trial is not trial:
            return f"{_DIED}, before the trial had started."
        return f"The trial's process {deaths.explain(self._actors[state], error)}"

    def _report_unended_iteration(self, state: TrialState) -> None:
        done, doing = state.summary.iterations, activity_of(state)
        text = f"Iteration {done + 1} of {state.name} is not ending, so iteration {done} is saved."
        self._recorder.listener.on_message(f"{text} It is {doing}." if doing else text)

    def _start(self, state: TrialState) -> None:
        config, search = state.tune_trial.config, self._experiment.search
        trial = self._recorder.current_trial(state)
        if search.scheduler == "pbt":
            trial = self._prepared.study.with_params(trial, params_in(config, search))
        state.channel = f"harness/{secrets.token_hex(8)}"
        replanner = self._recorder.replanner
        spec = replace(replanner.spec_for(trial), channel=state.channel)
        state.acts_on_gpu = bool(spec.paths.acting_on_gpu)
        # A cluster's workers start in a folder that holds source/.
        home = Path() if self._experiment.resources.address else self._recorder.run.path
        spec = replace(
            spec,
            experiment=sources.relocated(spec.experiment, replanner.copied_sources, home),
            inputs=sources.inputs(spec.experiment, self._recorder.run.path, home),
        )
        donor, state.donor = state.donor, None
        start = donor or latest_snapshot(state) or self._recorder.starting_point(state)
        ray_patches.actor_of(state.tune_trial).configure.remote(spec, start, config)
        state.has_reported = False
        self._recorder.record_start(state, trial.params)

    def _record(self, state: TrialState, result: Result) -> None:
        # The trial answers before it starts its next iteration, which need not wait for the driver.
        request = ray_patches.actor_of(state.tune_trial).snapshot.remote()
        self._recorder.record_result(state, result)
        # The result is written first, so that no checkpoint is ever ahead of result.json.
        latest_snapshot(state)
        state.snapshot_request = request
        self._failure = self._failure or self._recorder.score_error
        if not self._recorder.is_checkpoint_due(state, result):
            return
        if self._experiment.search.scheduler == "pbt":  # It may be about to replace the weights.
            self._save(state)
        else:
            self._due.append(state)

    def _save(self, state: TrialState) -> None:
        with self._catching_errors(state):
            self._recorder.follow_folder()
            snapshot = latest_snapshot(state)
            if snapshot and snapshot.iteration != state.summary.checkpoint_iteration:
                self._recorder.save_checkpoint(state, snapshot)

    def _end(self, state: TrialState, *, early: bool = False) -> None:
        error, has_died = state.error, (state.error or "").startswith(_DIED)
        restart = has_died and state.deaths < self._experiment.recovery.restarts
        self._save(state)
        self._actors.pop(state, None)
        state.error = state.donor = state.snapshot = state.snapshot_request = None
        state.has_reported = False
        if restart:
            state.deaths += 1
            self._recorder.rewind(state)
            state.summary.faults += state.deaths
            done = state.summary.iterations
            self._recorder.warn(state, f"{state.name} goes on from iteration {done}. {error}")
        else:
            self._recorder.record_end(state, error, early=early)
        self._trial_queue.take_back(state, restart=restart and not self._signals.received)

    @contextmanager
    def _catching_errors(self, state: TrialState | None = None) -> Iterator[None]:
        """Make one of our errors the trial's, and an OSError the whole run's.

        An exception that reached Tune would end the run without showing its cause.
        """
        try:
            yield
        except HarnessError as error:
            if state:
                state.error = str(error)
        except OSError as error:
            self._failure = self._failure or error


def latest_snapshot(state: TrialState) -> Snapshot | None:
    """The trial's newest snapshot. This waits for one that has been requested.

    The driver fetches one after every iteration, so that a stop can save a trial without any help
    from a process that hangs or has died.
    """
    if state.snapshot_request is not None:
        try:
            state.snapshot = _with_whole_pool(ray.get(state.snapshot_request), state.snapshot)
        except ray.exceptions.RayTaskError as error:
            state.snapshot_request = None
            raise TrialError(f"The trial's weights cannot be read: {error.cause}") from None
        except ray.exceptions.RayError:
            pass  # The trial's process has died, which Tune finds out for itself.
        # The request is cleared only now, as a second Ctrl-C may interrupt the wait.
        state.snapshot_request = None
    return state.snapshot


def _with_whole_pool(new: Snapshot, last: Any) -> Snapshot:
    """Each self-play opponent is sent once. A copy of it keeps no old snapshot in Ray's store."""
    for policy, parts in new.policies.items():
        for name in (name for name in parts if name.startswith(POOL_PART)):
            sent = parts[name]
            parts[name] = last.policies[policy][name] if sent is None else copy.deepcopy(sent)
    return new
