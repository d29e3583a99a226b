"""What the trainer and the rollout worker need from a framework, and what a trial needs of them."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from harness.errors import ConfigError
from harness.learning.minibatches import Minibatches, TrainBatch
from harness.models.actor import Actor
from harness.plan.resources import TrialPlan
from harness.plan.trial import TrialSpec
from harness.runs.checkpoint import Arrays, Snapshot
from harness.sampling.rollout import Columns
from harness.sampling.sampler import Sampler

LOSS_STATS = (
    *("total_loss", "policy_loss", "vf_loss", "entropy", "kl"),
    *("approx_kl", "clip_fraction", "vf_clip_fraction"),
)
"""What every loss function returns, in order."""


class Coefficients(NamedTuple):
    """The settings of an update that change during training."""

    lr: float
    entropy: float
    kl: float


class Update(NamedTuple):
    """The arguments of `Learner.update`."""

    batch: TrainBatch
    minibatches: Minibatches
    coefficients: Coefficients


class JointLearner(Protocol):
    def update(self, updates: Mapping[str, Update]) -> dict[str, dict[str, float]]:
        """As `Learner.update`, for several policies at once."""


class Learner(Protocol):
    """One policy's network and optimiser, and for APPO its target network."""

    @property
    def stack(self) -> JointLearner | None:
        """What it learns in, together with the policies that are like it."""

    @property
    def fast_path_failure(self) -> str | None:
        """Which fast path it has given up, and why."""

    @property
    def has_dropout(self) -> bool:
        """Whether the model has dropout that the learner keeps switched off."""

    @property
    def max_seq_len(self) -> int | None:
        """The longest sequence that a custom model takes. The built-in network takes any."""

    def states_after(self, batch: TrainBatch) -> list[np.ndarray]:
        """The recurrent state at the end of sequences that have no padding."""

    def evaluate(self, batch: TrainBatch) -> Columns:
        """The VALUES of the rows, and for APPO their TARGET_LOGP and TARGET_LOGITS."""

    def update(
        self, batch: TrainBatch, minibatches: Minibatches, coefficients: Coefficients
    ) -> dict[str, float]:
        """Take a gradient step on each minibatch, and return the means of LOSS_STATS.

        With `target_kl`, it stops after an epoch whose mean `approx_kl` is above that.
        """

    def gradient_steps(self) -> int:
        """A running count. Another thread may read it during `update`."""

    def update_target(self, tau: float) -> None: ...

    def device(self) -> str:
        """Where the weights are: `cpu` or `gpu:0`."""

    def get_weights(self) -> Arrays: ...

    def get_state(self) -> dict[str, Arrays]:
        """The `weights`, the `optimizer` and, for APPO, the `target`."""

    def set_state(self, state: dict[str, Arrays]) -> None:
        """Only the `weights` are required."""


class InferenceModel(Protocol):
    """One policy's network, for acting."""

    def set_weights(self, weights: Arrays) -> None:
        """Its actors use the new weights from then on."""

    def make_actor(self, rng: np.random.Generator) -> Actor: ...

    def to_onnx(self, path: Path) -> None:
        """From `rows` and `state_in_N` to `logits` and `state_out_N`, for any number of agents."""


class Backend(Protocol):
    """A framework. Each one's backend.py is a module with these functions."""

    def limit_resources(self, plan: TrialPlan) -> None:
        """Keep this process to the threads and GPU memory that the plan allows."""

    def seed(self, seed: int) -> None: ...

    def acting(self) -> AbstractContextManager[None]:
        """A context for the forward passes of sampling."""

    def on_cpu(self) -> AbstractContextManager[Any]:
        """A context in which models are built and run on the CPU, whatever the machine has."""

    def build_inference_model(
        self, spec: TrialSpec, policy: str, on_gpu: bool = False
    ) -> InferenceModel: ...

    def tensor_sampler(self, spec: TrialSpec, *arguments: Any) -> Sampler:
        """Only PyTorch has one: see TensorSampler."""

    def stack_device(self, spec: TrialSpec, step: Any) -> Any:
        """The StackDevice that runs a StackStep on the GPU."""

    def build_policy(self, spec: TrialSpec, policy: str) -> tuple[Learner, InferenceModel]:
        """A learner on the planned device, and a model for a worker in the same process."""


class Algorithm(Protocol):
    """What a Tune trial runs: a Trainer, inside RLlib's Algorithm if it needs that."""

    def train(self) -> dict[str, Any]: ...

    def snapshot(self) -> Snapshot: ...

    def load_snapshot(self, snapshot: Snapshot) -> None: ...

    def stop(self) -> None: ...


@contextmanager
def explain_weight_mismatch(policy: str) -> Iterator[None]:
    """Turn a mismatch while loading weights into a ConfigError that names the policy."""
    try:
        yield
    except (ValueError, RuntimeError, KeyError) as error:
        raise ConfigError(
            f"The stored weights of policy {policy} do not fit its model, so the model's code or "
            f"settings or the environment's spaces have changed: {error!s:.400}"
        ) from None
