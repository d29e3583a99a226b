"""A remote runner's process: how it is started, and what the trainer calls on it."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray

from harness import activity
from harness.envs.vector.episode_stats import Episode
from harness.plan.trial import TrialSpec
from harness.processes.memory import reuse_freed_memory
from harness.runners import LIGHT_RUNTIME, activity_channel
from harness.runners.worker import RolloutResult, RolloutWorker

WorkerFactory = Callable[[TrialSpec, int], RolloutWorker]


class RunnerCalls:
    """Of our actor, and of RLlib's. Nobody reads the answer to a call that was cancelled."""

    rollout_worker: RolloutWorker

    def sample_rollouts(self, *arguments: Any) -> RolloutResult | None:
        with suppress(activity.Cancelled):
            return self.rollout_worker.sample(*arguments)
        return None

    def sample_ahead(self, steps: int) -> None:
        with suppress(activity.Cancelled):
            self.rollout_worker.sample_ahead(steps)

    def play_episodes(self, *arguments: Any) -> list[Episode] | None:
        with suppress(activity.Cancelled):
            return self.rollout_worker.evaluate(*arguments)
        return None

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
    if index:
        reuse_freed_memory()
        activity.is_cancelled = ray.get_runtime_context().is_canceled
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
    actor: Any = ray.remote(Runner).options(num_cpus=spec.plan.runner_cpus, **options)
    return actor.remote(build_worker, spec, index)
