"""Asks a trial's runners for a batch, and waits for it."""

from typing import Any

import ray

from harness.backends.protocol import Job
from harness.backends.runner import Fragment, Knowledge
from harness.errors import TrialError


class Fleet:
    def __init__(self, job: Job, group: Any) -> None:
        """`group` is RLlib's EnvRunnerGroup."""
        self._job, self._local = job, group.local_env_runner
        self._manager = group._worker_manager
        self._remote = list(self._manager.actors().values())
        self._requests: list[Any] = []

    def gather(self, knowledge: Knowledge) -> list[Fragment]:
        """One batch. For APPO the runners start on the next at once, while this one is learned."""
        if not self._remote:
            return [self._local.collect(self._job.experiment.batch_size, knowledge)]
        requests, self._requests = self._requests or self._request(knowledge), []
        if self._job.experiment.algorithm == "APPO":
            self._requests = self._request(knowledge)
        return self._wait(requests)

    def close(self) -> None:
        """Close the environments, and end the runners: RLlib would wait for one that hangs."""
        self._local.close_envs()
        if closing := [runner.close_envs.remote() for runner in self._remote]:
            ray.wait(closing, num_returns=len(closing), timeout=5)
        self._manager.clear()

    def _request(self, knowledge: Knowledge) -> list[Any]:
        shared = ray.put(knowledge)
        shares = self._job.plan.shares(self._job.experiment.batch_size)
        return [
            runner.collect.remote(steps, shared)
            for runner, steps in zip(self._remote, shares, strict=True)
        ]

    def _wait(self, requests: list[Any]) -> list[Fragment]:
        limit = self._job.experiment.rllib.env_runners.sample_timeout_s
        try:
            return list(ray.get(requests, timeout=limit))
        except ray.exceptions.GetTimeoutError:
            raise TrialError(
                f"A runner took over {limit:g} s, the limit in rllib.env_runners.sample_timeout_s."
            ) from None
        except ray.exceptions.RayTaskError as error:
            raise TrialError(str(error.cause)) from None
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            raise TrialError(
                "An environment runner's process died without an exception: a crash in native "
                f"code, os._exit(), or too little memory. Ray says: {error}"
            ) from None
