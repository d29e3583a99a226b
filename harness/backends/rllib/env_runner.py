"""What both back ends add to RLlib's environment runners."""

import logging
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from harness import activity, usercode
from harness.algorithms.interfaces import TrialSpec
from harness.backends.rllib import activity_channel
from harness.backends.rllib.env import RLlibEnv
from harness.envs.vector.env import MultiAgentVectorEnv, make_envs, normalizers_for
from harness.envs.vector.episode_stats import EpisodeStats
from harness.envs.vector.normalizer import Normalizer, RunningMeanStd
from harness.errors import TrialError, explain, is_sigterm
from harness.models.numpy_mlp import DenseWeights, NumpyMlpActor, is_dense
from harness.runs.checkpoint import Arrays
from harness.sampling.actor import Actor
from harness.sampling.collector import Collector
from harness.sampling.rollout import Columns, join_by_policy
from harness.seeding import seeded_globally
from harness.serving.collector import ExternalCollector

ENV_SEEDS, ACTIONS, EVALUATION, MINIBATCHES, GLOBAL_STREAMS = range(5)
"""The purposes that random streams are drawn for."""
MAX_EXTRA_BATCHES = 4
"""That a last batch may grow by, for its episodes to end. Some never do."""


class SamplingFault(TrialError):
    """The environment raised or misbehaved, and a new copy of it may not."""


@dataclass(frozen=True)
class PolicyWeights:
    """What a runner needs from the learner."""

    weights: dict[str, Arrays]
    moments: dict[str, RunningMeanStd]


@dataclass(frozen=True)
class RolloutResult:
    """A runner's part of a batch."""

    columns: dict[str, Columns]
    episode_stats: EpisodeStats
    moments: dict[str, RunningMeanStd]
    rllib_metrics: list[Any] = field(default_factory=list)
    unmasked: set[str] = field(default_factory=set)
    """The policies that were given an action mask, and could not apply it."""
    cuts_episodes: bool = False


