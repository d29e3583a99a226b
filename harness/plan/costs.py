"""What an iteration takes in rows, gradient steps and memory, and which settings would make it fit.

The memory is a low estimate, so that nothing is refused that would have run.
"""

import json
import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness.config import Experiment
from harness.config.document import Document
from harness.envs.layout import EnvLayout
from harness.errors import HardwareError
from harness.models.size import NetworkSize, network_size
from harness.plan.resources import MAX_ENVS, Footprint, TrialPlan, size_text

_FLOAT = 4
_SCALARS_IN_A_ROW = 5
"""The reward, log-probability, value, advantage and value target."""
_COPIES_OF_A_ROW = 2
"""One in the runner's buffer, and one in the train batch."""
_COPIES_IN_THE_LEARNER, _COPIES_ON_THE_HOST = 4, 4
"""The learner holds a weight, its gradient and Adam's two moments. The host holds a runner's copy
of the weight, and a snapshot of the weight and both moments."""
_HEADROOM = 0.5
"""The share of the memory that suggested settings may take, as the estimate is low."""


@dataclass(frozen=True)
class PolicyCost:
    rows: int
    gradient_steps: int
    weights: int | None
    """None for a custom model."""
    batch_memory: int
    network_memory: int
    """The weights with their gradients and optimiser, and a minibatch's activations."""


@dataclass(frozen=True)
class Cost:
    policies: dict[str, PolicyCost]
    environments: int
    """The bytes of all the trial's environments, or 0 if they are too few to have been measured."""
    footprint: Footprint


def cost_of(experiment: Experiment, layout: EnvLayout, plan: TrialPlan) -> Cost:
    policies, host, gpu, largest_update = {}, 0, 0, 0
    for name, policy in layout.policies.items():
        settings = experiment.settings_of(name)
        rows = math.ceil(experiment.batch_size * policy.rows_per_step)
        inputs, logits = policy.size + policy.critic_inputs, policy.actions.logits
        row = _FLOAT * (inputs + logits + policy.actions.width + _SCALARS_IN_A_ROW)
        custom = settings.model.custom
        size = NetworkSize(0, 0) if custom else network_size(policy, settings.model)
        minibatches = settings.training.minibatch_count(rows)
        minibatch = math.ceil(rows / (minibatches or 1)) * settings.trainable
        update = minibatch * (row + _FLOAT * size.activations)
        weights = _FLOAT * size.weights * (_COPIES_IN_THE_LEARNER if settings.trainable else 1)
        # Images that stay bytes are held once, and only a minibatch of them is ever float32.
        pixels = int(policy.pixel_scaler.is_pixel.sum()) if policy.keeps_bytes else 0
        stored = row - _FLOAT * pixels
        batch = rows * (_COPIES_OF_A_ROW * stored + pixels)
        steps = minibatches * settings.training.num_epochs * settings.trainable
        policies[name] = PolicyCost(
            rows, steps, None if custom else size.weights, batch, weights + update
        )
        host += batch + _FLOAT * size.weights * (_COPIES_ON_THE_HOST + plan.env_runners)
        gpu += weights
        # Policies learn one after another, and only a GPU needs another copy of the rows.
        largest_update = max(
            largest_update, update + rows * (stored + pixels) * bool(plan.gpus and minibatch)
        )
    asked = experiment.resources.envs_per_runner
    copies = (MAX_ENVS if asked == "auto" else asked) * max(1, plan.env_runners)
    host, gpu = host + layout.env_bytes * copies, gpu + largest_update
    footprint = Footprint(host, gpu) if plan.gpus else Footprint(host + gpu, 0)
    return Cost(policies, layout.env_bytes * copies, footprint)


