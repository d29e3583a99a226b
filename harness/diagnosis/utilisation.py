"""Where a trial's time went, and what to do about it."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from harness.plan.resources import MAX_RUNNERS, MIN_FRAGMENT_LENGTH

BUSY = 0.6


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
        # The first iteration opens the environments and compiles.
        rows = rows[1:] or rows
        seconds = [row["seconds"] for row in rows]
        spans = [each["sampling"] + each["learning"] for each in seconds]
        if not (total := sum(spans)):
            return None
        sampling = sum(each["sampling"] for each in seconds) / total
        # APPO's runners step while the learner learns, and only the wait counts as sampling.
        environment = sum(min(each["environment"], each["sampling"]) for each in seconds) / total
        readings = [row.get("gpu", {}) for row in rows]
        timed = [
            (r["utilisation"], s)
            for r, s in zip(readings, spans, strict=True)
            if "utilisation" in r
        ]
        busy = fmean(*zip(*timed, strict=True)) / 100 if timed else None
        memory = max((r["memory_mib"] for r in readings if "memory_mib" in r), default=None)
        return cls(sampling, 1 - sampling, environment, busy, memory)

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
                advice = (
                    "a larger training.minibatch_size, or a lower num_minibatches, would give the "
                    "GPU more at a time"
                )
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
    if advice := _more_runners(resources):
        return advice
    if not resources.has_gpu:
        return "no core is idle, so only more cores or a faster environment would help"
    if is_environment:
        return "no core is idle, so the GPU needs more cores beside it, or a batched environment"
    advice = "raise resources.envs_per_runner, so that each forward pass has more rows"
    return f"no core is idle: {advice}" + ", and try resources.act_on: gpu" * (
        not resources.acts_on_gpu
    )


def _more_runners(resources: Resources) -> str | None:
    runners = min(resources.cores - 1, resources.batch_size, 4 * MAX_RUNNERS)
    if runners <= max(1, resources.env_runners):
        return None
    advice = (
        f"{runners - resources.env_runners} idle cores could run it: "
        f"set resources.env_runners to {runners}"
    )
    if resources.batch_size // runners < MIN_FRAGMENT_LENGTH:
        advice += f" (each would take {resources.batch_size // runners} steps an iteration)"
    return advice
