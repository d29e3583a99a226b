"""All that the rest of the program knows of a back end."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from harness.algorithms.minibatches import TrainBatch
from harness.config import Experiment
from harness.envs.spec import EnvLayout
from harness.errors import ConfigError
from harness.plan import TrialPlan
from harness.runs.checkpoint import Arrays, Snapshot
from harness.sampling.actor import Actor

LOSS_STATS = ("total_loss", "policy_loss", "vf_loss", "entropy", "kl")


@dataclass(frozen=True)
class TrialSpec:
    """One trial, ready to run."""

    experiment: Experiment
    layout: EnvLayout
    plan: TrialPlan
    seed: int
    first_iteration: int = 0
    """How many iterations it had done when this process took it up."""
    channel: str | None = None
    """Where its processes post what they are doing."""

    def __deepcopy__(self, memo: Any) -> "TrialSpec":
        # RLlib copies its config, with this inside, several times for each policy.
        return self

    def rng(self, *purpose: int) -> np.random.Generator:
        """A stream of its own for each purpose, so that no two seeds or runners share one."""
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=purpose))

    def fresh_rng(self, *purpose: int, faults: int = 0) -> np.random.Generator:
        """The same, but new after a resume or a fault, so that no episode is played again."""
        is_first = not (self.first_iteration or faults)
        return self.rng(*purpose, *(() if is_first else (self.first_iteration, faults)))


@contextmanager
def explain_weight_mismatch(policy: str) -> Iterator[None]:
    """Around the loading of stored weights."""
    try:
        yield
    except (ValueError, RuntimeError, KeyError) as error:
        raise ConfigError(
            f"The stored weights of policy {policy} do not fit its model, so the model's code or "
            f"settings or the environment's spaces have changed: {error!s:.400}"
        ) from None


class Algorithm(Protocol):
    def train(self) -> dict[str, Any]:
        """Sample one batch, learn from it, and report."""

    def snapshot(self) -> Snapshot: ...

    def load_snapshot(self, snapshot: Snapshot) -> None: ...

    def stop(self) -> None: ...


class InferenceModel(Protocol):
    """One policy's network, outside any algorithm."""

    def load(self, weights: Arrays) -> None: ...

    def actor(self) -> Actor: ...

    def to_onnx(self, path: Path) -> None:
        """From `rows` and `state_in_N` to `logits` and `state_out_N`, for any number of agents."""


class PolicyLearner(Protocol):
    """One policy's network, optimiser and RLlib loss."""

    def fit(self, batch: TrainBatch, minibatches: Sequence[np.ndarray]) -> dict[str, float]:
        """Take a gradient step on each minibatch, and return the means of LOSS_STATS."""

    def gradient_steps(self) -> int:
        """A count that rises with each. Another thread may ask while `fit` runs."""

    def set_coefficients(self, lr: float, entropy: float, kl: float) -> None: ...

    def update_target(self, tau: float) -> None: ...

    def device(self) -> str:
        """Where the weights are: `cpu` or `gpu:0`."""

    def weights(self) -> Arrays:
        """What a runner needs in order to act."""

    def export(self) -> dict[str, Arrays]:
        """The `weights`, the `optimizer` and, for APPO, the `target`."""

    def load(self, parts: dict[str, Arrays]) -> None: ...
