"""A stack's gradient step and its pass for the values, as functions that any library can run."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from harness.config import Training
from harness.envs.vector.global_state import GLOBAL_STATE
from harness.learning.interfaces import Coefficients
from harness.learning.losses import PolicyOutputs, appo_loss, ppo_loss
from harness.models.distribution import StackedDistribution
from harness.models.ops import Array, Ops
from harness.models.parameters import Parameters
from harness.models.stacked import ForwardPass, state_keys
from harness.sampling.rollout import (
    ACTIONS,
    ADVANTAGES,
    LOGITS,
    LOGP,
    OBS,
    TARGET_LOGITS,
    TARGET_LOGP,
    VALUE_TARGETS,
)
from harness.spaces.actions import ActionCodec
from harness.spaces.masks import MASK, MASKED_LOGIT

Inputs = Mapping[str, Array]

# These have a row for each policy.
WEIGHTS, MEANS, SQUARES, STEPS = ADAM_STATE = "weights", "means", "squares", "steps"
TARGET, GRADIENT, COEFFICIENTS, IS_STEPPING = "target", "gradient", "coefficients", "is_stepping"
# These choose each policy's minibatch from the columns of a batch.
ROWS, SEQUENCES, SHARES = MINIBATCH = "rows", "sequences", "shares"

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8


@dataclass(frozen=True)
class StackStep:
    parameters: Parameters
    actions: ActionCodec
    training: Training
    is_appo: bool

    @cached_property
    def state_keys(self) -> list[str]:
        return state_keys(self.parameters.spec, self.parameters.framework)

    def columns_for_values(self) -> list[str]:
        return [OBS, GLOBAL_STATE, *([ACTIONS, MASK] if self.is_appo else [])]

    def columns_for_loss(self) -> list[str]:
        old_logits = [TARGET_LOGITS if self.is_appo else LOGITS] * self.training.use_kl_loss
        fixed = [OBS, GLOBAL_STATE, ACTIONS, MASK, LOGP, TARGET_LOGP, ADVANTAGES, VALUE_TARGETS]
        return fixed + old_logits

    def minibatch(
        self, take: Callable[[Array, Array], Array], columns: Inputs, chosen: Inputs
    ) -> dict[str, Array]:
        """The `chosen` rows and states, and their SHARES. `take` indexes the first axis."""
        return {SHARES: chosen[SHARES]} | {
            key: take(values, chosen[SEQUENCES if key in self.state_keys else ROWS])
            for key, values in columns.items()
        }

    def evaluate(self, ops: Ops, batch: Inputs, time_steps: int) -> list[Array]:
        """The values, and for APPO the target network's log-probabilities and logits."""
        values = self._forward(ops, batch[WEIGHTS], batch, time_steps).values()
        if not self.is_appo:
            return [values]
        target = self._forward(ops, batch[TARGET], batch, time_steps)
        logits = _masked(target.logits(), batch)
        return [values, StackedDistribution(ops, self.actions, logits).logp(batch[ACTIONS]), logits]

    def gradient(self, ops: Ops, batch: Inputs, time_steps: int) -> tuple[Array, Array]:
        """Each policy's gradient and LOSS_STATS. Both add up over the parts of a minibatch."""

        def mean(rows: Array) -> Array:
            return ops.reshape(ops.sum(rows * batch[SHARES], 1), (-1, 1))

        def loss(weights: Array) -> tuple[Array, Array]:
            forward = self._forward(ops, weights, batch, time_steps)
            current = StackedDistribution(ops, self.actions, _masked(forward.logits(), batch))
            kl = None
            if self.training.use_kl_loss:
                old_logits = batch[TARGET_LOGITS if self.is_appo else LOGITS]
                kl = StackedDistribution(ops, self.actions, old_logits).kl(current)
            logp = current.logp(batch[ACTIONS])
            outputs = PolicyOutputs(logp, forward.values(), current.entropy(), kl)
            losses = (appo_loss if self.is_appo else ppo_loss)(
                ops, outputs, batch, mean, self.training, _coefficients(ops, batch)
            )
            return losses.total, ops.concat(losses, 1)

        return ops.gradient(loss, batch[WEIGHTS])

    def adam(self, ops: Ops, inputs: Inputs) -> list[Array]:
        """The next ADAM_STATE, as the framework's own optimiser would make it."""
        gradient, is_stepping = inputs[GRADIENT], inputs[IS_STEPPING]
        weights, means, squares, steps = (inputs[key] for key in ADAM_STATE)
        is_torch = self.parameters.framework == "torch"
        if limit := self.training.grad_clip:
            norm = ops.sqrt(ops.sum(gradient * gradient, 1)) + 1e-6 * is_torch
            gradient = gradient * ops.clip(limit / norm, 0.0, 1.0)
        means = means + (1 - _BETA_1) * is_stepping * (gradient - means)
        squares = squares + (1 - _BETA_2) * is_stepping * (gradient * gradient - squares)
        steps = steps + is_stepping
        mean_bias, square_bias = (
            1 - ops.exp(ops.clip(steps, 1.0, math.inf) * math.log(beta))
            for beta in (_BETA_1, _BETA_2)
        )
        rate = _coefficients(ops, inputs).lr * is_stepping * ops.sqrt(square_bias) / mean_bias
        # Keras adds epsilon before it corrects the bias, and PyTorch after.
        epsilon = _EPSILON * ops.sqrt(square_bias) if is_torch else _EPSILON
        return [weights - rate * means / (ops.sqrt(squares) + epsilon), means, squares, steps]

    def whole_step(self, ops: Ops, batch: Inputs, time_steps: int) -> list[Array]:
        """The next ADAM_STATE, and then the LOSS_STATS."""
        gradient, stats = self.gradient(ops, batch, time_steps)
        is_stepping = ops.reshape(ops.greater(ops.sum(batch[SHARES], 1), 0), (-1, 1))
        return [*self.adam(ops, {**batch, GRADIENT: gradient, IS_STEPPING: is_stepping}), stats]

    def _forward(self, ops: Ops, weights: Array, batch: Inputs, time_steps: int) -> ForwardPass:
        return ForwardPass(
            ops, self.parameters, self.parameters.split(ops, weights), batch, time_steps
        )


def _coefficients(ops: Ops, inputs: Inputs) -> Coefficients:
    return Coefficients(*ops.split(inputs[COEFFICIENTS], len(Coefficients._fields), 1))


def _masked(logits: Array, batch: Inputs) -> Array:
    return logits * batch[MASK] + (1 - batch[MASK]) * MASKED_LOGIT if MASK in batch else logits
