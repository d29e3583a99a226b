"""Builds each custom model, and takes one gradient step with it, before anything slow starts."""

from dataclasses import replace

import numpy as np

from harness import backends
from harness.config import Experiment
from harness.envs.layout import PolicySpaces
from harness.envs.vector.timestep import FIRST, NEXT, TRUNCATED, TimeSteps
from harness.errors import ConfigError, TrialError, explain
from harness.learning.advantages import with_advantages
from harness.learning.horizon import Horizon
from harness.learning.learner import Learner, Update
from harness.learning.losses import Coefficients
from harness.models.actor import ActingModel
from harness.plan.resources import TrialPlan
from harness.plan.trial import TrialSpec
from harness.sampling.collector import BatchedPolicy
from harness.sampling.rollout_buffer import RolloutBuffer
from harness.seeding import seeded_globally

_SAMPLED_ROWS = 4


def check_models(spec: TrialSpec) -> list[str]:
    """Raises if a model fails. One that fails on made-up observations gets only a warning."""
    experiment, notes = spec.experiment, []
    if experiment.rllib.env_runners.env_to_module_connector:
        return []  # Only RLlib's runner can work out the space that the connector gives.
    for name, policy in spec.layout.policies.items():
        if not (reference := experiment.settings_of(name).model.custom):
            continue
        headline = f"model.custom: {reference.rpartition(':')[2]}, the model of policy {name},"
        example, step = spec.layout.examples.get(name), "cannot be built"
        try:
            with seeded_globally(0), (backend := backends.backend_of(spec)).on_cpu():
                learner, model = backend.build_custom_policy(replace(spec, plan=TrialPlan()), name)
                step = "fails in a forward and backward pass"
                _learn_once(spec, name, learner, model, example or _sampled(policy))
        except Exception as error:
            text = f"{headline} {step}.\n{_cause(error)}{inputs_advice(experiment, name)}"
            has_views = spec.plan.sampler == "rllib" and experiment.framework == "tensorflow"
            may_add_columns = has_views or experiment.rllib.connectors()
            is_sure = example is not None and not may_add_columns
            if is_sure or step == "cannot be built":
                raise ConfigError(text) from error
            if "view_requirements" not in text:
                notes.append(text)
    return notes


def inputs_advice(experiment: Experiment, policy: str) -> str:
    model = experiment.settings_of(policy).model
    if not model.custom or model.is_raw:
        return ""
    return (
        "\n  With model.custom_inputs: encoded, it gets observations rescaled in a flat row, and "
        "one flat action space. Masks are applied for it. If it was written for the environment's "
        "own spaces and values, write model.custom_inputs: raw"
    )


def _cause(error: Exception) -> str:
    return explain(error).removesuffix(" Lower training.lr.")  # Nothing has been learned yet.


def _sampled(policy: PolicySpaces) -> TimeSteps:
    (space := policy.observations.space).seed(0)
    rows = policy.observations.encode([space.sample() for _ in range(_SAMPLED_ROWS)], str)
    rows = np.pad(rows, [(0, 0), (0, policy.size - policy.observations.size)])
    zeros = np.zeros(_SAMPLED_ROWS, np.int64)
    return TimeSteps(zeros, zeros, zeros, zeros, rows)


def _learn_once(
    spec: TrialSpec, name: str, learner: Learner, model: ActingModel, example: TimeSteps
) -> None:
    """Each row of the example is an agent that acts twice."""
    settings, rng = spec.experiment.settings_of(name), np.random.default_rng(0)
    model.set_weights(learner.get_weights(name))
    actor, count = model.make_actor(rng), len(example.slots)
    buffer = RolloutBuffer(actor.initial_state, settings.model.max_seq_len)
    policy = BatchedPolicy(actor, explore=True, buffer=buffer)
    for step_type in (FIRST, NEXT, TRUNCATED):
        rewards = np.full(count, step_type == NEXT, np.float32)
        types = np.full(count, step_type)
        policy.observe(example._replace(slots=np.arange(count), step_types=types, rewards=rewards))
        policy.act(np.ones(1, bool))
    rollout = buffer.flush()
    assert rollout
    if not settings.trainable:
        return
    whole = {"minibatch_size": None, "num_minibatches": None, "num_epochs": 1}
    learner.training = training = settings.training.model_copy(update=whole)
    batch = learner.load({name: rollout})
    evaluated = learner.evaluate(batch)[name]
    if training.gamma == "auto" or training.anchor_coeff:
        evaluated |= learner.evaluate_anchors(batch)[name]
    discounts = Horizon().discounts(training, spec.experiment.algorithm)
    rollout = with_advantages(rollout, evaluated, spec.experiment.algorithm, training, discounts)
    stats = learner.update(batch, {name: Update(rollout, Coefficients(0.0, 0.01, 0.2), rng)})[name]
    weights = learner.get_weights(name).values()
    if not (np.isfinite(stats["total_loss"]) and all(np.isfinite(each).all() for each in weights)):
        raise TrialError("Its loss or its gradient is NaN or infinite.")
