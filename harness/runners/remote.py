"""Asks a trial's remote runners for a batch, waits for it, and replaces the runners that fail."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ray

from harness import activity, clock
from harness.errors import TrialError
from harness.plan.trial import TrialSpec
from harness.processes import last_words
from harness.runners import LIGHT_RUNTIME, activity_channel, deaths
from harness.runners.local import Runners
from harness.runners.worker import PolicyWeights, RolloutResult, RolloutWorker, SamplingFault
from harness.selfplay.opponents import FrozenWeights

START_SECONDS = 60
"""How long to wait for a new runner when there is no other. Its node may be gone for good."""
_DEATHS = (
    ray.exceptions.RayActorError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.ObjectLostError,
)
_log = logging.getLogger(__name__)

WorkerFactory = Callable[[TrialSpec, int], RolloutWorker]


class RunnerCalls:
    """What the trainer calls on a runner's actor, whether that is ours or RLlib's."""

    rollout_worker: RolloutWorker

    def sample_rollouts(self, *arguments: Any) -> RolloutResult:
        return self.rollout_worker.sample(*arguments)

    def close_envs(self) -> None:
        self.rollout_worker.close()


class Runner(RunnerCalls):
    def __init__(self, build_worker: WorkerFactory, spec: TrialSpec, index: int) -> None:
        join_trial(spec, index)
        self.rollout_worker = build_worker(spec, index)

    def ping(self) -> None:
        """Answers once the runner has started, as RLlib's runners do."""


def join_trial(spec: TrialSpec, index: int) -> None:
    """Set up a runner's process. Call it before CUDA starts."""
    activity_channel.post_to(spec.channel, index)
    # Ray hides every GPU from a process that has no share of one. With a share, RLlib would move
    # its runner's own models there, and leave nothing to fall back on.
    if spec.visible_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = spec.visible_gpus


def start_runner(build_worker: WorkerFactory, spec: TrialSpec, index: int) -> Any:
    """A new actor, on the core that the trial has reserved for it."""
    bundle = index if ray.util.get_current_placement_group() else -1
    options: dict[str, Any] = {"placement_group_bundle_index": bundle}
    if LIGHT_RUNTIME in os.environ and not spec.paths.runners_need_framework:
        options["runtime_env"] = json.loads(os.environ[LIGHT_RUNTIME])
    actor: Any = ray.remote(Runner).options(num_cpus=1, **options)
    return actor.remote(build_worker, spec, index)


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


class RemoteRunners(Runners):
    def __init__(
        self, spec: TrialSpec, local_worker: RolloutWorker, start: Callable[[int], Any]
    ) -> None:
        """`start` makes the actor of the runner with that index, from 1 up."""
        super().__init__(spec, local_worker)
        self._start = start
        self._live = {index: start(index) for index in range(1, spec.plan.env_runners + 1)}
        if pings := [runner.ping.remote() for runner in self._live.values()]:
            # Their start should not count towards sample_timeout_s.
            ray.wait(pings, num_returns=len(pings), timeout=START_SECONDS)
        self._starting: dict[int, tuple[Any, Any]] = {}
        self._next_batch: list[_Request] = []
        self._unconfirmed: set[Any] = set()
        """The runners that have not answered since the last fault, which may have hit them too."""
        self._failures_at_last_fault = 0
        self._pool: dict[str, _StoredSnapshot] = {}

    @property
    def remote_count(self) -> int:
        return len(self._live)

    def close(self) -> None:
        """Close the environments, and end the runners, even those that hang."""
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
            for runner in self._all():
                self._end(runner)
            self._live, self._starting = {}, {}

    def _all(self) -> set[Any]:
        return {*self._live.values(), *(runner for runner, _ in self._starting.values())}

    def _end(self, runner: Any) -> None:
        ray.kill(runner)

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
        self._unconfirmed = self._all() - {runner}
        self._failures_at_last_fault = self._failures
        self._count_fault(cause)

    def _replace(self, index: int, old: Any) -> None:
        self._end(old)
        runner = self._start(index)
        self._starting[index] = runner, runner.ping.remote()
        self._replacement_deadline = clock.now() + START_SECONDS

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


def _died(runner: Any, error: Exception) -> str:
    return f"An environment runner's process {deaths.explain(runner, error)}"
