"""Keeps a trial's remote runners alive: it starts them, replaces those that fail, and ends them."""

import logging
from collections.abc import Callable
from typing import Any

import ray

from harness import activity, clock
from harness.errors import TrialError
from harness.processes import last_words
from harness.runners import deaths

START_SECONDS = 60
"""How long to wait for a new runner when there is no other. Its node may be gone for good."""
DEATHS = (
    ray.exceptions.RayActorError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.ObjectLostError,
)
_CLOSE_SECONDS = 4
_ONLY_SOME_WORK = (
    "\nNot every runner has failed. If only so many copies can run at once, as with a fixed port "
    "or a licence, set resources.env_runners."
)
_log = logging.getLogger(__name__)


class RunnerPool:
    def __init__(
        self,
        count: int,
        start: Callable[[int], Any],
        end: Callable[[Any], None],
        count_fault: Callable[[str], None],
    ) -> None:
        """`start` makes the actor of the runner with that index, from 1 up."""
        self._start, self._end, self._count_fault = start, end, count_fault
        self.live = {index: start(index) for index in range(1, count + 1)}
        if pings := [runner.ping.remote() for runner in self.live.values()]:
            # Their start should not count towards sample_timeout_s.
            ray.wait(pings, num_returns=len(pings), timeout=START_SECONDS)
        self._starting: dict[int, tuple[Any, Any]] = {}
        self.failures = self._failures_at_last_fault = 0
        """Of single runners. Runners that fail together count as one fault."""
        self._unconfirmed: set[Any] = set()
        """The runners that have not answered since the last fault, which may have hit them too."""
        self._never_answered, self._never_failed = set(self.live), set(self.live)

    def note_answer(self, index: int, runner: Any, failures_when_asked: int) -> None:
        self._never_answered.discard(index)
        if failures_when_asked >= self._failures_at_last_fault:
            self._unconfirmed.discard(runner)

    def note_failure(self, index: int, runner: Any, cause: str, *, is_usable: bool) -> None:
        # Any other request fails too when its runner is lost, which is already counted.
        if self.live.get(index) is runner:
            self._never_failed.discard(index)
            if index in self._never_answered and self._never_failed:
                cause += _ONLY_SOME_WORK
            self._count_failure(cause, runner)
            if not is_usable:
                self._replace(index, self.live.pop(index))

    def add_started(self) -> None:
        """Wait for a replacement only if no other runner is left."""
        while self._starting:
            timeout = 0 if self.live else max(0, self._replacement_deadline - clock.now())
            pings = {ping: index for index, (_, ping) in self._starting.items()}
            with activity.doing(lambda: "waiting for a new runner to start"):
                ready, _ = ray.wait(list(pings), timeout=timeout)
            if not ready:
                return
            index = pings[ready[0]]
            runner, ping = self._starting.pop(index)
            try:
                ray.get(ping)
                self.live[index] = runner
            except DEATHS as error:
                if "its node has died" in str(error):
                    self._unconfirmed.add(runner)  # Ray sent it to the machine that was lost.
                self._count_failure(died(runner, error), runner)
                self._replace(index, runner)

    def close(self) -> None:
        """Close the environments, and end the runners, even those that hang."""
        deadline = clock.now() + _CLOSE_SECONDS
        # Ray reports a cancelled call as that even if the runner died in it. A ping tells.
        calls = {runner.ping.remote(): (runner, False) for runner in self.live.values()}
        errors: list[BaseException] = []
        try:
            while done := ray.wait(list(calls), timeout=max(0, deadline - clock.now()))[0]:
                runner, is_closing = calls.pop(done[0])
                try:
                    ray.get(done[0])
                    if not is_closing:
                        calls[runner.close_envs.remote()] = runner, True
                except ray.exceptions.RayTaskError as error:
                    errors.append(error.cause)
                except DEATHS as error:
                    cause = died(runner, error)
                    if not is_closing:
                        _log.warning("In a batch that was not needed: %s", cause)
                    elif last_words.blames_code(cause):
                        errors.append(TrialError(cause))
            if errors:
                raise errors[0]
        finally:
            for runner in self._all():
                self._end(runner)
            self.live, self._starting = {}, {}

    def _all(self) -> set[Any]:
        return {*self.live.values(), *(runner for runner, _ in self._starting.values())}

    def _count_failure(self, cause: str, runner: Any) -> None:
        """A lost machine is one fault, though its runners are found to have failed one by one."""
        self.failures += 1
        if runner in self._unconfirmed:
            self._unconfirmed.remove(runner)
            return
        self._unconfirmed = self._all() - {runner}
        self._failures_at_last_fault = self.failures
        self._count_fault(cause)

    def _replace(self, index: int, old: Any) -> None:
        self._end(old)
        runner = self._start(index)
        self._starting[index] = runner, runner.ping.remote()
        self._replacement_deadline = clock.now() + START_SECONDS


def died(runner: Any, error: Exception) -> str:
    return f"An environment runner's process {deaths.explain(runner, error)}"
