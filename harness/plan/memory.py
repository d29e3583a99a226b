"""What an iteration takes in rows, gradient steps and memory.

The memory is a low estimate, so that nothing is refused that would have run.
"""

import math
from dataclasses import dataclass

from harness.config import Experiment
from harness.envs.layout import EnvLayout
from harness.errors import HardwareError
from harness.hardware import Inventory
from harness.models.spec import NetworkSpec
from harness.plan.resources import Footprint, TrialPlan
from harness.plan.sampling import MAX_ENVS
from harness.wording import size_text

_FLOAT = 4
_SCALARS_IN_A_ROW = 5
"""The reward, log-probability, value, advantage and value target."""
_COPIES_OF_A_ROW = 2
"""One in the runner's buffer, and one in the train batch."""
_COPIES_IN_THE_LEARNER, _COPIES_ON_THE_HOST = 4, 4
"""The learner holds a weight, its gradient and Adam's two moments. The host holds a runner's copy
of the weight, and a snapshot of the weight and both moments."""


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
    policies, host, gpu, runner, largest_update = {}, 0, 0, 0, 0
    for name, policy in layout.policies.items():
        settings = experiment.settings_of(name)
        rows = math.ceil(experiment.batch_size * policy.rows_per_step)
        inputs, logits = policy.size + policy.critic_inputs, policy.actions.logits
        row = _FLOAT * (inputs + logits + policy.actions.width + _SCALARS_IN_A_ROW)
        custom = settings.model.custom
        network = None if custom else NetworkSpec.of(policy, settings.model)
        size, activations = (network.weight_count, network.activations) if network else (0, 0)
        minibatches = settings.training.minibatch_count(rows) if settings.trainable else 0
        minibatch = math.ceil(rows / (minibatches or 1)) if settings.trainable else 0
        update = minibatch * (row + _FLOAT * activations)
        weights = _FLOAT * size * (_COPIES_IN_THE_LEARNER if settings.trainable else 1)
        # Images that stay bytes are held once, and only a minibatch of them is ever float32.
        pixels = int(policy.pixel_scaler.is_pixel.sum()) if policy.keeps_bytes else 0
        stored = row - _FLOAT * pixels
        batch = rows * (_COPIES_OF_A_ROW * stored + pixels)
        steps = minibatches * settings.training.num_epochs
        policies[name] = PolicyCost(rows, steps, None if custom else size, batch, weights + update)
        host += batch + _FLOAT * size * (_COPIES_ON_THE_HOST + plan.env_runners)
        gpu += weights
        runner += _FLOAT * size
        if plan.gpus and minibatch:  # Only a GPU needs another copy of the rows.
            update += rows * (stored + pixels)
        largest_update = max(largest_update, update)  # Policies learn one after another.
    asked = experiment.resources.envs_per_runner
    envs_of_a_runner = layout.env_bytes * (MAX_ENVS if asked == "auto" else asked)
    environments = envs_of_a_runner * max(1, plan.env_runners)
    host, gpu = host + environments, gpu + largest_update
    if not plan.gpus:
        host, gpu = host + gpu, 0
    return Cost(policies, environments, Footprint(host, gpu, runner + envs_of_a_runner))


def refuse_excess(cost: Cost, plan: TrialPlan, inventory: Inventory) -> None:
    """Raise if a trial needs more memory than it can have. A GPU's may be unknown."""
    fix = (
        "lower training.train_batch_size for the rows, and training.minibatch_size, "
        "model.fcnet_hiddens or model.lstm_cell_size for the networks"
    )
    if cost.footprint.host > inventory.memory:
        kind, needed, free = "RAM", cost.footprint.host, inventory.memory
    elif 0 < (free := plan.gpu_memory or inventory.free_gpu_memory) < cost.footprint.gpu:
        kind, needed = "GPU memory", cost.footprint.gpu
        fix += ", or raise resources.gpus_per_trial" if plan.gpu_memory else ""
    else:
        return
    by_size = sorted(cost.policies.items(), key=lambda p: -p[1].batch_memory - p[1].network_memory)
    parts = [
        f"policy {name} has {each.rows:,} rows in {size_text(each.batch_memory)}, and a network "
        f"that takes {size_text(each.network_memory)} to train"
        for name, each in by_size[:3]
    ]
    if cost.environments:
        parts.append(f"the environments take {size_text(cost.environments)}")
        fix += ", and resources.envs_per_runner for the environments"
    raise HardwareError(
        f"A trial needs at least {size_text(needed)} of {kind}, and can have {size_text(free)}: "
        f"{'; '.join(parts)}.\n  Fix: {fix}."
    )
