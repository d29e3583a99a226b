"""The learner of one policy, or of a stack of like ones.

Its weights and Adam's moments stay on its device. A batch goes up once, for the values and for all
the gradient steps.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from harness.config.policy import ANCHOR_ITERATIONS
from harness.learning.batch import Batch, Steps
from harness.learning.losses import Coefficients, Losses
from harness.learning.networks import ANCHOR, TARGET, WEIGHTS, LearningDevice, Network
from harness.learning.step import COEFFICIENTS, IS_GOING, MEANS, SQUARES, STEPS, Programs
from harness.models.ops import Array, Program
from harness.plan.trial import TrialSpec
from harness.runs.checkpoint import Arrays
from harness.sampling import rollout
from harness.sampling.rollout import Columns, Rollout

NEXT_VALUES = "next_values"
_ESTIMATED = rollout.VALUES, rollout.ADVANTAGES, rollout.VALUE_TARGETS
_LEARNED_FROM = *_ESTIMATED, rollout.TARGET_LOGP, rollout.TARGET_LOGITS, rollout.ANCHOR_LOGITS
_APPROX_KL = Losses._fields.index("approx_kl")

Estimator = Callable[[dict[str, Columns]], dict[str, Rollout]]
"""From what a learner has evaluated, each policy's rollout with its advantages."""


class Update(NamedTuple):
    rollout: Rollout
    """With its advantages."""
    coefficients: Coefficients
    rng: np.random.Generator
    """For the minibatches."""


