"""One trial, as Tune runs it in a worker process. It writes nothing to the run directory."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from ray import tune
from ray.tune.result import AUTO_RESULT_KEYS

from harness import activity, backends, clock, usercode
from harness.backends import Algorithm
from harness.cluster import ray_patches
from harness.errors import TrialError, explain, is_sigterm
from harness.hardware.cpu import CpuMonitor
from harness.hardware.nvml import GpuMonitor
from harness.learning.metric_limit import MetricLimit
from harness.plan.trial import TrialSpec
from harness.processes.memory import reuse_freed_memory
from harness.runners import activity_channel
from harness.runs.checkpoint import POOL_PART, Snapshot
from harness.runs.result import Result

_TUNE_RESULT_KEYS = {*AUTO_RESULT_KEYS, "config", "training_iteration", "trial_id"}
_GPU_IS_FULL = ["CUDA out of memory", "CUDA error: out of memory", "CUDA_ERROR_OUT_OF_MEMORY"]
_GPU_IS_FULL += ["_STATUS_ALLOC_FAILED", "OOM when allocating", "Dst tensor is not initialized"]
_GPU_IS_FULL += ["failed to allocate memory"]
_HOST_IS_FULL = ["by allocator cpu", "by allocator mklcpu", "task:0/device:CPU:0}}"]
"""Signs that the error is about the host's memory, for which TensorFlow uses the same words."""


class Trainable(tune.Trainable):
    resources_for: ClassVar[Callable[[str], Any]]
    """Set in the driver. `tune.with_resources` would pickle the function, and with it the run."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        return cls.resources_for(config["trial"]["id"])

    def configure(self, spec: TrialSpec, start: Snapshot | None, config: dict[str, Any]) -> None:
        """Give the trial its settings and weights, as Tune's config holds only the searched values.

        The driver calls this once, before the first step.
        """
        usercode.unblock_signals()
        reuse_freed_memory()
        self._spec, self._start, self.config = spec, start, config
        self._sent: set[tuple[str, str]] = set()
        activity_channel.post_to(spec.channel, 0)

    @cached_property
    def _algorithm(self) -> Algorithm:
        """Built on first use: Ray reduces an exception in a constructor to "the actor died"."""
        start, self._start = self._start, None
        self._gpu_monitor = GpuMonitor() if self._spec.plan.gpus else None
        self._seconds = start.metadata.get("seconds", 0.0) if start else 0.0
        self._last_taken, self._metric_limit = 0.0, MetricLimit(self._spec.experiment)
        ray_patches.set_progress(self, start.iteration if start else 0, self._seconds)
        algorithm = backends.build(replace(self._spec, first_iteration=self.iteration))
        if start:
            algorithm.load_snapshot(start)
        if self._gpu_monitor:
            self._gpu_monitor.drain()
        self._cpu_monitor = CpuMonitor()
        return algorithm

    def step(self) -> dict[str, Any]:
        try:
            with activity.doing(lambda: "building its models and starting its runners"):
                algorithm = self._algorithm
            started = clock.now()
            reported = algorithm.train()
        except (Exception, SystemExit) as error:
            if is_sigterm(error):
                raise
            logging.getLogger(__name__).exception("The trial failed")
            raise TrialError(failure(error, self._spec)) from None
        taken = clock.now() - started
        self._seconds += taken
        result = Result.of({k: v for k, v in reported.items() if k not in _TUNE_RESULT_KEYS})
        self._metric_limit.apply(result)
        result.seconds["total"], stop = self._seconds, self._spec.experiment.stop
        result.cpu = self._cpu_monitor.drain()
        if self._gpu_monitor:
            result.gpu = self._gpu_monitor.drain()
        # The first iteration's update may include compiling, which the next one's will not.
        expected = min(taken, self._last_taken or result.seconds["sampling"])
        self._last_taken = taken
        if stop.time and self._seconds + expected > stop.time:
            result.reached = result.reached | {"time": stop.time}
        share = stop.share_done(result.iterations, result.env_steps, result.seconds["total"])
        result.progress = 1.0 if result.reached else share
        result.done = result.progress >= 1 or bool(reported.get("done"))  # By a callback.
        return result.row() | {"timesteps_total": result.env_steps}  # TensorBoard's axis.

    def snapshot(self) -> Snapshot:
        """The self-play opponents that the last one had are None, as they never change."""
        snapshot = self._algorithm.snapshot()
        snapshot.metadata["seconds"] = self._seconds
        policies: dict[str, dict[str, Any]] = snapshot.policies
        pool = {(name, p) for name in policies for p in policies[name] if p.startswith(POOL_PART)}
        for name, part in pool & self._sent:
            policies[name][part] = None
        self._sent = pool
        return snapshot

    def cleanup(self) -> None:
        if algorithm := self.__dict__.pop("_algorithm", None):
            algorithm.stop()
            if self._gpu_monitor:
                self._gpu_monitor.close()


def failure(error: BaseException, spec: TrialSpec) -> str:
    text = explain(error)
    message = f"{error} {text}"
    is_full = any(sign in message for sign in _GPU_IS_FULL)
    if not (spec.plan.gpus and is_full) or any(sign in message for sign in _HOST_IS_FULL):
        return text
    fix = (
        "lower training.minibatch_size, or raise training.num_minibatches; or lower "
        f"training.train_batch_size from {spec.experiment.batch_size}, as the whole batch is kept "
        "on the GPU"
    )
    if spec.plan.gpu_memory:
        fix += (
            f"; or raise resources.gpus_per_trial from {spec.plan.gpus:g}, which allows "
            f"{spec.plan.gpu_memory / 2**30:.1f} GiB"
        )
    return f"The GPU ran out of memory.\n  Fix: {fix}.\n{text[:600]}"
