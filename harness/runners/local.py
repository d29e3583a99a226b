"""Where the trainer gets its samples, and how many faults it survives in getting them."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from harness.envs.vector.episode_stats import Episode
from harness.errors import TrialError
from harness.plan.trial import TrialSpec
from harness.runners.worker import (
    Evaluation,
    PolicyWeights,
    RolloutResult,
    RolloutWorker,
    SamplingFault,
)

FAULT_WINDOW = 20
"""The number of iterations within which `recovery.restarts` faults are survived."""
T = TypeVar("T")


class Runners:
    """A rollout worker in the trainer's own process. The subclass RemoteRunners adds others."""

    def __init__(self, spec: TrialSpec, local_worker: RolloutWorker) -> None:
        self.spec, self.local_worker = spec, local_worker
        self._batches = self._failures = 0
        self._is_final = False
        self._fault_batches: list[int] = []
        self._unreported_faults: list[str] = []
        local_worker.seed_global_generators()

    def sample(self, weights: PolicyWeights, *, is_final: bool = False) -> RolloutResult:
        """One train batch. After one that `is_final`, none is expected."""
        self._batches, self._is_final = self._batches + 1, is_final
        parts = self._sample_parts(weights)
        for part in parts:
            if part.stage != weights.stage:  # It has come late.
                part.episode_stats.mark_outdated()
                part.callback_metrics.clear()
        return RolloutResult.merge(parts)

    def evaluate(self, request: Evaluation, weights: PolicyWeights) -> list[Episode] | None:
        return self._with_retries(partial(self.local_worker.evaluate, request, weights))

    def drain_status(self) -> dict[str, Any]:
        """For an iteration's result: the runners, any warnings, and the new faults."""
        faults, self._unreported_faults = self._unreported_faults, []
        status: dict[str, Any] = {"live_runners": 0, "warnings": []}
        return status | ({"faults": len(faults), "fault": faults[-1]} if faults else {})

    def close(self) -> None:
        self.local_worker.close()

    def _sample_parts(self, weights: PolicyWeights) -> list[RolloutResult]:
        return [self._sample_locally(self.spec.experiment.batch_size, weights)]

    def _sample_locally(self, steps: int, weights: PolicyWeights) -> RolloutResult:
        def sample() -> RolloutResult:
            return self.local_worker.sample(steps, weights, self._failures, self._is_last_batch())

        # RLlib's sampler cannot go on after an exception, and here it has no process to replace.
        return self._with_retries(sample) if self.spec.plan.sampler == "columnar" else sample()

    def _is_last_batch(self) -> bool:
        """Whether the environments are closed after this batch."""
        spec, iteration = self.spec, self.spec.first_iteration + self._batches
        periods = [spec.plan.finish_episodes_every]
        if spec.experiment.env.one_per_process and not spec.plan.env_runners:
            periods.append(spec.experiment.evaluation.every)
        return any(period and iteration % period == 0 for period in periods)

    def _with_retries(self, work: Callable[[], T]) -> T:
        while True:
            try:
                return work()
            except SamplingFault as fault:
                self._failures += 1
                self._count_fault(str(fault))

    def _count_fault(self, cause: str) -> None:
        """Raises TrialError if it is one too many."""
        self._fault_batches.append(self._batches)
        allowed = self.spec.experiment.recovery.restarts
        if sum(batch > self._batches - FAULT_WINDOW for batch in self._fault_batches) > allowed:
            limit = f"{allowed} restarts within {FAULT_WINDOW} iterations (recovery.restarts)"
            raise TrialError(f"Gave up after {limit}.\n{cause}" if allowed else cause) from None
        self._unreported_faults.append(cause)
