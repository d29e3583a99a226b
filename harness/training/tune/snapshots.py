"""Each running trial as it was after its last iteration, kept in the driver.

So a stop needs nothing from a process that hangs or has died.
"""

from typing import Any

import ray

from harness.errors import TrialError
from harness.runs.checkpoint import Snapshot


class LatestSnapshots:
    def __init__(self) -> None:
        self._fetched: dict[str, Snapshot] = {}
        self._requested: dict[str, Any] = {}

    def names(self) -> list[str]:
        return sorted(self._fetched.keys() | self._requested.keys())

    def expect(self, name: str, request: Any) -> None:
        """The trial answers before it starts its next iteration, which need not wait for us."""
        self._requested[name] = request

    def answered(self) -> list[str]:
        ready, _ = ray.wait(
            list(self._requested.values()), num_returns=len(self._requested), timeout=0
        )
        return [name for name, request in self._requested.items() if request in ready]

    def get(self, name: str) -> Snapshot | None:
        if name in self._requested:
            try:
                self._fetched[name] = ray.get(self._requested[name])
            except ray.exceptions.RayTaskError as error:
                del self._requested[name]
                raise TrialError(f"The trial's weights cannot be read: {error.cause}") from None
            except ray.exceptions.RayError:
                pass  # Its process has died, which Tune finds out for itself.
            del self._requested[name]  # Not before: a second Ctrl-C may interrupt the wait.
        return self._fetched.get(name)

    def forget(self, name: str) -> None:
        self._fetched.pop(name, None)
        self._requested.pop(name, None)
