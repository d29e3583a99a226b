"""A stack's weights and optimiser state, and each of its policies as a Learner."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from harness.learning.interfaces import LOSS_STATS, Coefficients, Update
from harness.learning.minibatches import Minibatches, TrainBatch
from harness.learning.stack.batch import Steps, joined_columns
from harness.learning.stack.step import (
    COEFFICIENTS,
    MEANS,
    SQUARES,
    STEPS,
    TARGET,
    WEIGHTS,
    StackStep,
)
from harness.plan.trial import TrialSpec
from harness.runs.checkpoint import Arrays
from harness.sampling.rollout import TARGET_LOGITS, TARGET_LOGP, VALUES, Columns


class Updated(NamedTuple):
    """Each has a row for each policy."""

    weights: np.ndarray
    means: np.ndarray
    squares: np.ndarray
    steps_taken: np.ndarray
    stats: np.ndarray


class StackDevice(Protocol):
    """Where a stack's arithmetic is done. It keeps no weights between calls."""

    name: str
    failure: str | None
    """Why a fast path is not in use."""

    def evaluate(self, weights: Arrays, columns: Columns, steps: Steps) -> list[np.ndarray]:
        """StackStep.evaluate for one step of one policy, by time and then by sequence."""

    def update(
        self, state: Arrays, columns: Columns, steps: Steps, on_step: Callable[[], None]
    ) -> Updated:
        """`state` has the ADAM_STATE and the COEFFICIENTS."""


class Stack:
    def __init__(
        self, spec: TrialSpec, names: Sequence[str], make_device: Callable[[StackStep], StackDevice]
    ) -> None:
        self.parameters, self.names = spec.parameters_of(names[0]), list(names)
        training = spec.experiment.settings_of(names[0]).training
        actions, is_appo = (
            spec.layout.policies[names[0]].actions,
            spec.experiment.algorithm == "APPO",
        )
        self.step = StackStep(self.parameters, actions, training, is_appo)
        self.device = make_device(self.step)
        weights = np.stack([self.parameters.initial(spec.initial_weights_rng(n)) for n in names])
        self.state = {
            WEIGHTS: weights,
            MEANS: np.zeros_like(weights),
            SQUARES: np.zeros_like(weights),
        }
        self.state |= {TARGET: weights.copy()} if is_appo else {}
        self.steps = np.zeros(len(names), np.int64)
        self.steps_under_way = 0

    def learners(self) -> dict[str, "StackedLearner"]:
        return {name: StackedLearner(self, index) for index, name in enumerate(self.names)}

    def update(self, updates: Mapping[str, Update]) -> dict[str, dict[str, float]]:
        """As Learner.update, for those of its policies."""
        step, members = self.step, [self.names.index(name) for name in updates]
        batches, minibatches, coefficients = zip(*updates.values(), strict=True)
        state = {key: self.state[key][members] for key in (WEIGHTS, MEANS, SQUARES)}
        state[STEPS] = self.steps[members, None].astype(np.float32)
        state[COEFFICIENTS] = np.array(coefficients, np.float32)
        target_kl = None if step.is_appo else step.training.target_kl
        steps = Steps.of(
            batches, minibatches, step.training.num_epochs if target_kl else 1, target_kl
        )
        columns = joined_columns(batches, step.columns_for_loss(), step.state_keys)
        done = self.device.update(state, columns, steps, self._count_step)
        for key, values in zip((WEIGHTS, MEANS, SQUARES), done, strict=False):
            self.state[key][members] = values
        self.steps[members] += done.steps_taken
        self.steps_under_way = 0
        means = (dict(zip(LOSS_STATS, row, strict=True)) for row in done.stats.tolist())
        return dict(zip(updates, means, strict=True))

    def _count_step(self) -> None:
        self.steps_under_way += 1


class StackedLearner:
    has_dropout, max_seq_len = False, None

    def __init__(self, stack: Stack, index: int) -> None:
        self.stack, self._index, self._parameters = stack, index, stack.parameters
        self._state = {key: values[index] for key, values in stack.state.items()}

    @property
    def fast_path_failure(self) -> str | None:
        return self.stack.device.failure

    def states_after(self, batch: TrainBatch) -> list[np.ndarray]:
        raise AssertionError("Only a learner with a max_seq_len is asked.")

    def evaluate(self, batch: TrainBatch) -> Columns:
        step, count = self.stack.step, len(batch.mask)
        everything = Minibatches(np.arange(count)[None], batch.mask[None])
        outputs = self.stack.device.evaluate(
            {key: self._state[key][None] for key in self._state.keys() & {WEIGHTS, TARGET}},
            joined_columns([batch], step.columns_for_values(), step.state_keys),
            Steps.of([batch], [everything], 1, None),
        )
        shapes = {VALUES: (), TARGET_LOGP: (), TARGET_LOGITS: (-1,)}.items()
        return {
            key: values.swapaxes(0, 1).reshape(*batch.mask.shape, *shape)
            for (key, shape), values in zip(shapes, outputs, strict=False)
        }

    def update(
        self, batch: TrainBatch, minibatches: Minibatches, coefficients: Coefficients
    ) -> dict[str, float]:
        name = self.stack.names[self._index]
        return self.stack.update({name: Update(batch, minibatches, coefficients)})[name]

    def gradient_steps(self) -> int:
        return int(self.stack.steps[self._index]) + self.stack.steps_under_way

    def update_target(self, tau: float) -> None:
        if TARGET in self._state:
            weights, target = self._state[WEIGHTS], self._state[TARGET]
            target[:] = weights if tau == 1 else target + tau * (weights - target)

    def device(self) -> str:
        return self.stack.device.name

    def get_weights(self) -> Arrays:
        return self._parameters.to_arrays(self._state[WEIGHTS])

    def get_state(self) -> dict[str, Arrays]:
        own, parameters = self._state, self._parameters
        optimizer = parameters.adam_to_arrays(self.gradient_steps(), own[MEANS], own[SQUARES])
        state = {"weights": self.get_weights(), "optimizer": optimizer}
        return state | (
            {"target": parameters.target_to_arrays(own[TARGET])} if TARGET in own else {}
        )

    def set_state(self, state: dict[str, Arrays]) -> None:
        own, parameters = self._state, self._parameters
        own[WEIGHTS][:] = parameters.to_vector(state["weights"])
        if TARGET in own and "target" in state:
            own[TARGET][:] = parameters.target_to_vector(state["target"])
        else:
            self.update_target(1.0)
        stored = state.get("optimizer")
        adam = parameters.adam_from_arrays(stored) if stored else (0, 0.0, 0.0)
        self.stack.steps[self._index], own[MEANS][:], own[SQUARES][:] = adam
