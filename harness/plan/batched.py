"""What follows for the plan once the environment is seen to be batched."""

import math
from collections.abc import Iterable

from harness.config import Study
from harness.envs.layout import EnvLayout
from harness.plan.resources import Choice
from harness.plan.trial import TrialSpec

MIN_STEPS = 8
"""With fewer steps of each world in a batch, nearly all of a return is the critic's guess."""


def settled(study: Study, layouts: Iterable[EnvLayout]) -> Study:
    """The study with `env.batched: true` in place of `auto`, if the environment is batched."""
    if study.experiment.env.batched == "auto" and all(layout.worlds for layout in layouts):
        return study.with_values({"env.batched": True}, "the check of the environment")
    return study


def choices(spec: TrialSpec) -> list[Choice]:
    if not (worlds := _worlds(spec)):
        return []
    steps = math.ceil(spec.experiment.batch_size / worlds)
    reason = f"each takes {steps:,} step{'s' * (steps > 1)} an iteration"
    if steps * worlds != spec.experiment.batch_size:
        reason += f", which rounds the batch up to {steps * worlds:,}"
    return [Choice("worlds", f"{worlds:,}", reason)]


def notes(spec: TrialSpec) -> list[str]:
    worlds, batch = _worlds(spec), spec.experiment.batch_size
    if spec.layout.worlds and spec.layout.worlds.count == 1:
        return ["The batched environment has one world. Is env.args.num_envs missing?"]
    if batch >= MIN_STEPS * worlds:
        return []
    return [
        f"training.train_batch_size is {batch:,}, which gives each of the {worlds:,} worlds under "
        f"{MIN_STEPS} steps an iteration. Raise it to {MIN_STEPS * worlds:,} or more."
    ]


def _worlds(spec: TrialSpec) -> int:
    return spec.layout.worlds.count * max(1, spec.plan.env_runners) if spec.layout.worlds else 0
