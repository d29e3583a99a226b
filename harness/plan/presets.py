"""Fits a preset's values to the probed environment."""

import math
from collections.abc import Sequence

from harness.config import Experiment, Study, presets
from harness.envs.layout import EnvLayout
from harness.plan.sampling import FRAGMENT_LENGTH, MIN_FRAGMENT_LENGTH, STEPS_OF_A_RUNNER

MAX_ROWS = 8192
"""More rows for a policy would make iterations slower and fewer, and each no better."""
MIN_STEPS_OF_A_WORLD = 16
MAX_GROWN_ROWS = 8 * MAX_ROWS
"""Past these, a batch that grows for the runners settles for fewer steps of each."""
MANY_AGENTS = 6
"""How many of one policy's agents must act in a step for FOR_MANY_AGENTS to apply."""
FOR_MANY_AGENTS = {
    # The others' actions are noise in an agent's return, and a shorter horizon has less of it.
    "gamma": 0.9,
    "lambda_": 0.8,
    "entropy_coeff": 0.002,
    # A step of the environment gives many rows, so new rows cost less than another epoch.
    "num_epochs": 2,
    "num_minibatches": 4,
    "lr": 4e-3,
}


def fitted_values(study: Study, layouts: Sequence[EnvLayout]) -> dict[str, float]:
    """The preset's values for images, and for the most agents and worlds of any trial."""
    rows_per_step = _rows_per_step(study, layouts)
    worlds = max(layout.worlds.count if layout.worlds else 0 for layout in layouts)
    batch = _batch_size(study.experiment, rows_per_step, worlds)
    values: dict[str, float] = {"train_batch_size": batch}
    # A game may pay only at its end, which a shorter horizon would not see.
    if rows_per_step >= MANY_AGENTS and study.experiment.preset != "selfplay":
        values |= FOR_MANY_AGENTS
    ours = {
        f"training.{key}": value
        for key, value in values.items()
        if presets.is_tuned(study.document, ("training", key))
    }
    is_warm_start = any(study.experiment.origin_of(n) for each in layouts for n in each.policies)
    is_ours = presets.is_tuned(study.document, ("env", "normalize")) and not is_warm_start
    if is_ours and all(map(_sees_only_bytes, layouts)):
        ours["env.normalize"] = False  # Their bounds scale them, and they can stay bytes.
    return ours


def values_for_runners(study: Study, layouts: Sequence[EnvLayout], runners: int) -> dict[str, int]:
    """A larger batch, if the preset's is too small for so many. Its minibatches keep their size."""
    experiment, document = study.experiment, study.document
    affordable = int(MAX_GROWN_ROWS / _rows_per_step(study, layouts) / max(1, runners))
    batch = runners * max(MIN_FRAGMENT_LENGTH, min(STEPS_OF_A_RUNNER, affordable))
    if batch <= experiment.batch_size:
        return {}
    if not presets.is_tuned(document, ("training", "train_batch_size")):
        return {}
    values = {"training.train_batch_size": batch}
    count = experiment.settings_of(None).training.num_minibatches
    if count and presets.is_tuned(document, ("training", "num_minibatches")):
        values["training.num_minibatches"] = round(count * batch / experiment.batch_size)
    return values


def _rows_per_step(study: Study, layouts: Sequence[EnvLayout]) -> float:
    """The most of any policy that learns."""
    return max(
        (
            policy.rows_per_step
            for trial, layout in zip(study.trials, layouts, strict=True)
            for name, policy in layout.policies.items()
            if trial.experiment.settings_of(name).trainable
        ),
        default=1.0,
    )


def _sees_only_bytes(layout: EnvLayout) -> bool:
    policies = layout.policies.items()
    return not layout.state and all(
        name in layout.with_bytes and policy.pixels.is_pixel.all() for name, policy in policies
    )


def _batch_size(experiment: Experiment, rows_per_step: float, worlds: int) -> int:
    """The preset's, lowered for many agents, and in whole steps of any copies that are set."""
    # A power of two seldom changes with the noise in the measured rows.
    steps = max(1 << max(0, round(math.log2(MAX_ROWS / rows_per_step))), FRAGMENT_LENGTH)
    asked = experiment.resources.env_runners, experiment.resources.envs_per_runner
    copies = math.prod(count for count in asked if isinstance(count, int) and count)
    steps = min(steps, experiment.batch_size)
    if worlds:
        return copies * worlds * max(MIN_STEPS_OF_A_WORLD, math.ceil(steps / copies / worlds))
    return copies * math.ceil(steps / copies)
