"""How long a run that was told to stop waits for the iterations that are under way."""

from harness import clock
from harness.backends.rllib import activity_channel

EVALUATION_SECONDS = 5
"""After which an evaluation is given up, and its iteration is reported without it."""
SHORTEST_WAIT = 15
PACE_FACTOR = 2


class StopRequest:
    def __init__(self) -> None:
        self._made = clock.now()
        self._evaluating: set[str] = set()

    def is_worth_waiting_for(self, channel: str, began: float, pace: float | None) -> bool:
        """For an iteration that began then. `pace` is the trial's slowest recent one, if any."""
        waited = clock.now() - self._made
        if activity_channel.is_optional(channel):
            self._evaluating.add(channel)
            if waited > EVALUATION_SECONDS:
                activity_channel.abandon_optional(channel)
        if pace is None:
            # A first iteration may take any time, and has learned only once it evaluates.
            return channel in self._evaluating and waited < SHORTEST_WAIT
        return waited < SHORTEST_WAIT or clock.now() < began + PACE_FACTOR * pace
