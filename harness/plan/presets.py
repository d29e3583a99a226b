"""Fits a preset's values to the probed environment."""

import math
from collections.abc import Iterator, Sequence

from harness.config import Experiment, Study, presets
from harness.envs.layout import EnvLayout, PolicySpaces
from harness.plan.sampling import FRAGMENT_LENGTH, MIN_FRAGMENT_LENGTH, STEPS_OF_A_RUNNER
from harness.plan.timing import epoch_seconds

MAX_ROWS = 8192
"""More rows for a policy would make iterations slower and fewer, and each no better."""
MIN_STEPS_OF_A_WORLD = 16
MAX_GROWN_ROWS = 8 * MAX_ROWS
"""Past these, a batch that grows for the runners settles for fewer steps of each."""
MIN_BATCH, MOST_SAMPLING_SECONDS = 256, 4.0
"""A slow simulator's batch shrinks until one core samples it in about so long."""
LEARNING_SHARE, LEAST_STEP_SECONDS = 1 / 16, 1e-3
"""The epochs may take that share of a step's time. All quicker steps count as that long, so the
noise in their measured time changes no result."""
MIN_EPOCHS, LEAST_ROWS_LEARNED = 2, 8
"""Whatever they take. The second is for each step of the environment."""
MOST_IMAGE_BYTES = 1 << 30
"""Of a batch of float32. Standardised images are learned far sooner, and bytes take a quarter."""
RAW_IMAGE_LR = 1 / 4
"""Images that are mostly alike move a wide layer's weights all one way, until it saturates."""
FEW_AGENTS, MOST_ENTROPY_CUT = 4, 4
"""Among more agents, a standardised advantage is mostly their noise. The bonus would outweigh what
is left of an action's own effect, so it shrinks in proportion, down to that part."""
FITTED = "train_batch_size", "num_minibatches", "num_epochs", "entropy_coeff", "lr"


def fitted_values(study: Study, layouts: Sequence[EnvLayout]) -> dict[str, float]:
    """The preset's values for the actions, for images, and for what a sample costs."""
    experiment, training = study.experiment, study.experiment.settings_of(None).training
    # A power of two seldom changes with the noise in a measurement.
    slowest = max(LEAST_STEP_SECONDS, *(layout.step_seconds for layout in layouts))
    step = LEAST_STEP_SECONDS * _power_of_two(slowest / LEAST_STEP_SECONDS)
    worlds = max(layout.worlds.count if layout.worlds else 0 for layout in layouts)
    rows = _rows_per_step(study, layouts)
    values: dict[str, float] = {"train_batch_size": _batch_size(experiment, rows, step, worlds)}
    epoch = max(map(epoch_seconds, (trial.experiment for trial in study.trials), layouts))
    affordable = _power_of_two(LEARNING_SHARE * step / (epoch or 1))
    least = max(MIN_EPOCHS, min(training.num_epochs, _power_of_two(LEAST_ROWS_LEARNED / rows)))
    most = training.num_epochs * (2 if step > LEAST_STEP_SECONDS else 1)
    values["num_epochs"] = min(most, max(least, affordable))
    actions = [policy.actions for policy in _learning(study, layouts)]
    if isinstance(training.entropy_coeff, float):  # The entropy is a sum over an action's parts.
        parts = max(
            (len(each.discrete_sizes) + each.continuous_size for each in actions), default=1
        )
        cut = min(MOST_ENTROPY_CUT, _power_of_two(rows / FEW_AGENTS))
        values["entropy_coeff"] = float(f"{training.entropy_coeff / parts / cut:.2g}")
    ours = {f"training.{k}": v for k, v in values.items() if _is_ours(study, "training", k)}
    batch: float = max(each.batch_size for each in study.variants())
    if not experiment.search.space.keys() & {"training", "training.train_batch_size"}:
        batch = ours.get("training.train_batch_size", batch)
    return ours | _values_for_images(study, layouts, batch)


def _values_for_images(
    study: Study, layouts: Sequence[EnvLayout], batch: float
) -> dict[str, float]:
    experiment, values = study.experiment, dict[str, float]()
    numbers = max(sum(p.rows_per_step * p.size for p in each.policies.values()) for each in layouts)
    is_large = 4 * numbers * batch > MOST_IMAGE_BYTES and all(map(_sees_only_bytes, layouts))
    is_warm_start = any(experiment.origin_of(name) for each in layouts for name in each.policies)
    if is_large and _is_ours(study, "env", "normalize") and not is_warm_start:
        values["env.normalize"] = False  # Their bounds scale them, and they can stay bytes.
    has_images = any(policy.observations.images for policy in _learning(study, layouts))
    normalizes = values.get("env.normalize", all(each.env.normalize for each in study.variants()))
    lr = experiment.settings_of(None).training.lr
    if (
        has_images
        and not normalizes
        and _is_ours(study, "training", "lr")
        and isinstance(lr, float)
    ):
        values["training.lr"] = RAW_IMAGE_LR * lr
    return values


def _is_ours(study: Study, *key: str) -> bool:
    return presets.is_tuned(study.document, key)


def values_for_runners(study: Study, layouts: Sequence[EnvLayout], runners: int) -> dict[str, int]:
    """A larger batch, if the preset's is too small for so many. Its minibatches keep their size."""
    experiment = study.experiment
    affordable = int(MAX_GROWN_ROWS / _rows_per_step(study, layouts) / max(1, runners))
    batch = runners * max(MIN_FRAGMENT_LENGTH, min(STEPS_OF_A_RUNNER, affordable))
    if batch <= experiment.batch_size or not _is_ours(study, "training", "train_batch_size"):
        return {}
    values = {"training.train_batch_size": batch}
    count = experiment.settings_of(None).training.num_minibatches
    if count and _is_ours(study, "training", "num_minibatches"):
        values["training.num_minibatches"] = round(count * batch / experiment.batch_size)
    return values


def _learning(study: Study, layouts: Sequence[EnvLayout]) -> Iterator[PolicySpaces]:
    for trial, layout in zip(study.trials, layouts, strict=True):
        yield from (each for name, each in layout.policies.items() if trial.experiment.learns(name))


def _rows_per_step(study: Study, layouts: Sequence[EnvLayout]) -> float:
    """The most of any policy that learns."""
    return max((policy.rows_per_step for policy in _learning(study, layouts)), default=1.0)


def _power_of_two(number: float) -> int:
    """The nearest, from 1 up."""
    return 1 << max(0, round(math.log2(number)))


def _sees_only_bytes(layout: EnvLayout) -> bool:
    policies = layout.policies.items()
    return not layout.state and all(
        name in layout.with_bytes and policy.pixels.is_pixel.all() for name, policy in policies
    )


def _batch_size(experiment: Experiment, rows_per_step: float, step: float, worlds: int) -> int:
    """The preset's, lowered for many agents or a slow step, in whole steps of any set copies."""
    steps = max(_power_of_two(MAX_ROWS / rows_per_step), FRAGMENT_LENGTH)
    if step > LEAST_STEP_SECONDS:
        steps = min(steps, max(MIN_BATCH, _power_of_two(MOST_SAMPLING_SECONDS / step)))
    asked = experiment.resources.env_runners, experiment.resources.envs_per_runner
    copies = math.prod(count for count in asked if isinstance(count, int) and count)
    steps = min(steps, experiment.batch_size)
    if worlds:
        return copies * worlds * max(MIN_STEPS_OF_A_WORLD, math.ceil(steps / copies / worlds))
    return copies * math.ceil(steps / copies)
