"""What the learner needs of a network and of a device, and the built-in network in that form."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from harness.config import Training
from harness.envs.vector.global_state import GLOBAL_STATE
from harness.models.network import ForwardPass, Lengths
from harness.models.ops import Array, Device, Inputs, Ops, Program
from harness.models.spec import NetworkSpec
from harness.runs.checkpoint import Arrays
from harness.sampling import rollout
from harness.spaces.masks import MASK

WEIGHTS, TARGET, ANCHOR = "weights", "target", "anchor"
"""Parts of a checkpoint, and of a learner's state."""


@dataclass(frozen=True)
class Tables:
    """A batch on a device. Each array is a matrix."""

    columns: dict[str, Array]
    states: dict[str, Array]
    """These have a row for each sequence."""
    store: dict[str, Array]
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The shape that each row had."""


class LearningDevice(Device, Protocol):
    def take(self, matrix: Array, rows: Array) -> Array: ...

    def upload_store(self, store: rollout.Store) -> dict[str, Array]: ...

    def take_stored(self, store: Inputs, rows: Array) -> dict[str, Array]: ...


class Framework(LearningDevice, Protocol):
    """PyTorch or TensorFlow, on a CPU or a GPU."""

    compiler: str
    """The name of the fast path that `loop` takes when it is told to compile."""
    is_traced: bool
    """Whether even a plain program must be built again for other Lengths."""

    def loop(
        self,
        program: Program,
        state: Inputs,
        tables: Tables,
        chosen: Inputs,
        steps: range,
        lengths: Lengths,
        *,
        is_compiled: bool,
    ) -> dict[str, Array]:
        """Run a program on each of those steps' minibatches, without waiting for the device.

        Its outputs replace parts of the state, except STATS, which are added to it.
        """

    def can_compile(self, network: NetworkSpec, policies: int, rows: int) -> bool:
        """Whether a step with so many rows for each policy gains by it."""

    def failure_for(self, network: NetworkSpec) -> str | None:
        """Which of its own kernels that network cannot use, and why."""

    def threads_for(self, work: int) -> AbstractContextManager[Any]:
        """A context for passes of about so many multiplications."""


class Forward(Protocol):
    """A forward pass. The axes of its arrays are policies, rows and features."""

    def logits(self) -> Array:
        """With the action mask applied."""

    def values(self) -> Array: ...

    def distribution(self, logits: Array, *, is_behaviour: bool = False) -> Any:
        """As models/distribution.py. A custom model may explore with another than it learns."""


Loss = Callable[[Forward], tuple[Array, Array]]
"""Gives what is to be minimised, and statistics."""


class DeviceState(dict[str, Array]):
    """Matrices that stay on a device, with a row for each policy. None is changed in place."""

    def __init__(self, device: Device) -> None:
        self._device, self._copies = device, dict[str, tuple[Array, np.ndarray]]()

    def on_host(self, key: str) -> np.ndarray:
        """It comes down once, however many policies ask."""
        if key not in self._copies or self._copies[key][0] is not self[key]:
            self._copies[key] = self[key], self._device.download(self[key])
        return self._copies[key][1]

    def put(self, key: str, matrix: np.ndarray) -> None:
        self[key] = self._device.upload(matrix)
        self._copies[key] = self[key], matrix

    def put_row(self, key: str, policy: int, arrays: Sequence[np.ndarray]) -> None:
        matrix = self.on_host(key).copy()
        matrix[policy] = np.concatenate([np.ravel(each) for each in arrays])
        self.put(key, matrix)

    def row(self, key: str, policy: int, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
        parts = np.split(self.on_host(key)[policy].copy(), [*accumulate(map(math.prod, shapes))])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]


class Network(ABC):
    """The networks of a learner's policies, and for APPO their targets."""

    spec: NetworkSpec | None = None
    """None for a custom model."""
    shapes: Sequence[tuple[int, ...]]
    """Of the weights that are trained, in their order in a gradient."""
    state_keys: Sequence[str]
    state: DeviceState
    """What programs get besides a minibatch. The learner keeps Adam's state here too."""
    has_dropout = False
    """Whether the model has dropout, which the learner keeps switched off."""

    @abstractmethod
    def reads(self, column: str) -> bool: ...

    @abstractmethod
    def forward(self, ops: Ops, inputs: Inputs, lengths: Lengths, part: str = WEIGHTS) -> Forward:
        """With the WEIGHTS, or those of the TARGET."""

    @abstractmethod
    def gradient(
        self, ops: Ops, inputs: Inputs, lengths: Lengths, loss: Loss
    ) -> tuple[Array, Array]:
        """A vector for each policy, and the loss's statistics."""

    @abstractmethod
    def moved(self, inputs: Inputs, change: Array) -> dict[str, Array]:
        """Subtract a vector from the weights. Returns the parts of `state` that this changes."""

    @abstractmethod
    def get(self, part: str, policy: int) -> Arrays: ...

    @abstractmethod
    def set(self, part: str, policy: int, arrays: Arrays) -> None: ...

    @abstractmethod
    def update_target(self, taus: np.ndarray) -> None:
        """Move each policy's target that share of the way to its weights."""

    def learning(self) -> AbstractContextManager[Any]:
        """A context for the learner's passes."""
        return nullcontext()

    @contextmanager
    def with_weights(self, weights: Sequence[Arrays]) -> Iterator[None]:
        """A context in which each policy has those in place of its own."""
        own, (other,) = self.get(WEIGHTS, 0), weights  # Only built-in networks are stacked.
        self.set(WEIGHTS, 0, other)
        try:
            yield
        finally:
            self.set(WEIGHTS, 0, own)


