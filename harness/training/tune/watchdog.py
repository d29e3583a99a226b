"""Tells the user what a run is waiting for, and detects a wait that can never end."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median

from harness import clock
from harness.hardware import Node
from harness.plan.resources import TrialPlan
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

Nodes = Callable[[], Sequence[Node]]


class Watchdog:
    def __init__(
        self,
        recorder: RunRecorder,
        nodes: Nodes,
        autoscaler_capacity: Nodes,
        listening: str | None,
        activity: Callable[[TrialState], str] = lambda _: "",
    ) -> None:
        """`autoscaler_capacity` gives the nodes that an autoscaler may start, `listening` is the
        URL of an external environment's server, and `activity` says what a trial is doing."""
        self._recorder, self._listening, self._activity = recorder, listening, activity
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
            f"{name} needs {plan.learner_cpus} CPUs and {plan.gpus:g} GPUs on one node, and "
            f"{plan.env_runners} more CPUs anywhere"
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
        doing = self._activity(state) if elapsed >= LONG_ITERATION and not self._listening else ""
        if doing:
            self._recorder.listener.on_activity(state.summary, doing)
            doing = f" It is {doing}."
        if elapsed < limit or now < (state.next_message_at or now):
            return
        is_first_message = state.next_message_at is None
        state.next_message_at = now + REPEAT_SECONDS
        iteration = f"iteration {state.summary.iterations + 1} of {state.name}"
        if self._listening:
            self._recorder.listener.on_message(
                f"Waiting for clients at {self._listening}: they have not filled the batch of "
                f"{iteration} in {elapsed:.0f} s."
            )
        elif recent and is_first_message:
            self._recorder.warn(
                state,
                f"Stalled: {iteration} has taken {elapsed:.0f} s, and the others about "
                f"{median(recent):.1f} s.{doing}"
                + " rllib.env_runners.sample_timeout_s sets a limit."
                * ("evaluating" not in doing),
            )
        else:
            self._recorder.listener.on_message(
                f"Waiting for {iteration}: no news for {elapsed:.0f} s.{doing}"
            )
