"""How long a run that was told to stop waits for the iterations that are under way."""

from harness import clock
from harness.runners import activity_channel
from harness.training.tune.state import TrialState

EVALUATION_SECONDS = 5
"""Seconds after which an evaluation is given up, and its iteration is reported without it."""
MIN_WAIT_SECONDS = 15
SLOWEST_ITERATION_FACTOR = 2
"""An iteration may take this many times as long as the trial's slowest recent one."""


class StopRequest:
    def __init__(self) -> None:
        self._made_at = clock.now()
        self._evaluating: set[str] = set()
        """The channels on which an evaluation has been seen since the request."""

    def is_worth_waiting_for(self, state: TrialState) -> bool:
        """Whether to go on waiting for the trial. This also ends an evaluation that is overdue."""
        if state.channel is None:
            return False
        waited = clock.now() - self._made_at
        if activity_channel.is_optional(state.channel):
            self._evaluating.add(state.channel)
            if waited > EVALUATION_SECONDS:
                activity_channel.abandon_optional(state.channel)
        if not state.has_reported:
            # A first iteration may take any time. Only one that is evaluating is known to be
            # nearly done, and to have learned something.
            return state.channel in self._evaluating and waited < MIN_WAIT_SECONDS
        assert state.iteration_began is not None
        last = state.tune_trial.last_result.get("time_this_iter_s", 0.0)
        allowed = SLOWEST_ITERATION_FACTOR * max(state.iteration_seconds, default=last)
        return waited < MIN_WAIT_SECONDS or clock.now() < state.iteration_began + allowed