class Learner(ABC):
    failure: str | None = None
    """Which fast path it has given up, and why."""

    def __init__(
        self, spec: TrialSpec, names: Sequence[str], network: Network, device: LearningDevice
    ) -> None:
        self.names, self.network, self.device = list(names), network, device
        self.training = spec.experiment.settings_of(names[0]).training
        self._is_appo = spec.experiment.algorithm == "APPO"
        self._programs = Programs(
            network, self.training, self._is_appo, self._is_appo or spec.plan.sample_ahead > 0
        )
        self._size = sum(map(math.prod, network.shapes))
        for key, width in ((MEANS, self._size), (SQUARES, self._size), (STEPS, 1)):
            network.state.put(key, np.zeros((len(names), width), np.float32))
        self._anchors: dict[str, Arrays] = {}
        """Each policy's moving average of its earlier weights."""
        self.progress = 0, 0
        """How many of the update's gradient steps are taken, and of how many. For other threads."""

    def load(self, rollouts: Mapping[str, Rollout]) -> Batch:
        return Batch(list(map(rollouts.get, self.names)), self.network, self.device)

    def evaluate(self, batch: Batch) -> dict[str, Columns]:
        """For each policy, what `Programs.evaluate` gives for its rows, and their NEXT_VALUES."""
        return self._by_policy(self._programs.evaluate, batch)

    def evaluate_anchors(self, batch: Batch) -> dict[str, Columns]:
        weights = [self._anchors.get(name) or self.get_weights(name) for name in self.names]
        with self.network.with_weights(weights):
            return self._by_policy(self._programs.evaluate_anchor, batch)

    def move_anchor(self, name: str) -> None:
        """Take the weights into their moving average."""
        training, anchor = self.training, self._anchors.get(name, {})
        share = 1 / (training.anchor_iterations if training.anchor_coeff else ANCHOR_ITERATIONS)
        self._anchors[name] = {
            key: anchor[key] + share * (array - anchor[key])
            if anchor and array.dtype.kind == "f"
            else array
            for key, array in self.get_weights(name).items()
        }

    def update(
        self, batch: Batch, updates: Mapping[str, Update], estimate_again: Estimator | None = None
    ) -> dict[str, dict[str, float]]:
        """Learn from the batch. Returns each policy's mean Losses, and its `gradient_steps`."""
        device, epochs = self.device, self.training.num_epochs
        self._add(batch, {name: each.rollout for name, each in updates.items()}, _LEARNED_FROM)
        unused = next(iter(updates.values()))._replace(rng=np.random.default_rng(0))
        every = [updates.get(name, unused) for name in self.names]
        steps = batch.minibatches(self.training, [each.rng for each in every])
        coefficients = device.upload(np.array([each.coefficients for each in every], np.float32))

        # Reading a number waits for the device, so only these two make it stop between epochs.
        target_kl = None if self._is_appo else self.training.target_kl
        stride = len(steps) // epochs if target_kl or estimate_again else len(steps)
        is_going = np.ones(len(every))
        counts, sums = np.zeros(len(every)), np.zeros((len(every), len(Losses._fields)))
        is_stepping, self.progress = steps.is_stepping(), (0, len(steps))
        take, given = self._stepper(batch, steps), dict[str, Array]()
        for start in range(0, len(steps), stride):
            if start and estimate_again:
                values = self._by_policy(self._programs.values, batch)
                self._add(batch, estimate_again(values), _ESTIMATED)
            if not (given and is_going.all()):
                flags = device.upload(is_going[:, None].astype(np.float32))
                given = {COEFFICIENTS: coefficients, IS_GOING: flags}
            stats = take(range(start, start + stride), given) * is_going[:, None]
            taken = is_stepping[start : start + stride].sum(axis=0) * is_going
            counts, sums = counts + taken, sums + stats
            is_going = is_going * (taken > 0)
            if target_kl:
                is_going *= stats[:, _APPROX_KL] <= target_kl * taken
            if not is_going.any():
                break
        self._after_update(batch, steps)
        return {
            name: dict(zip(Losses._fields, (total / count).tolist(), strict=True))
            | {"gradient_steps": int(count)}
            for name, count, total in zip(self.names, counts, sums, strict=True)
            if name in updates
        }

    def update_target(self, tau: float, names: Sequence[str]) -> None:
        if self._is_appo:
            self.network.update_target(tau * np.isin(self.names, names))

    def get_weights(self, name: str) -> Arrays:
        return self.network.get(WEIGHTS, self.names.index(name))

    def get_state(self, name: str) -> dict[str, Arrays]:
        """The `weights`, the `optimizer`, any `anchor` and, for APPO, the `target`."""
        network, policy = self.network, self.names.index(name)
        optimizer = {STEPS: np.array(network.state.on_host(STEPS)[policy, 0], np.int64)}
        for kind in (MEANS, SQUARES):
            moments = network.state.row(kind, policy, network.shapes)
            optimizer |= {f"{kind}/{index}": each for index, each in enumerate(moments)}
        state = {WEIGHTS: network.get(WEIGHTS, policy), "optimizer": optimizer}
        if name in self._anchors:
            state[ANCHOR] = self._anchors[name]
        return state | ({TARGET: network.get(TARGET, policy)} if self._is_appo else {})

    def set_state(self, name: str, state: dict[str, Arrays]) -> None:
        """Only the `weights` are required. A moment that is missing starts afresh."""
        network, policy = self.network, self.names.index(name)
        network.set(WEIGHTS, policy, state[WEIGHTS])
        self._anchors.pop(name, None)
        if ANCHOR in state:
            self._anchors[name] = state[ANCHOR]
        if self._is_appo and TARGET in state:
            network.set(TARGET, policy, state[TARGET])
        else:
            self.update_target(1.0, [name])
        optimizer = {STEPS: np.zeros(())}
        for kind in (MEANS, SQUARES):
            optimizer |= {f"{kind}/{n}": np.zeros(shape) for n, shape in enumerate(network.shapes)}
        for key, array in state.get("optimizer", {}).items():
            if key not in optimizer or array.shape != optimizer[key].shape:
                raise ValueError(f"the optimiser's {key} fits no weight")
            optimizer[key] = array
        for kind in (STEPS, MEANS, SQUARES):
            own = [array for key, array in optimizer.items() if key.startswith(kind)]
            network.state.put_row(kind, policy, own)

    def _add(self, batch: Batch, rollouts: Mapping[str, Rollout], keys: Sequence[str]) -> None:
        added = [rollouts[name].columns for name in self.names if name in rollouts]
        keys = [key for key in keys if key in added[0] and self.network.reads(key)]
        batch.add([{key: columns[key] for key in keys} for columns in added])

    def _by_policy(self, program: Program, batch: Batch) -> dict[str, Columns]:
        found: dict[str, Columns] = {name: {} for name in self.names}
        steps, outputs = self._evaluate(program, batch)
        for key, values in outputs.items():
            are_logits = key in (rollout.TARGET_LOGITS, rollout.ANCHOR_LOGITS)
            for columns, (own, following) in zip(
                found.values(), batch.by_policy(steps, values), strict=True
            ):
                columns[key] = own if are_logits else own[:, 0]
                if key == rollout.VALUES:
                    columns[NEXT_VALUES] = following[:, 0]
        return found

    @abstractmethod
    def _evaluate(self, program: Program, batch: Batch) -> tuple[Steps, Columns]:
        """Steps with every row, and the program's outputs in the order of those."""

    @abstractmethod
    def _stepper(
        self, batch: Batch, steps: Steps
    ) -> Callable[[range, dict[str, Array]], np.ndarray]:
        """A function that takes some of the steps with more inputs, and sums their STATS."""

    def _after_update(self, batch: Batch, steps: Steps) -> None:  # noqa: B027
        pass
