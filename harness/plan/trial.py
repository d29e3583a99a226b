"""One trial, as the checks and the plan have settled it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness import seeding
from harness.config import Experiment
from harness.envs.layout import EnvLayout
from harness.models.spec import NetworkSpec
from harness.plan.resources import TrialPlan


@dataclass(frozen=True)
class FastPaths:
    """What the plan has chosen for a trial's policies. The defaults are the plain ways."""

    stacks: tuple[tuple[str, ...], ...] = ()
    """Like policies that learn as one."""
    learning_in_onnx: frozenset[str] = frozenset()
    """The policies whose learner needs no framework."""
    acting_together: tuple[tuple[str, ...], ...] = ()
    """The stacks that also act as one."""
    acting_on_gpu: frozenset[str] = frozenset()
    keeping_bytes: frozenset[str] = frozenset()
    """The policies whose images stay bytes until a network reads them."""
    samples_on_gpu: bool = False
    """Whether a batched environment's tensors stay on the GPU."""
    compiles_on_gpu: bool = False
    """Whether gradient steps on a GPU are CUDA graphs, or compiled by XLA."""
    needs_rllib: bool = False
    needs_framework: bool = True
    """Importing either takes seconds."""
    runners_need_framework: bool = True
    """Whether a remote runner acts with the framework, or has an environment that uses it."""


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
        """The policies that have an RLModule or a TFModelV2: the user's, or ours for RLlib."""
        custom = {
            name: self.experiment.settings_of(name).model.custom for name in self.layout.policies
        }
        return [name for name in custom if custom[name] or self.paths.needs_rllib]

    @property
    def stacks(self) -> list[tuple[str, ...]]:
        """All the other policies, as they learn: together or alone."""
        taken = {*self.in_framework, *(name for each in self.paths.stacks for name in each)}
        return [
            *self.paths.stacks,
            *((name,) for name in self.layout.policies if name not in taken),
        ]

    @property
    def training_layout(self) -> EnvLayout:
        return self.layout.keeping_bytes(self.paths.keeping_bytes)

    def network_of(self, policy: str) -> NetworkSpec:
        return NetworkSpec.of(
            self.layout.policies[policy], self.experiment.settings_of(policy).model
        )

    def initial_weights_rng(self, policy: str) -> np.random.Generator:
        return self.rng(seeding.Stream.INITIAL_WEIGHTS, list(self.layout.policies).index(policy))
