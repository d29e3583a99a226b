"""Where a trial's time went, and what to do about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.plan.resources import MAX_RUNNERS, MIN_FRAGMENT_LENGTH

BUSY = 0.6
METRICS = ["seconds/sampling", "seconds/learning", "seconds/environment"]
METRICS += ["gpu/utilisation", "gpu/memory_mib"]


@dataclass(frozen=True)
class Resources:
    """What the trial could have used."""

    env_runners: int
    cores: int
    batch_size: int
    has_gpu: bool
    is_external: bool = False
    is_batched: bool = False
    acts_on_gpu: bool = False


@dataclass(frozen=True)
class Utilisation:
    """Shares of the time spent in iterations. `environment` is a part of `sampling`."""

    sampling: float
    learning: float
    environment: float
    gpu: float | None
    """The share of the time in which a kernel ran on the GPU, if the driver reports it."""
    gpu_memory_mib: float | None

    @classmethod
    def of(cls, rows: list[dict[str, Any]]) -> "Utilisation | None":
        keys = (name.split("/") for name in METRICS)
        return cls.of_columns([[row.get(a, {}).get(b, np.nan) for row in rows] for a, b in keys])

    @classmethod
    def of_columns(cls, metrics: Sequence[Any]) -> "Utilisation | None":
        """From each of METRICS in each iteration, with NaN where it is unknown."""
        table = np.array(metrics, float)
        # Leave out the first iteration, which opens the environments and compiles.
        sampling, learning, environment, gpu, memory = table[:, 1:] if table.shape[1] > 1 else table
        if not (total := float((spans := sampling + learning).sum())):
            return None
        share, is_read = float(sampling.sum()) / total, np.isfinite(gpu)
        # APPO's runners step while the learner learns, and only the wait counts as sampling.
        stepping = float(np.minimum(environment, sampling).sum()) / total
        busy = (
            float(np.average(gpu[is_read], weights=spans[is_read])) / 100 if is_read.any() else None
        )
        return cls(share, 1 - share, stepping, busy, max(memory[np.isfinite(memory)], default=None))

    def verdict(self, resources: Resources) -> str:
        if not resources.has_gpu:
            opening = "The learner ran on the CPU"
        elif self.gpu is None:
            opening = "The learner ran on the GPU, whose driver reports no utilisation"
        else:
            opening = f"The GPU worked {self.gpu:.0%} of the time"
        if self.gpu is not None and self.gpu >= BUSY:
            return f"{opening}: it is kept busy."
        if self.learning >= self.sampling:
            advice = "a GPU, or fewer training.num_epochs, would shorten it"
            if resources.has_gpu:
                advice = "a larger training.minibatch_size, or a lower num_minibatches, would give"
                advice += " the GPU more at a time"
            return f"{opening}: learning takes {self.learning:.0%}; {advice}."
        if resources.is_external:
            return f"{opening}: serving and waiting for clients takes {self.sampling:.0%}."
        cause = f"sampling takes {self.sampling:.0%}"
        if is_environment := self.environment >= self.sampling / 2:
            cause = f"the environment's step() takes {self.environment:.0%}"
        return f"{opening}: {cause}; {_faster_sampling(resources, is_environment)}."


def _faster_sampling(resources: Resources, is_environment: bool) -> str:
    if resources.is_batched:
        return "more worlds, with a larger training.train_batch_size, would make each call do more"
    runners = min(resources.cores - 1, resources.batch_size, 4 * MAX_RUNNERS)
    if runners > max(1, resources.env_runners):
        idle, steps = runners - resources.env_runners, resources.batch_size // runners
        cost = (
            f" (each would take {steps} steps an iteration)" if steps < MIN_FRAGMENT_LENGTH else ""
        )
        return f"{idle} idle cores could run it: set resources.env_runners to {runners}{cost}"
    if not resources.has_gpu:
        return "no core is idle, so only more cores or a faster environment would help"
    if is_environment:
        return "no core is idle, so the GPU needs more cores beside it, or a batched environment"
    advice = "raise resources.envs_per_runner, so that each forward pass has more rows"
    also = "" if resources.acts_on_gpu else ", and try resources.act_on: gpu"
    return f"no core is idle: {advice}{also}"