class BuiltInNetwork(Network):
    """A stack of one policy or more, whose weights are the rows of one matrix."""

    spec: NetworkSpec

    def __init__(
        self,
        spec: NetworkSpec,
        rngs: Sequence[np.random.Generator],
        training: Training,
        device: Device,
        *,
        is_appo: bool,
    ) -> None:
        self.spec, self.shapes, self.state_keys = spec, [*spec.shapes.values()], spec.state_keys
        self._device, self._precision = device, training.precision
        self._columns = {rollout.OBS, rollout.ACTIONS, rollout.LOGP, rollout.STORE_ROW, MASK}
        self._columns |= {GLOBAL_STATE, rollout.ADVANTAGES, rollout.VALUE_TARGETS}
        self._columns |= {rollout.TARGET_LOGP, rollout.TARGET_LOGITS, rollout.ANCHOR_LOGITS}
        if training.use_kl_loss and not is_appo:
            self._columns.add(rollout.LOGITS)
        initial = _as_rows(spec.initial_weights(rng).values() for rng in rngs)
        self.state = DeviceState(device)
        for part in (WEIGHTS, TARGET) if is_appo else (WEIGHTS,):
            self.state.put(part, initial)

    def reads(self, column: str) -> bool:
        return column in self._columns

    def forward(self, ops: Ops, inputs: Inputs, lengths: Lengths, part: str = WEIGHTS) -> Forward:
        vectors, shapes = inputs[part], self.spec.matrix_shapes
        parts = ops.split(vectors, list(map(math.prod, self.shapes)), 1)
        weights = {
            key: ops.reshape(each, (vectors.shape[0], *shapes[key]))
            for key, each in zip(shapes, parts, strict=True)
        }
        return ForwardPass(ops, self.spec, weights, inputs, lengths, self._precision)

    def gradient(
        self, ops: Ops, inputs: Inputs, lengths: Lengths, loss: Loss
    ) -> tuple[Array, Array]:
        def of_weights(weights: Array) -> tuple[Array, Array]:
            return loss(self.forward(ops, {**inputs, WEIGHTS: weights}, lengths))

        return ops.gradient(of_weights, inputs[WEIGHTS])

    def moved(self, inputs: Inputs, change: Array) -> dict[str, Array]:
        return {WEIGHTS: inputs[WEIGHTS] - change}

    def get(self, part: str, policy: int) -> Arrays:
        return dict(zip(self.spec.shapes, self.state.row(part, policy, self.shapes), strict=True))

    def set(self, part: str, policy: int, arrays: Arrays) -> None:
        self.state.put_row(part, policy, self.spec.in_order(arrays))

    @contextmanager
    def with_weights(self, weights: Sequence[Arrays]) -> Iterator[None]:
        own = self.state[WEIGHTS]
        self.state[WEIGHTS] = self._device.upload(_as_rows(map(self.spec.in_order, weights)))
        try:
            yield
        finally:
            self.state[WEIGHTS] = own

    def update_target(self, taus: np.ndarray) -> None:
        shares = self._device.upload(taus[:, None].astype(np.float32))
        self.state[TARGET] = shares * self.state[WEIGHTS] + (1 - shares) * self.state[TARGET]


def _as_rows(policies: Iterable[Iterable[np.ndarray]]) -> np.ndarray:
    return np.stack([np.concatenate(list(map(np.ravel, each))) for each in policies])