class Runner:
    """A mixin for RLlib's runner class. A back end supplies the methods at the end."""

    config: Any
    worker_index: int
    _collector: Collector | ExternalCollector | None = None
    _vector_envs: Sequence[MultiAgentVectorEnv] = ()

    @property
    def spec(self) -> TrialSpec:
        spec: TrialSpec = self.config.env_config["job"]
        return spec

    def collect(
        self, steps: int, policy_weights: PolicyWeights, faults: int = 0, is_last: bool = False
    ) -> RolloutResult:
        """`is_last` says that the environments are closed next, so their episodes should end."""
        activity_channel.post_to(self.spec.channel, self.worker_index)
        with (
            _faults_explained(self._abandon),
            activity.doing(lambda: self._progress(steps)),
            self.acting(),
        ):
            self._learn_of(policy_weights, self._normalizers)
            if not self._vector_envs and not self._collector:
                self._open(faults)
            if self._collector:
                self._refresh_actors()
            columns = self._sample_columns(steps, is_last)
        moments = {name: normalizer.drain() for name, normalizer in self._normalizers.items()}
        metrics = [] if self._collector else self.rllib_metrics()
        policies, episode_stats = self.spec.layout.all_policies, self._episode_stats.drain()
        actors = self._actors if self._collector else {}
        unmasked = {name for name in episode_stats.masks_seen if policies[name].masked is None}
        unmasked |= {name for name, each in actors.items() if getattr(each, "ignores_masks", False)}
        cuts = is_last and isinstance(self._collector, Collector) and self._collector.is_mid_episode
        return RolloutResult(columns, episode_stats, moments, metrics, unmasked, cuts)

    def evaluate(self, episodes: int, policy_weights: PolicyWeights) -> EpisodeStats | None:
        """Play whole episodes without exploration, from the same seeds each time.

        None if the run was stopped before they ended.
        """
        spec, episode_stats = self.spec, EpisodeStats()

        def progress() -> str:
            ended, steps = len(episode_stats.episodes), episode_stats.env_steps
            return (
                f"evaluating: an evaluation episode has not ended yet; {ended} of {episodes} "
                f"have, in {steps:,} steps"
            )

        normalizers = normalizers_for(spec.experiment, spec.layout, learning=False)
        self._learn_of(policy_weights, normalizers)
        actors, rng = self._evaluators
        self._refresh_actors(actors)
        size = min(episodes, spec.plan.envs_per_runner)
        rng.bit_generator.state = spec.rng(EVALUATION, ACTIONS).bit_generator.state
        *seeds, global_seed = _seeds(spec.rng(EVALUATION), size + 1)
        with (
            seeded_globally(global_seed),
            _faults_explained(lambda: None),
            activity.doing(progress, is_optional=True),
            self.acting(),
        ):
            envs = make_envs(spec.experiment, range(size), runners=spec.plan.env_runners)
            vector_env = MultiAgentVectorEnv(
                envs,
                spec.layout,
                spec.experiment,
                episode_stats=episode_stats,
                normalizers=normalizers,
            )
            with closing(vector_env):
                player = Collector(
                    vector_env, actors, spec.experiment, seeds, explore=False, record=False
                )
                for played in range(0, episodes, size):
                    player.collect(min(size, episodes - played), whole_episodes=True)
            return episode_stats
        return None

    def seed_global_streams(self, faults: int = 0) -> None:
        """RLlib's seed plus runner's number would be shared by other seeds, and by a resume."""
        (seed,) = _seeds(self.spec.fresh_rng(GLOBAL_STREAMS, self.worker_index, faults=faults), 1)
        random.seed(seed)
        np.random.seed(seed)
        self.seed_framework(seed)

    def close_envs(self) -> None:
        if isinstance(self._collector, ExternalCollector):
            self._collector.close()
        for vector_env in self._vector_envs:
            vector_env.close()

    def _abandon(self) -> None:
        with suppress(Exception):
            self.close_envs()
        self._vector_envs, self._collector = (), None
        self._episode_stats.drain()

    @cached_property
    def _episode_stats(self) -> EpisodeStats:
        return EpisodeStats()

    @cached_property
    def _normalizers(self) -> dict[str, Normalizer]:
        return normalizers_for(self.spec.experiment, self.spec.layout, learning=True)

    @cached_property
    def _actors(self) -> Mapping[str, Actor]:
        return self._make_actors(self.spec.fresh_rng(ACTIONS, self.worker_index))

    @cached_property
    def _evaluators(self) -> tuple[Mapping[str, Actor], np.random.Generator]:
        """Actors with a stream of their own, so that evaluating does not change the training."""
        rng = np.random.default_rng()
        return self._make_actors(rng), rng

    def _make_actors(self, rng: np.random.Generator) -> Mapping[str, Actor]:
        actors: dict[str, Actor] = {}
        for name, layout in self.spec.layout.policies.items():
            model = self.spec.experiment.settings_of(name).model
            dense = is_dense(model, layout)
            actors[name] = (
                NumpyMlpActor(model, layout, rng) if dense else self.make_actor(name, rng)
            )
        return actors

    def _learn_of(self, policy_weights: PolicyWeights, normalizers: dict[str, Normalizer]) -> None:
        self.load_weights(policy_weights.weights)
        for name, moments in policy_weights.moments.items():
            normalizers[name].shared = moments

    def _progress(self, steps: int) -> str:
        if (taken := self._episode_stats.env_steps) > steps:
            return f"waiting for an episode to end, {taken - steps:,} steps past its {steps:,}"
        return f"sampling step {taken:,} of {steps:,}"

    def _refresh_actors(self, actors: Mapping[str, Actor] | None = None) -> None:
        for name, actor in (actors or self._actors).items():
            if isinstance(actor, NumpyMlpActor):
                actor.weights = self.dense_weights(name)

    def _open(self, faults: int) -> None:
        spec, index = self.spec, self.worker_index
        self.seed_global_streams(faults)
        if spec.experiment.env.is_external:
            self._collector = ExternalCollector(
                spec.layout, spec.experiment, self._actors, self._episode_stats, self._normalizers
            )
            return
        count = spec.plan.envs_per_runner
        seeds = _seeds(spec.fresh_rng(ENV_SEEDS, index, faults=faults), count)
        usercode.unblock_signals()
        envs = make_envs(spec.experiment, range(count), index, spec.plan.env_runners)
        groups = [envs] if spec.plan.sampler == "columnar" else [[env] for env in envs]
        self._vector_envs = [
            MultiAgentVectorEnv(
                group,
                spec.layout,
                spec.experiment,
                episode_stats=self._episode_stats,
                normalizers=self._normalizers,
            )
            for group in groups
        ]
        if spec.plan.sampler == "columnar":
            self._collector = Collector(self._vector_envs[0], self._actors, spec.experiment, seeds)
        else:
            for env, vector_env, seed in zip(
                self.rllib_envs(), self._vector_envs, seeds, strict=True
            ):
                env.attach(vector_env, seed)

    def _sample_columns(self, steps: int, is_last: bool) -> dict[str, Columns]:
        options = self.spec.experiment.rllib.env_runners
        whole = options.batch_mode == "complete_episodes"
        longest = (options.rollout_fragment_length or math.inf) * self.spec.plan.envs_per_runner
        samples, taken = [], 0
        while taken < steps:
            piece = int(min(steps - taken, longest))
            if self._collector:
                samples.append(self._collector.collect(piece, whole_episodes=whole))
                taken = self._episode_stats.env_steps
            else:
                sample, count = self.rllib_columns(piece)
                samples.append(sample)
                taken += count
        if is_last and isinstance(self._collector, Collector):
            samples.append(self._collector.collect(0, extra_steps=MAX_EXTRA_BATCHES * steps))
        columns = join_by_policy(samples)
        if not self._collector:
            # RLlib's sampler may run a step ahead of what it has handed over.
            self._episode_stats.env_steps = taken
            self._episode_stats.agent_steps = sum(map(len, columns.values()))
        return columns

    def make_actor(self, policy: str, rng: np.random.Generator) -> Actor:
        raise NotImplementedError

    def acting(self) -> AbstractContextManager[None]:
        """Around the forward passes of sampling."""
        return nullcontext()

    def seed_framework(self, seed: int) -> None:
        raise NotImplementedError

    def dense_weights(self, policy: str) -> DenseWeights:
        raise NotImplementedError

    def load_weights(self, weights: dict[str, Arrays]) -> None:
        raise NotImplementedError

    def rllib_envs(self) -> list[RLlibEnv]:
        raise NotImplementedError

    def rllib_columns(self, steps: int) -> tuple[dict[str, Columns], int]:
        """About so many steps from RLlib's own sampler, and how many they are."""
        raise NotImplementedError

    def rllib_metrics(self) -> list[Any]:
        """What RLlib's sampler and the user's callbacks have logged since the last call."""
        raise NotImplementedError


@contextmanager
def _faults_explained(clean_up: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        if is_sigterm(error):
            raise
        # The user's exception class may not exist, or unpickle, in the process that is told.
        logging.getLogger(__name__).exception("Sampling failed")
        clean_up()
        raise (TrialError if isinstance(error, TrialError) else SamplingFault)(
            explain(error)
        ) from None


def _seeds(rng: np.random.Generator, count: int) -> list[int]:
    return [int(seed) for seed in rng.integers(2**31, size=count)]
