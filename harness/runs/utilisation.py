"""Where a trial's time went, and what to do about it."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from harness.plan import MAX_RUNNERS, SHORTEST_FRAGMENT

BUSY = 0.6


@dataclass(frozen=True)
class Resources:
    """What the trial could have used."""

    env_runners: int
    cores: int
    batch_size: int
    has_gpu: bool
    is_external: bool = False


@dataclass(frozen=True)
class Utilisation:
    """Shares of the time in iterations. `environment` is a part of `sampling`."""

    sampling: float
    learning: float
    environment: float
    gpu: float | None
    """The share of the time in which a kernel ran on the GPU, if the driver said."""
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
        cards = [row.get("gpu", {}) for row in rows]
        timed = [
            (c["utilisation"], s) for c, s in zip(cards, spans, strict=True) if "utilisation" in c
        ]
        busy = fmean(*zip(*timed, strict=True)) / 100 if timed else None
        memory = max((card["memory_mib"] for card in cards if "memory_mib" in card), default=None)
        return cls(sampling, 1 - sampling, environment, busy, memory)

    def verdict(self, means: Resources) -> str:
        if not means.has_gpu:
            opening = "The learner ran on the CPU"
        elif self.gpu is None:
            opening = "The learner ran on the GPU, whose driver reports no utilisation"
        else:
            opening = f"The GPU worked {self.gpu:.0%} of the time"
        if self.gpu is not None and self.gpu >= BUSY:
            return f"{opening}: it is kept busy."
        if self.learning >= self.sampling:
            advice = "a GPU, or fewer training.num_epochs, would shorten it"
            if means.has_gpu:
                advice = "a larger training.minibatch_size would give the GPU more at a time"
            return f"{opening}: learning takes {self.learning:.0%}; {advice}."
        if means.is_external:
            return f"{opening}: serving and waiting for clients takes {self.sampling:.0%}."
        cause = f"sampling takes {self.sampling:.0%}"
        if self.environment >= self.sampling / 2:
            cause = f"the environment's step() takes {self.environment:.0%}"
        return f"{opening}: {cause}; {_more_runners(means)}."


def _more_runners(means: Resources) -> str:
    runners = min(means.cores - 1, means.batch_size, 4 * MAX_RUNNERS)
    if runners <= max(1, means.env_runners):
        return "no core is idle, so only more cores or a faster environment would help"
    advice = (
        f"{runners - means.env_runners} idle cores could run it: "
        f"set resources.env_runners to {runners}"
    )
    if means.batch_size // runners < SHORTEST_FRAGMENT:
        advice += f" (each would take {means.batch_size // runners} steps an iteration)"
    return advice