def refuse_excess(
    experiment: Experiment, layout: EnvLayout, plan: TrialPlan, room: Footprint
) -> None:
    """Raise if a trial needs more memory than `room`, whose GPU part is 0 if it is unknown."""
    cost = cost_of(experiment, layout, plan)
    if _load(cost.footprint, room) <= 1:
        return
    is_host = cost.footprint.host > room.host
    kind, part = ("RAM", "host") if is_host else ("GPU memory", "gpu")
    needed, free = (size_text(getattr(each, part)) for each in (cost.footprint, room))
    parts = [
        f"policy {name} has {each.rows:,} rows in {size_text(each.batch_memory)}, and "
        + (f"{each.weights:,} weights" if each.weights else "a custom model")
        + f" that take {size_text(each.network_memory)} to train"
        for name, each in sorted(cost.policies.items(), key=lambda item: -_total(item[1]))[:3]
    ]
    parts += [f"the environments take {size_text(cost.environments)}"] * bool(cost.environments)
    values = _settings_that_fit(experiment, layout, plan, room)
    sets = (
        f"--set {shlex.quote(f'{path}={_as_argument(value)}')}" for path, value in values.items()
    )
    fix = " ".join(sets) or "make the observations smaller, or free some memory"
    if not is_host and plan.gpu_memory:
        fix += ", or raise resources.gpus_per_trial"
    raise HardwareError(
        f"A trial needs at least {needed} of {kind}, and can have {free}: {'; '.join(parts)}.\n"
        f"  Fix: {fix}"
    )


def _total(cost: PolicyCost) -> int:
    return cost.batch_memory + cost.network_memory


def _as_argument(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _load(footprint: Footprint, room: Footprint) -> float:
    return max(footprint.host / room.host, footprint.gpu / room.gpu if room.gpu else 0)


def _settings_that_fit(
    experiment: Experiment, layout: EnvLayout, plan: TrialPlan, room: Footprint
) -> dict[str, Any]:
    """Repeatedly halve the setting that saves the most memory. Empty if the trial never fits."""
    written = Document(experiment.model_dump(by_alias=True, exclude_unset=True))

    def changed(values: dict[str, Any]) -> Experiment:
        document = written
        for path, value in values.items():
            document = document.assign(path, value, "")
        return Experiment.model_validate(document.data)

    def footprint(values: dict[str, Any]) -> Footprint:
        return cost_of(changed(values), layout, plan).footprint

    def excess(values: dict[str, Any]) -> float:
        pairs = zip(footprint(values), room, strict=True)
        return sum(max(0, needed - _HEADROOM * free) for needed, free in pairs if free)

    values: dict[str, Any] = {}
    while remaining := excess(values):
        options = [values | each for each in _halvings(changed(values), layout, plan)]
        best = min(options, key=excess, default=values)
        if excess(best) >= remaining:
            return values if _load(footprint(values), room) <= 1 else {}
        values = best
    return values


def _halvings(
    experiment: Experiment, layout: EnvLayout, plan: TrialPlan
) -> Iterator[dict[str, Any]]:
    batch, envs = experiment.batch_size, experiment.resources.envs_per_runner
    runners = max(1, plan.env_runners)
    if envs != "auto" and envs > MAX_ENVS:
        yield {"resources.envs_per_runner": "auto"}
    if batch // 2 >= runners:
        still_fits = envs == "auto" or batch // 2 % (envs * runners) == 0
        automatic = {} if still_fits else {"resources.envs_per_runner": "auto"}
        yield {"training.train_batch_size": batch // 2} | automatic
    # Policies without a block of their own share their settings.
    for name in [n for n in layout.policies if n in experiment.blocks] or list(layout.policies)[:1]:
        settings, block = experiment.settings_of(name), experiment.blocks.get(name)
        model, rows = settings.model, math.ceil(batch * layout.policies[name].rows_per_step)
        widest, count = max(model.fcnet_hiddens, default=0), settings.training.num_minibatches
        halves: dict[str, Any] = {
            "training.minibatch_size": not count
            and min(settings.training.minibatch_size or rows, rows) // 2,
            "training.num_minibatches": count and count < rows and 2 * count,
            "model.fcnet_hiddens": widest > 1
            and [min(n, widest // 2) for n in model.fcnet_hiddens],
            "model.lstm_cell_size": model.rnn and model.lstm_cell_size // 2,
            "model.attention_size": model.attends and model.attention_size // 2,
            "model.conv_filters": [[max(1, c // 2), k, s] for c, k, s in model.conv_filters or ()],
        }
        for path, half in halves.items():
            section, key = path.split(".")
            is_own = block and key in getattr(block, section).model_fields_set
            if half:
                yield {f"policies.{name}.{path}" if is_own else path: half}
