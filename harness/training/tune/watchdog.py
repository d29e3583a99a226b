"""Says what a run is waiting for, and decides when a wait is of no more use."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median

from harness import clock
from harness.hardware import Node
from harness.plan.resources import TrialPlan
from harness.runners import activity_channel
from harness.training.tune.recorder import RunRecorder
from harness.training.tune.state import TrialState

REPEAT_SECONDS = 60
"""Seconds between repeats of a waiting message."""
GRACE_SECONDS = 20
"""Seconds for which a trial may fit on no node before the run ends. A node may be restarting."""
LONG_ITERATION = 10
"""Seconds after which an iteration shows its progress."""
MIN_STALL_SECONDS, STALL_FACTOR = 30, 5
"""An iteration has stalled after so many seconds, or so many times the median if that is longer."""
EVALUATION_SECONDS = 5
"""So long after a stop, an evaluation is given up, and its iteration is reported without it."""
MIN_WAIT_SECONDS, SLOWEST_ITERATION_FACTOR = 15, 2
"""A stop waits so many seconds, or until an iteration is so many times as long as its slowest."""

Nodes = Callable[[], Sequence[Node]]


class Watchdog:
    def __init__(
        self, recorder: RunRecorder, nodes: Nodes, autoscaler_capacity: Nodes, listening: str | None
    ) -> None:
        """`autoscaler_capacity` gives the nodes that an autoscaler may start, and `listening` is
        the URL of an external environment's server."""
        self._recorder, self._listening = recorder, listening
        self._nodes, self._autoscaler_capacity = nodes, autoscaler_capacity
        self._next_placement_message_at: float | None = None
        self._unplaceable_since: float | None = None

    def heartbeat(
        self, state: TrialState, seconds: float | None = None, now: float | None = None
    ) -> None:
        """Note that a trial has started, or has ended an iteration that took `seconds`."""
        state.iteration_began = clock.now() if now is None else now
        state.next_message_at = self._next_placement_message_at = None
        if seconds is not None:
            state.iteration_seconds.append(seconds)

    def check(
        self,
        running: Sequence[TrialState],
        pending: Mapping[str, TrialPlan],
        now: float | None = None,
    ) -> str | None:
        """Report any long wait. Returns the reason if the run must end."""
        now = clock.now() if now is None else now
        for state in running:
            self._check_running(state, now)
        if running or not pending:
            self._unplaceable_since = None  # Any pending trial is queued behind our own.
            return None
        nodes = self._nodes()
        name, plan = next(
            ((n, p) for n, p in pending.items() if p.fits(nodes)), min(pending.items())
        )
        needs = (
            f"{name} needs {plan.learner_cpus + plan.env_runners} CPUs, with "
            f"{max(1, plan.learner_cpus)} of them and {plan.gpus:g} GPUs on one node"
        )
        if plan.fits(nodes) or plan.fits(self._autoscaler_capacity()):
            self._unplaceable_since = None
            if self._next_placement_message_at is None:
                self._next_placement_message_at = now + GRACE_SECONDS
            if now >= self._next_placement_message_at:
                self._next_placement_message_at = now + REPEAT_SECONDS
                cause = "Ray to free or start them" if plan.fits(nodes) else "the cluster to grow"
                self._recorder.listener.on_message(f"{needs}. Waiting for {cause}.")
            return None
        if self._unplaceable_since is None:
            self._unplaceable_since = now
        if now - self._unplaceable_since < GRACE_SECONDS:
            return None
        has = "; ".join(f"{n.name} with {n.cores} CPUs and {n.cards} GPUs" for n in nodes)
        return f"{needs}, and can never be placed. Ray has: {has}."

    def _check_running(self, state: TrialState, now: float) -> None:
        elapsed = 0 if state.iteration_began is None else now - state.iteration_began
        recent = state.iteration_seconds
        limit = max(MIN_STALL_SECONDS, STALL_FACTOR * median(recent)) if recent else REPEAT_SECONDS
        if self._listening:
            limit = MIN_STALL_SECONDS
        doing = activity_of(state) if elapsed >= LONG_ITERATION and not self._listening else ""
        if doing:
            self._recorder.listener.on_activity(state.summary, doing)
            doing = f" It is {doing}."
        if elapsed < limit or now < (state.next_message_at or now):
            return
        is_first_message = state.next_message_at is None
        state.next_message_at = now + REPEAT_SECONDS
        iteration = f"iteration {state.summary.iterations + 1} of {state.name}"
        say = self._recorder.listener.on_message
        if self._listening:
            unfilled = f"they have not filled the batch of {iteration} in {elapsed:.0f} s."
            say(f"Waiting for clients at {self._listening}: {unfilled}")
        elif recent and is_first_message:
            if "evaluating" not in doing:
                doing += " rllib.env_runners.sample_timeout_s sets a limit."
            pace = f"has taken {elapsed:.0f} s, and the others about {median(recent):.1f} s."
            self._recorder.warn(state, f"Stalled: {iteration} {pace}{doing}")
        else:
            say(f"Waiting for {iteration}: no news for {elapsed:.0f} s.{doing}")


def activity_of(state: TrialState) -> str:
    return activity_channel.read(state.channel) if state.channel else ""


def is_worth_waiting_for(state: TrialState, waited: float) -> bool:
    """Whether a stop should go on waiting for the trial. This also ends an overdue evaluation."""
    if state.channel is None or state.iteration_began is None:
        return False
    state.was_evaluating |= activity_of(state).startswith("evaluating")
    if state.was_evaluating and waited > EVALUATION_SECONDS:
        activity_channel.abandon_optional(state.channel)
    if not state.has_reported:
        # A first iteration may take any time. Only one that is evaluating is known to be nearly
        # done, and to have learned something.
        return state.was_evaluating and waited < MIN_WAIT_SECONDS
    last = state.tune_trial.last_result.get("time_this_iter_s", 0.0)
    allowed = SLOWEST_ITERATION_FACTOR * max(state.iteration_seconds, default=last)
    return waited < MIN_WAIT_SECONDS or clock.now() < state.iteration_began + allowed
