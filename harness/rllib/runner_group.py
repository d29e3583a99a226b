"""Asks a trial's remote runners for a batch, waits for it, and replaces the runners that fail.

RLlib's EnvRunnerGroup makes the runners. Its own way of replacing one is not used: it would retry
an environment that always fails for ever. It has no public method to list, add or end a runner.
"""

import logging
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ray

from harness import activity, clock
from harness.errors import TrialError
from harness.plan.trial import TrialSpec
from harness.processes import last_words
from harness.runners import deaths
from harness.runners.local import Runners
from harness.runners.worker import PolicyWeights, RolloutResult, SamplingFault
from harness.selfplay.opponents import FrozenWeights

REPLACEMENT_SECONDS = 60
"""How long to wait for a new runner when there is no other. Its node may be gone for good."""
_log = logging.getLogger(__name__)


class _Request(NamedTuple):
    worker_index: int
    runner: Any
    steps: int
    future: Any
    failures: int
    """How many failures there had been when it was made."""


@dataclass(frozen=True)
class _StoredSnapshot:
    """A snapshot in Ray's object store. Requests carry only the reference."""

    reference: Any

    def __call__(self) -> FrozenWeights:
        frozen: FrozenWeights = ray.get(self.reference)
        return frozen


class RunnerGroup(Runners):
    def __init__(self, spec: TrialSpec, group: Any) -> None:
        """`group` is RLlib's EnvRunnerGroup."""
        super().__init__(spec, group.local_env_runner.rollout_worker)
        self._group = group
        self._live: dict[int, Any] = dict(enumerate(group._worker_manager.actors().values(), 1))
        self._starting: dict[int, tuple[Any, Any]] = {}
        self._next_batch: list[_Request] = []
        self._unconfirmed: set[Any] = set()
        """The runners that have not answered since the last fault, which may have hit them too."""
        self._failures_at_last_fault = 0
        self._callback_metrics: list[Any] = []
        self._pool: dict[str, _StoredSnapshot] = {}

    @property
    def remote_count(self) -> int:
        return len(self._live)

    def sample(self, weights: PolicyWeights) -> RolloutResult:
        result = super().sample(weights)
        self._callback_metrics = result.callback_metrics
        return result

    def drain_callback_metrics(self) -> list[Any]:
        """What the user's callbacks logged on the runners during the last batch."""
        logged, self._callback_metrics = self._callback_metrics, []
        return logged

    def close(self) -> None:
        """Close the environments and end the runners. RLlib would wait for one that hangs."""
        super().close()
        closing = {runner.close_envs.remote(): runner for runner in self._live.values()}
        try:
            for call in ray.wait(list(closing), num_returns=len(closing), timeout=4)[0]:
                try:
                    ray.get(call)
                except ray.exceptions.RayTaskError as error:
                    raise error.cause from None
                except _DEATHS as error:
                    cause = _died(closing[call], error)
                    if self._died_sampling_ahead(closing[call]):
                        _log.warning("In a batch that was not needed: %s", cause)
                    elif last_words.blames_code(cause):
                        raise TrialError(cause) from None
        finally:
            self._group._worker_manager.clear()

    def _died_sampling_ahead(self, runner: Any) -> bool:
        """Call it on a dead runner, whose requests have all ended."""
        try:
            ray.get([each.future for each in self._next_batch if each.runner is runner], timeout=1)
        except ray.exceptions.RayError as error:
            return isinstance(error, _DEATHS)
        return False

    def _sample_parts(self, weights: PolicyWeights) -> list[RolloutResult]:
        """For APPO, the runners go on to the next batch while this one is learned from."""
        experiment = self.spec.experiment
        missing, parts = experiment.batch_size, list[RolloutResult]()
        while missing:
            requests, self._next_batch = self._next_batch, []
            if not requests or parts:
                requests, self._next_batch = self._request(missing, weights, 0), requests
            if not requests:
                return [*parts, self._sample_locally(missing, weights)]
            if experiment.algorithm == "APPO" and not self._next_batch and not parts:
                self._next_batch = self._request(experiment.batch_size, weights, 1)
            limit = experiment.rllib.env_runners.sample_timeout_s
            deadline = limit and clock.now() + limit
            results = [self._result_of(request, deadline) for request in requests]
            parts += filter(None, results)
            missing = sum(r.steps for r, got in zip(requests, results, strict=True) if not got)
        return parts

    def _request(self, steps: int, weights: PolicyWeights, ahead: int) -> list[_Request]:
        self._add_started_runners()
        if not self._live:
            return []
        if matchmaking := weights.matchmaking:
            self._pool = {
                name: self._pool.get(name) or _StoredSnapshot(ray.put(fetch()))
                for name, fetch in matchmaking.pool.items()
            }
            weights = replace(weights, matchmaking=replace(matchmaking, pool=self._pool))
        arguments = ray.put(weights), self._failures, self._is_last_batch(ahead)
        shares = self.spec.plan.shares(steps, len(self._live))
        return [
            _Request(index, runner, n, runner.sample_rollouts.remote(n, *arguments), self._failures)
            for (index, runner), n in zip(sorted(self._live.items()), shares, strict=True)
            if n
        ]

    def _result_of(self, request: _Request, deadline: float | None) -> RolloutResult | None:
        """None if the runner failed."""
        self._wait_for(request, deadline)
        try:
            result: RolloutResult = ray.get(request.future)
            if request.failures >= self._failures_at_last_fault:
                self._unconfirmed.discard(request.runner)
            return result
        except ray.exceptions.RayTaskError as error:
            if not isinstance(error.cause, SamplingFault):
                raise TrialError(str(error.cause)) from None
            cause, is_usable = str(error.cause), self.spec.plan.sampler == "columnar"
        except _DEATHS as error:
            cause, is_usable = _died(request.runner, error), False
        # A request for the next batch fails too when its runner is lost, which is already counted.
        if self._live.get(request.worker_index) is request.runner:
            self._count_failure(cause, request.runner)
            if not is_usable:
                self._replace(request.worker_index, self._live.pop(request.worker_index))
        return None

    def _wait_for(self, request: _Request, deadline: float | None) -> None:
        """Wait a second at a time, as Ray's own timeout would count time spent suspended."""
        with activity.doing(lambda: f"waiting for runner {request.worker_index}"):
            while not ray.wait([request.future], timeout=1 if deadline else None)[0]:
                if deadline and clock.now() > deadline:
                    limit = self.spec.experiment.rllib.env_runners.sample_timeout_s
                    raise TrialError(
                        f"A runner took over {limit:g} s, the limit in "
                        "rllib.env_runners.sample_timeout_s."
                    )

    def _count_failure(self, cause: str, runner: Any) -> None:
        """A lost machine is one fault, though its runners are found to have failed one by one."""
        self._failures += 1
        if runner in self._unconfirmed:
            self._unconfirmed.remove(runner)
            return
        starting = (each for each, _ in self._starting.values())
        self._unconfirmed = {*self._live.values(), *starting} - {runner}
        self._failures_at_last_fault = self._failures
        self._count_fault(cause)

    def _replace(self, index: int, old: Any) -> None:
        ray.kill(old)
        group = self._group
        for number, runner in list(group._worker_manager.actors().items()):
            if runner is old:  # A callback's foreach_env_runner would fail on it.
                group._worker_manager.remove_actor(number)
        runner = group._make_worker(
            env_creator=group._env_creator,
            validate_env=None,
            worker_index=index,
            num_workers=self.spec.plan.env_runners,
            recreated_worker=True,
            config=group._remote_config_obj_ref,
        )
        group._worker_manager.add_actors([runner])
        self._starting[index] = runner, runner.ping.remote()
        self._replacement_deadline = clock.now() + REPLACEMENT_SECONDS

    def _add_started_runners(self) -> None:
        """Wait for a replacement only if no other runner is left."""
        while self._starting:
            timeout = 0 if self._live else max(0, self._replacement_deadline - clock.now())
            pings = {ping: index for index, (_, ping) in self._starting.items()}
            with activity.doing(lambda: "waiting for a new runner to start"):
                ready, _ = ray.wait(list(pings), timeout=timeout)
            if not ready:
                return
            index = pings[ready[0]]
            runner, ping = self._starting.pop(index)
            try:
                ray.get(ping)
                self._live[index] = runner
            except _DEATHS as error:
                if "its node has died" in str(error):
                    self._unconfirmed.add(runner)  # Ray sent it to the machine that was lost.
                self._count_failure(_died(runner, error), runner)
                self._replace(index, runner)


_DEATHS = (
    ray.exceptions.RayActorError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.ObjectLostError,
)


def _died(runner: Any, error: Exception) -> str:
    return f"An environment runner's process {deaths.explain(runner, error)}"
