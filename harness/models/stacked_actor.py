"""Acts on the CPU with a stacked network: for one policy, or for several in one forward pass."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from harness.envs.vector.global_state import GLOBAL_STATE
from harness.envs.vector.timestep import MEMBER
from harness.models.actor import ActionSampler, ActorOutput, Extras
from harness.models.onnx_program import OnnxProgram
from harness.models.ops import Array, Ops
from harness.models.parameters import Parameters
from harness.models.stacked import ForwardPass, state_keys
from harness.runs.checkpoint import Arrays
from harness.sampling.rollout import OBS
from harness.spaces.actions import ActionCodec
from harness.spaces.masks import MASK


class StackedModel:
    """The weights of one or more policies, for acting. It needs no framework."""

    def __init__(self, parameters: Parameters, actions: ActionCodec, policies: int = 1) -> None:
        self._parameters, self._actions = parameters, actions
        self._weights = [np.zeros((policies, *s), np.float32) for s in parameters.matrix_shapes]

    def member(self, index: int) -> "StackedModel":
        """One of its policies, whose weights it shares."""
        member = StackedModel(self._parameters, self._actions)
        member._weights = [each[index : index + 1] for each in self._weights]
        return member

    def set_weights(self, weights: Arrays) -> None:
        for ours, theirs in zip(self._weights, self._parameters.in_order(weights), strict=True):
            ours[:] = theirs

    def make_actor(self, rng: np.random.Generator) -> "StackedActor":
        return StackedActor(self._parameters, self._weights, ActionSampler(self._actions, rng))


class StackedActor:
    def __init__(
        self, parameters: Parameters, weights: Sequence[np.ndarray], sampler: ActionSampler
    ) -> None:
        """With several policies, the extra MEMBER says whose each observation is."""
        self._parameters, self._policies, self._sample = parameters, len(weights[0]), sampler
        self._weights = {f"weights {index}": each for index, each in enumerate(weights)}
        spec = parameters.spec
        self._state_keys = state_keys(spec, parameters.framework)
        self.initial_state = [np.zeros(spec.state_size, np.float32) for _ in self._state_keys]
        # Acting needs no value, but a recurrent value tower must keep its state up to date.
        self._extras = [GLOBAL_STATE] * bool(spec.critic_inputs and spec.state_size)
        self._program: OnnxProgram | None = None

    def act(
        self, rows: np.ndarray, state: Sequence[np.ndarray], explore: bool, extras: Extras
    ) -> ActorOutput:
        inputs = {OBS: rows} | dict(zip(self._state_keys, state, strict=True))
        inputs |= {key: extras[key] for key in self._extras}
        allowed = extras.get(MASK)
        if self._policies == 1:
            logits, *after = (
                each[0] for each in self._run({k: v[None] for k, v in inputs.items()})
            )
            return ActorOutput(*self._sample(logits, explore, allowed), after)

        grid, order, places, back = _arrangement(extras[MEMBER].tobytes(), self._policies)
        outputs = self._run({key: values.take(grid, axis=0) for key, values in inputs.items()})
        logits, *after = (each.reshape(grid.size, -1).take(places, axis=0) for each in outputs)
        allowed = None if allowed is None else allowed[order]
        # Policy by policy, the draws are those that separate actors would make.
        return ActorOutput(*self._sample(logits, explore, allowed), after).take(back)

    def _run(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        inputs |= self._weights
        self._program = self._program or OnnxProgram(self._forward, inputs)
        return self._program(inputs)

    def _forward(self, ops: Ops, inputs: Mapping[str, Array]) -> list[Array]:
        forward = ForwardPass(ops, self._parameters, [inputs[key] for key in self._weights], inputs)
        return [forward.logits(), *forward.state_after()]


@lru_cache(8)
def _arrangement(members_as_bytes: bytes, policies: int) -> tuple[np.ndarray, ...]:
    """Each policy's rows, padded to one length; the rows sorted by policy; their places in that
    grid; and the order that undoes the sorting."""
    members = np.frombuffer(members_as_bytes, np.int64)
    counts, order = np.bincount(members, minlength=policies), np.argsort(members, kind="stable")
    is_real = np.arange(counts.max()) < counts[:, None]
    grid = np.zeros(is_real.shape, np.int64)
    grid[is_real] = order
    return grid, order, np.flatnonzero(is_real), np.argsort(order)
