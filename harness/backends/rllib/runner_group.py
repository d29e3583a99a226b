"""Asks a trial's runners for a batch, waits for it, and replaces those that fail."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import ray

from harness import activity, clock
from harness.algorithms.interfaces import TrialSpec
from harness.backends.rllib.env_runner import PolicyWeights, RolloutResult, SamplingFault
from harness.errors import TrialError

WINDOW = 20
"""The iterations within which `recovery.restarts` faults are survived."""
REPLACEMENT_SECONDS = 60
"""How long to wait for a new runner when there is no other. Its node may be gone for good."""
T = TypeVar("T")


class _Request(NamedTuple):
    place: int
    runner: Any
    steps: int
    answer: Any
    failures: int
    """How many there had been when it was made."""


class RunnerGroup:
    def __init__(self, spec: TrialSpec, group: Any) -> None:
        """`group` is RLlib's EnvRunnerGroup."""
        self._spec, self._group, self._local = spec, group, group.local_env_runner
        self._live: dict[int, Any] = dict(enumerate(group._worker_manager.actors().values(), 1))
        self._starting: dict[int, tuple[Any, Any]] = {}
        self._ahead: list[_Request] = []
        self._batches = 0
        self._faults: list[int] = []
        self._failures = 0
        """Of single runners. Those that fail together make one fault."""
        self._unconfirmed: set[Any] = set()
        """The runners that have not shown, since the last fault, that it spared them."""
        self._last_fault = 0
        """The count of failures with the first of that fault."""
        self._news: list[str] = []

    @property
    def size(self) -> int:
        return len(self._live)

    def gather(self, policy_weights: PolicyWeights) -> list[RolloutResult]:
        """One batch. For APPO the runners start on the next at once, while this one is learned."""
        self._batches += 1
        missing = self._spec.experiment.batch_size
        fragments: list[RolloutResult] = []
        while missing:
            requests, self._ahead = self._ahead, []
            if not requests or fragments:
                requests, self._ahead = self._request(missing, policy_weights, 0), requests
            if not requests:
                return [*fragments, self._collect_here(missing, policy_weights)]
            if self._spec.experiment.algorithm == "APPO" and not self._ahead and not fragments:
                self._ahead = self._request(self._spec.experiment.batch_size, policy_weights, 1)
            limit = self._spec.experiment.rllib.env_runners.sample_timeout_s
            deadline = limit and clock.now() + limit
            answers = [self._wait(request, deadline) for request in requests]
            fragments += filter(None, answers)
            missing = sum(r.steps for r, got in zip(requests, answers, strict=True) if not got)
        return fragments

    def with_retries(self, work: Callable[[], T]) -> T:
        while True:
            try:
                return work()
            except SamplingFault as fault:
                self._survive(str(fault))

    def news(self) -> list[str]:
        """The faults survived since the last call."""
        news, self._news = self._news, []
        return news

    def close(self) -> None:
        """Close the environments, and end the runners: RLlib would wait for one that hangs."""
        self._local.close_envs()
        if closing := [runner.close_envs.remote() for runner in self._live.values()]:
            ray.wait(closing, num_returns=len(closing), timeout=5)
        self._group._worker_manager.clear()

    def _collect_here(self, steps: int, policy_weights: PolicyWeights) -> RolloutResult:
        def collect() -> RolloutResult:
            return self._local.collect(
                steps, policy_weights, self._failures, self._ends_episodes(0)
            )

        # RLlib's sampler cannot go on after an exception, and this one has no process to replace.
        return self.with_retries(collect) if self._spec.plan.sampler == "columnar" else collect()

    def _ends_episodes(self, ahead: int) -> bool:
        """Whether the environments are closed after this batch, or the one so many ahead."""
        period = self._spec.plan.finish_episodes_every
        return bool(period and (self._spec.first_iteration + self._batches + ahead) % period == 0)

    def _request(self, steps: int, policy_weights: PolicyWeights, ahead: int) -> list[_Request]:
        self._welcome_replacements()
        if not self._live:
            return []
        shared, shares = ray.put(policy_weights), self._spec.plan.shares(steps, len(self._live))
        arguments = shared, self._failures, self._ends_episodes(ahead)
        return [
            _Request(index, runner, share, runner.collect.remote(share, *arguments), self._failures)
            for (index, runner), share in zip(sorted(self._live.items()), shares, strict=True)
            if share
        ]

    def _wait(self, request: _Request, deadline: float | None) -> RolloutResult | None:
        self._await(request, deadline)
        try:
            fragment: RolloutResult = ray.get(request.answer)
            if request.failures >= self._last_fault:
                self._unconfirmed.discard(request.runner)
            return fragment
        except ray.exceptions.RayTaskError as error:
            if not isinstance(error.cause, SamplingFault):
                raise TrialError(str(error.cause)) from None
            cause, is_usable = str(error.cause), self._spec.plan.sampler == "columnar"
        except _DEATHS as error:
            cause, is_usable = _died(error), False
        # A request that was made ahead fails with a runner whose loss is already counted.
        if self._live.get(request.place) is request.runner:
            self._survive(cause, request.runner)
            if not is_usable:
                self._replace(request.place, self._live.pop(request.place))
        return None

    def _await(self, request: _Request, deadline: float | None) -> None:
        """In short waits, as Ray's own limit would count the time that we are suspended."""
        with activity.doing(lambda: f"waiting for runner {request.place}"):
            while not ray.wait([request.answer], timeout=1 if deadline else None)[0]:
                if deadline and clock.now() > deadline:
                    limit = self._spec.experiment.rllib.env_runners.sample_timeout_s
                    raise TrialError(
                        f"A runner took over {limit:g} s, the limit in "
                        "rllib.env_runners.sample_timeout_s."
                    )

    def _survive(self, cause: str, runner: Any = None) -> None:
        """A lost machine takes several runners at once, though each is found out in its turn."""
        self._failures += 1
        if runner is not None and runner in self._unconfirmed:
            self._unconfirmed.remove(runner)
            return
        starting = (each for each, _ in self._starting.values())
        self._unconfirmed = {*self._live.values(), *starting} - {runner}
        self._last_fault = self._failures
        self._faults.append(self._batches)
        allowed = self._spec.experiment.recovery.restarts
        if sum(batch > self._batches - WINDOW for batch in self._faults) > allowed:
            count = (
                f"Gave up after {allowed} restarts within {WINDOW} iterations (recovery.restarts)."
            )
            raise TrialError(f"{count}\n{cause}" if allowed else cause) from None
        self._news.append(cause)

    def _replace(self, index: int, old: Any) -> None:
        ray.kill(old)
        group = self._group
        runner = group._make_worker(
            env_creator=group._env_creator,
            validate_env=None,
            worker_index=index,
            num_workers=self._spec.plan.env_runners,
            recreated_worker=True,
            config=group._remote_config_obj_ref,
        )
        group._worker_manager.add_actors([runner])
        self._starting[index] = runner, runner.ping.remote()
        self._patience = clock.now() + REPLACEMENT_SECONDS

    def _welcome_replacements(self) -> None:
        while self._starting:
            wait = 0 if self._live else max(0, self._patience - clock.now())
            pings = {ping: index for index, (_, ping) in self._starting.items()}
            with activity.doing(lambda: "waiting for a new runner to start"):
                ready, _ = ray.wait(list(pings), timeout=wait)
            if not ready:
                return
            index = pings[ready[0]]
            runner, ping = self._starting.pop(index)
            try:
                ray.get(ping)
                self._live[index] = runner
            except _DEATHS as error:
                self._survive(_died(error), runner)
                self._replace(index, runner)


_DEATHS = (
    ray.exceptions.RayActorError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.ObjectLostError,
)


def _died(error: Exception) -> str:
    return (
        "An environment runner's process died without an exception: a crash in native code, "
        f"os._exit(), too little memory, or a lost machine. Ray says: {error}"
    )
