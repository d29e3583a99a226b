"""All that the rest of the program knows of a back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from harness.config import Experiment
from harness.envs.layout import Layout
from harness.plan import TrialPlan
from harness.runs.checkpoint import Arrays, Snapshot
from harness.sampling.batches import Batch

LOSS_STATS = ("total_loss", "policy_loss", "vf_loss", "entropy", "kl")


@dataclass(frozen=True)
class Job:
    """One trial, ready to run."""

    experiment: Experiment
    layout: Layout
    plan: TrialPlan
    seed: int

    def __deepcopy__(self, memo: Any) -> "Job":
        # RLlib copies its config, with this inside, several times for each policy.
        return self

    def rng(self, *purpose: int) -> np.random.Generator:
        """A stream of its own for each purpose, so that no two seeds or runners share one."""
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=purpose))


class Trainer(Protocol):
    def train(self) -> dict[str, Any]:
        """Sample one batch, learn from it, and report."""

    def snapshot(self) -> Snapshot: ...

    def load_snapshot(self, snapshot: Snapshot) -> None: ...

    def stop(self) -> None: ...


class PolicyLearner(Protocol):
    """One policy's network, optimiser and RLlib loss."""

    def fit(self, batch: Batch, minibatches: Sequence[np.ndarray]) -> dict[str, float]:
        """Take a gradient step on each minibatch, and return the means of LOSS_STATS."""

    def set_coefficients(self, lr: float, entropy: float, kl: float) -> None: ...

    def update_target(self, tau: float) -> None: ...

    def device(self) -> str:
        """Where the weights are: `cpu` or `gpu:0`."""

    def weights(self) -> Arrays:
        """What a runner needs in order to act."""

    def export(self) -> dict[str, Arrays]:
        """The `weights`, the `optimizer` and, for APPO, the `target`."""

    def load(self, parts: dict[str, Arrays]) -> None: ...
