"""The pass for the values and the gradient step, as programs that any library can run."""

import math
from dataclasses import dataclass

from harness.config import Training
from harness.learning.losses import Coefficients, PolicyOutputs, appo_loss, ppo_loss
from harness.learning.networks import TARGET, Forward, LearningDevice, Network, Tables
from harness.models.network import Lengths
from harness.models.ops import Array, Inputs, Ops
from harness.sampling.rollout import (
    ACTIONS,
    ANCHOR_LOGITS,
    ANCHOR_LOGP,
    LOGITS,
    STORE_ROW,
    TARGET_LOGITS,
    TARGET_LOGP,
    VALUES,
)

# These have a row for each policy.
MEANS, SQUARES, STEPS = ADAM_STATE = "means", "squares", "steps"
GRADIENT, STATS, COEFFICIENTS = "gradient", "stats", "coefficients"
IS_STEPPING, IS_GOING = "is_stepping", "is_going"
"""Whether it has rows in this step, and whether it is still within `target_kl`."""
# These choose each policy's minibatch from the batch.
ROWS, SHARES, SEQUENCES, SEQ_LENS = "rows", "shares", "sequences", "seq_lens"

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8


def minibatch(device: LearningDevice, tables: Tables, chosen: Inputs) -> dict[str, Array]:
    """The rows and states that one of `Steps.inputs` chooses."""
    found = {key: each for key, each in chosen.items() if key not in (ROWS, SEQUENCES)}
    found |= {key: device.take(each, chosen[ROWS]) for key, each in tables.columns.items()}
    found |= {key: device.take(each, chosen[SEQUENCES]) for key, each in tables.states.items()}
    if STORE_ROW in found:
        found |= device.take_stored(tables.store, found.pop(STORE_ROW)[..., 0])
    return found


@dataclass(frozen=True, eq=False)
class Programs:
    network: Network
    training: Training
    is_appo: bool
    has_target: bool
    """Whether the update is held close to another policy than the one that sampled. That is APPO's
    target network, or where PPO samples ahead, the network as it is before the update."""

    def evaluate(self, ops: Ops, inputs: Inputs, lengths: Lengths) -> dict[str, Array]:
        """The values, and what any target makes of the actions."""
        target = self.network.forward(ops, inputs, lengths)
        found = {VALUES: target.values()}
        if self.is_appo:
            target = self.network.forward(ops, inputs, lengths, TARGET)
        if self.has_target:
            logits = target.logits()
            found[TARGET_LOGP] = target.distribution(logits).logp(inputs[ACTIONS])
            if self.training.use_kl_loss:
                found[TARGET_LOGITS] = logits
        return found

    def values(self, ops: Ops, inputs: Inputs, lengths: Lengths) -> dict[str, Array]:
        return {VALUES: self.network.forward(ops, inputs, lengths).values()}

    def evaluate_anchor(self, ops: Ops, inputs: Inputs, lengths: Lengths) -> dict[str, Array]:
        """What the network makes of the actions, while it has the anchor's weights."""
        forward = self.network.forward(ops, inputs, lengths)
        logits = forward.logits()
        found = {ANCHOR_LOGP: forward.distribution(logits).logp(inputs[ACTIONS])}
        return found | ({ANCHOR_LOGITS: logits} if self.training.anchor_coeff else {})

    def gradient(self, ops: Ops, inputs: Inputs, lengths: Lengths) -> dict[str, Array]:
        """Each policy's GRADIENT and STATS. Both add up over the parts of a minibatch."""
        shares, given = inputs[SHARES], inputs[COEFFICIENTS]
        coefficients = _coefficients(ops, ops.reshape(given, (given.shape[0], 1, given.shape[1])))

        def mean(rows: Array) -> Array:
            return ops.sum(rows * shares, 1)

        def loss(forward: Forward) -> tuple[Array, Array]:
            current, kl = forward.distribution(forward.logits()), None
            if self.training.use_kl_loss:
                old_logits = inputs[TARGET_LOGITS if self.has_target else LOGITS]
                kl = forward.distribution(old_logits, is_behaviour=not self.has_target).kl(current)
            logp = current.logp(inputs[ACTIONS])
            outputs = PolicyOutputs(logp, forward.values(), current.entropy(), kl)
            losses = (appo_loss if self.is_appo else ppo_loss)(
                ops, outputs, inputs, mean, self.training, coefficients
            )
            if weight := self.training.anchor_coeff:
                pull = weight * mean(current.kl(forward.distribution(inputs[ANCHOR_LOGITS])))
                losses = losses._replace(total_loss=losses.total_loss + pull)
            return losses.total_loss, ops.reshape(
                ops.concat(losses, -1), (given.shape[0], len(losses))
            )

        gradient, stats = self.network.gradient(ops, inputs, lengths, loss)
        return {GRADIENT: gradient, STATS: stats}

    def adam(self, ops: Ops, inputs: Inputs) -> dict[str, Array]:
        """The state after a step along the GRADIENT, by Kingma and Ba's rule."""
        gradient, is_stepping = inputs[GRADIENT], inputs[IS_STEPPING] * inputs[IS_GOING]
        means, squares, steps = (inputs[key] for key in ADAM_STATE)
        if limit := self.training.grad_clip:
            norm = ops.sqrt(ops.sum(gradient * gradient, 1)) + 1e-6
            gradient = gradient * ops.clip(limit / norm, 0.0, 1.0)
        means = ops.lerp(means, gradient, (1 - _BETA_1) * is_stepping)
        squares = ops.lerp(squares, gradient * gradient, (1 - _BETA_2) * is_stepping)
        steps = steps + is_stepping
        count = ops.clip(steps, 1.0, math.inf)
        mean_bias = 1 - ops.exp(count * math.log(_BETA_1))
        root_bias = ops.sqrt(1 - ops.exp(count * math.log(_BETA_2)))
        rate = _coefficients(ops, inputs[COEFFICIENTS]).lr * is_stepping * root_bias / mean_bias
        divisor = ops.sqrt(squares)
        divisor += _EPSILON * root_bias  # In place, where the library can.
        change = means / divisor
        change *= rate
        return {MEANS: means, SQUARES: squares, STEPS: steps} | self.network.moved(inputs, change)

    def step(self, ops: Ops, inputs: Inputs, lengths: Lengths) -> dict[str, Array]:
        """The state after one gradient step, and that step's STATS."""
        found = self.gradient(ops, inputs, lengths)
        return self.adam(ops, {**inputs, **found}) | {STATS: found[STATS]}


def _coefficients(ops: Ops, columns: Array) -> Coefficients:
    return Coefficients(*ops.split(columns, len(Coefficients._fields), -1))
