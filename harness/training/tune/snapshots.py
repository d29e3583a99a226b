"""Fetches each trial's weights to the driver after every iteration.

A stop can then save a trial without any help from a process that hangs or has died.
"""

from collections.abc import Iterable

import ray

from harness.errors import TrialError
from harness.runs.checkpoint import Snapshot
from harness.training.tune.state import TrialState


def arrived(states: Iterable[TrialState]) -> list[TrialState]:
    """The trials whose requested snapshot can be fetched without waiting."""
    asked = {each.snapshot_request: each for each in states if each.snapshot_request is not None}
    ready, _ = ray.wait(list(asked), num_returns=len(asked), timeout=0)
    return [asked[request] for request in ready]


def latest(state: TrialState) -> Snapshot | None:
    """The trial's newest snapshot. This waits for one that has been requested."""
    if state.snapshot_request is not None:
        try:
            state.snapshot = ray.get(state.snapshot_request)
        except ray.exceptions.RayTaskError as error:
            state.snapshot_request = None
            raise TrialError(f"The trial's weights cannot be read: {error.cause}") from None
        except ray.exceptions.RayError:
            pass  # The trial's process has died, which Tune finds out for itself.
        # The request is cleared only now, as a second Ctrl-C may interrupt the wait.
        state.snapshot_request = None
    return state.snapshot
