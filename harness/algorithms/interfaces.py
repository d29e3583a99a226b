"""What the trainer and the rollout worker need from a framework, and what a trial needs of them."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from harness import seeding
from harness.algorithms.minibatches import Minibatches, TrainBatch
from harness.config import Experiment
from harness.envs.spec import EnvLayout
from harness.errors import ConfigError
from harness.models.parameters import Parameters
from harness.models.spec import NetworkSpec
from harness.plan import TrialPlan
from harness.runs.checkpoint import Arrays, Snapshot
from harness.sampling.actor import Actor
from harness.sampling.rollout import Columns
from harness.sampling.sampler import Sampler

LOSS_STATS = (
    *("total_loss", "policy_loss", "vf_loss", "entropy", "kl"),
    *("approx_kl", "clip_fraction", "vf_clip_fraction"),
)
"""What every loss function returns, in order."""


@dataclass(frozen=True)
class FastPaths:
    """What the plan has chosen for a trial's policies. The defaults are the plain ways."""

    stacks: tuple[tuple[str, ...], ...] = ()
    """Like policies that learn as one. A stack may hold a single policy."""
    acting_together: tuple[tuple[str, ...], ...] = ()
    """The stacks that also act as one."""
    acting_on_gpu: frozenset[str] = frozenset()
    keeping_bytes: frozenset[str] = frozenset()
    """The policies whose images stay bytes until a network reads them."""
    samples_on_gpu: bool = False
    """Whether a batched environment's tensors stay on the GPU."""
    compiles_on_gpu: bool = False
    """Whether gradient steps on a GPU are CUDA graphs, or compiled by XLA."""
    needs_rllib: bool = True
    needs_framework: bool = True
    """Importing either takes seconds."""

    @property
    def stacked(self) -> set[str]:
        return {name for stack in self.stacks for name in stack}


@dataclass(frozen=True)
class TrialSpec:
    """One trial, ready to run."""

    experiment: Experiment
    layout: EnvLayout
    plan: TrialPlan
    seed: int
    first_iteration: int = 0
    """How many iterations the trial had done when this process started it."""
    channel: str | None = None
    """The key under which its processes report their activity to the driver."""
    paths: FastPaths = field(default_factory=FastPaths)
    visible_gpus: str | None = None
    """The learner's CUDA_VISIBLE_DEVICES, for remote runners that act on its GPU."""
    inputs: object = field(default=None, repr=False, compare=False)
    """Gives each process that receives this the run's files and variables: `sources.Inputs`."""

    def __deepcopy__(self, memo: Any) -> "TrialSpec":
        # RLlib copies its config, with this inside, several times for each policy.
        return self

    @property
    def copies(self) -> int:
        """How many episodes run at once."""
        each = self.layout.worlds.count if self.layout.worlds else self.plan.envs_per_runner
        return max(1, self.plan.env_runners) * each

    def rng(self, *stream: int) -> np.random.Generator:
        return seeding.generator(self.seed, *stream)

    def fresh_rng(self, *stream: int, failures: int = 0) -> np.random.Generator:
        """Like `rng`, but different after a resume or a failure, so that no episode is replayed."""
        is_first_start = not (self.first_iteration or failures)
        return self.rng(*stream, *(() if is_first_start else (self.first_iteration, failures)))

    @property
    def has_fast_paths(self) -> bool:
        return self.experiment.resources.fast_paths

    @property
    def in_framework(self) -> list[str]:
        """The policies that have a model of the framework's."""
        stacked = self.paths.stacked
        return [name for name in self.layout.policies if name not in stacked]

    @property
    def training_layout(self) -> EnvLayout:
        return self.layout.keeping_bytes(self.paths.keeping_bytes)

    def network_of(self, policy: str) -> NetworkSpec:
        return NetworkSpec.of(
            self.layout.policies[policy], self.experiment.settings_of(policy).model
        )

    def parameters_of(self, policy: str) -> Parameters:
        return Parameters(self.network_of(policy), self.experiment.framework)

    def initial_weights_rng(self, policy: str) -> np.random.Generator:
        return self.rng(seeding.Stream.INITIAL_WEIGHTS, list(self.layout.policies).index(policy))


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
