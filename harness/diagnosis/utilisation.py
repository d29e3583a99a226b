"""Where a trial's time went, and what to do about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.plan.resources import TrialPlan
from harness.wording import plural

BUSY = 0.8
METRICS = ["seconds/sampling", "seconds/learning", "seconds/environment", "seconds/runner"]
METRICS += ["cpu/utilisation", "gpu/utilisation", "gpu/memory_mib"]


@dataclass(frozen=True)
class Resources:
    """What the trial could have used."""

    plan: TrialPlan
    cores: int
    why_no_more_runners: str | None = None
    """The plan's reason, unless the user has set their number."""
    is_external: bool = False
    is_batched: bool = False
    acts_on_gpu: bool = False
    is_one_per_process: bool = False
    has_overtaken: bool = False


@dataclass(frozen=True)
class Utilisation:
    """Shares of the time spent in iterations."""

    sampling: float
    """The learner waited for a batch."""
    learning: float
    stepping: float
    """A runner was in the environment's code, as a mean over the runners."""
    runner: float
    """A runner was sampling."""
    cpu: float | None
    """The cores of the learner's machine were not idle."""
    gpu: float | None
    """A kernel ran on the GPU, if the driver reports it."""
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
        *seconds, cpu, gpu, memory = table[:, 1:] if table.shape[1] > 1 else table
        if not (total := float((spans := seconds[0] + seconds[1]).sum())):
            return None

        def busy(percent: np.ndarray) -> float | None:
            is_read = np.isfinite(percent) & (spans > 0)
            return (
                np.average(percent[is_read], weights=spans[is_read]) / 100 if any(is_read) else None
            )

        sampling, learning, stepping, runner = (min(1.0, np.nansum(s) / total) for s in seconds)
        most = max(memory[np.isfinite(memory)], default=None)
        return cls(sampling, learning, stepping, runner, busy(cpu), busy(gpu), most)

    @property
    def environment(self) -> float:
        """The part of `sampling`. Runners may also step while the learner learns."""
        return min(self.stepping, self.sampling)

    def verdict(self, resources: Resources) -> str:
        if not resources.plan.gpus:
            opening = "The learner ran on the CPU"
        elif self.gpu is None:
            opening = "The learner ran on the GPU, whose driver reports no utilisation"
        else:
            opening = f"The GPU worked {self.gpu:.0%} of the time"
        if self.cpu is not None:
            opening += f", and the cores were {self.cpu:.0%} busy"
        if self.gpu is not None and self.gpu >= BUSY:
            return f"{opening}: the GPU is kept busy."
        if self.learning >= max(self.sampling, self.runner):
            advice = "a GPU, or fewer training.num_epochs, would shorten it"
            if resources.plan.gpus:
                advice = "a larger training.minibatch_size, or a lower num_minibatches, would give"
                advice += " the GPU more at a time"
            return f"{opening}: learning takes {self.learning:.0%}; {advice}."
        if resources.is_external:
            return f"{opening}: serving and waiting for clients takes {self.sampling:.0%}."
        cause = f"sampling takes {self.runner:.0%}"
        if is_environment := self.stepping >= self.runner / 2:
            cause = f"the environment takes {self.stepping:.0%}"
        return f"{opening}: {cause}; {self._faster_sampling(resources, is_environment)}."

    def _faster_sampling(self, resources: Resources, is_environment: bool) -> str:
        plan, cores = resources.plan, resources.cores
        if resources.is_batched:
            return (
                "more worlds, with a larger training.train_batch_size, would make each call do more"
            )
        if self.cpu is not None and self.cpu >= BUSY:
            if is_environment:
                return "only more cores or a faster environment would help"
            advice = "raise resources.envs_per_runner, so that each forward pass has more rows"
            if resources.is_one_per_process:
                advice = "use more cores or a smaller model"
            is_untried = plan.gpus and not resources.acts_on_gpu
            return f"{advice}, and try resources.act_on: gpu" if is_untried else advice
        if max(1, plan.env_runners) < BUSY * cores:
            spare = f"{plural(cores - max(1, plan.env_runners), 'more core')} could sample"
            if reason := resources.why_no_more_runners:
                return f"{spare}, which the plan left out: {reason}"
            return f"{spare}: set resources.env_runners to {cores}, or auto"
        if self.runner >= BUSY:
            return "it waits for something other than this machine's cores"
        waits = f"the runners wait {1 - self.runner:.0%} of the time"
        if resources.has_overtaken:
            return f"{waits}, or one was stuck in the environment"
        if plan.env_runners and plan.sample_ahead < 1:
            return f"{waits}, which resources.sample_ahead: 1 would fill"
        return f"{waits}, as iterations are short: raise training.train_batch_size"
