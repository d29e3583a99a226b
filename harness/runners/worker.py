"""Holds copies of the environment and of the policies, and samples or evaluates on request."""

import copy
import logging
import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from harness import activity
from harness.envs.adapters import EnvAdapter
from harness.envs.schedule import EnvVariant, evaluation_variant
from harness.envs.vector.env import MultiAgentVectorEnv, normalizers_for
from harness.envs.vector.episode_stats import Episode, EpisodeStats
from harness.envs.vector.normalizer import Normalizer, RunningMeanStd
from harness.errors import FastPathError, TrialError, explain, is_sigterm
from harness.models.actor import ActingModel, Actor, ZeroCriticInput
from harness.plan.trial import TrialSpec
from harness.processes import last_words
from harness.runners.envs import WorkerEnvs
from harness.runners.models import Backend, WorkerModels
from harness.runs.checkpoint import Arrays
from harness.sampling.collector import Collector
from harness.sampling.rollout import Rollout, concatenate_by_policy
from harness.sampling.sampler import Sampler
from harness.seeding import Stream, draw_seeds, seeded_globally
from harness.selfplay.opponents import Matchmaking, OpponentPool, Opponents

MAX_EXTRA_BATCHES = 4
"""How many batches' worth of steps a last batch may add to end its episodes. Some never end."""

SamplerFactory = Callable[[Sequence[MultiAgentVectorEnv], Sequence[int]], Sampler]
"""Makes RLlib's sampler from environments of one copy each, and their seeds."""


class SamplingFault(TrialError):
    """The environment raised or misbehaved. A new copy of it may work."""


@dataclass(frozen=True)
class PolicyWeights:
    """What a rollout worker needs from the trainer."""

    weights: dict[str, Arrays]
    observation_stats: dict[str, RunningMeanStd]
    stage: int = 0
    """The stage of the curriculum in which new episodes begin."""
    matchmaking: Matchmaking | None = None
    episodes: int = 0
    """How many the trial has had, for a new copy of the environment to go on from."""
    gammas: dict[str, float] = field(default_factory=dict)
    """Of each policy's critic."""
    stagger: int = 0
    """If the trial's copies are to spread out over an episode, that episode's length."""


@dataclass(frozen=True)
class Evaluation:
    """A request for whole episodes that are not learned from."""

    episodes: int
    stream: tuple[int, ...] = (Stream.EVALUATION,)
    """Which seeds they get."""
    after: int = 0
    """How many episodes of the same series have been played."""
    as_in_training: bool = False
    """Whether to leave out `evaluation.args` and `evaluation.explore`."""

    def split(self, count: int) -> list["Evaluation"]:
        each, extra = divmod(self.episodes, count)
        return [
            replace(self, episodes=each + (part < extra), stream=(*self.stream, part + 1))
            for part in range(count)
        ]


@dataclass(frozen=True)
class RolloutResult:
    """A train batch, or one worker's part of it."""

    rollouts: dict[str, Rollout]
    episode_stats: EpisodeStats
    observation_stats: dict[str, RunningMeanStd]
    """Of the observations in this result alone."""
    cuts_episodes: bool = False
    callback_metrics: list[Any] = field(default_factory=list)
    parts: int = 1
    """How many workers' results are merged in it."""
    stage: int = 0
    fast_path_failures: set[str] = field(default_factory=set)
    seconds: float = 0.0
    """What a worker spent on it, as a mean over the parts."""

    @staticmethod
    def merge(parts: Sequence["RolloutResult"]) -> "RolloutResult":
        episode_stats = EpisodeStats()
        for part in parts:
            episode_stats.add(part.episode_stats)
        return RolloutResult(
            concatenate_by_policy([part.rollouts for part in parts]),
            episode_stats,
            {
                name: sum((part.observation_stats[name] for part in parts[1:]), first)
                for name, first in parts[0].observation_stats.items()
            },
            any(part.cuts_episodes for part in parts),
            [entry for part in parts for entry in part.callback_metrics],
            len(parts),
            fast_path_failures={each for part in parts for each in part.fast_path_failures},
            seconds=sum(part.seconds for part in parts) / len(parts),
        )


class RolloutWorker:
    def __init__(
        self,
        spec: TrialSpec,
        backend: Backend | None,
        models: Mapping[str, ActingModel],
        index: int = 0,
        make_rllib_sampler: SamplerFactory | None = None,
        on_new_envs: Callable[[Sequence[EnvAdapter]], None] = lambda _: None,
    ) -> None:
        """`models` are those of `spec.in_framework`. `index` is 0 in the trainer's
        process, and from 1 up in remote runners."""
        self.spec, self._backend, self._index = spec, backend, index
        self._acting = backend.acting if backend else nullcontext
        self.models = WorkerModels(spec, backend, models)
        self._make_rllib_sampler = make_rllib_sampler
        self._is_closed = self._is_sampling = self._is_remake_due = False
        self._episode_stats = EpisodeStats()
        self._normalizers = normalizers_for(spec.experiment, spec.layout, learning=True)
        # These are made on first use: a local worker beside remote ones only ever evaluates.
        self._envs = WorkerEnvs(
            spec,
            index,
            partial(
                MultiAgentVectorEnv,
                layout=spec.training_layout,
                experiment=spec.experiment,
                episode_stats=self._episode_stats,
                normalizers=self._normalizers,
                groups=spec.paths.acting_together,
                all_worlds=True,
            ),
            on_new_envs,
        )
        self._sampler: Sampler | None = None
        self._fragments: list[dict[str, Rollout]] = []
        self._seconds, self._is_staggered, self._has_rows_ahead = 0.0, False, False
        self._fault: TrialError | None = None
        """Of sampling ahead, for the next request."""
        self._actors: dict[str, Actor] = {}
        self._opponent_pool = OpponentPool(
            self.models.build_another, spec.fresh_rng(Stream.SNAPSHOTS, index)
        )
        # Evaluation has its own generator, so that it does not change what training samples.
        self._evaluation_rng = np.random.default_rng()
        self._evaluation_actors: dict[str, Actor] = {}

    def sample(
        self, steps: int, weights: PolicyWeights, failures: int = 0, is_last: bool = False
    ) -> RolloutResult:
        """So many environment steps: any that were sampled ahead, and the rest by these weights.

        `failures` so far changes the seeds of new environments. `is_last` says that the
        environments will be closed next, so their episodes should be played to the end.
        """
        fault, self._fault = self._fault, None
        if fault:
            raise fault
        with self._sampling(steps):
            self._set_weights(weights, self._normalizers)
            if weights.matchmaking:
                self._opponent_pool.update(weights.matchmaking)
            self._envs.failures, self._envs.episodes = failures, weights.episodes
            if weights.stage != self.stage:
                self._envs.schedule.begin_stage(weights.stage)
                self._episode_stats.mark_outdated()
                if self._sampler:
                    self._sampler.drain_callback_metrics()
                self._is_remake_due |= bool(self.spec.layout.worlds)  # They never all end at once.
            if self._is_remake_due:
                self._close_envs()
            sampler = self._sampler = self._sampler or self._open_sampler()
            for env in self._envs.vector_envs:
                env.late_rewards.found_gammas = weights.gammas
            self._is_sampling, cuts_episodes = True, False
            self._sample_up_to(sampler, steps)
            if is_last:
                last_fragment, cuts_episodes = sampler.finish_episodes(MAX_EXTRA_BATCHES * steps)
                self._fragments.append(last_fragment)
            if weights.stagger and not self._is_staggered:
                self._stagger(sampler, weights.stagger)
        fragments, seconds, self._fragments, self._seconds = self._fragments, self._seconds, [], 0.0
        return RolloutResult(
            concatenate_by_policy(fragments),
            self._episode_stats.drain(),
            {name: normalizer.drain() for name, normalizer in self._normalizers.items()},
            cuts_episodes,
            sampler.drain_callback_metrics(),
            stage=weights.stage,
            fast_path_failures=set(self.models.failures),
            seconds=seconds,
        )

    def sample_ahead(self, steps: int) -> None:
        """Begin the next request with the weights of the last. That request raises any fault."""
        options, sampler = self.spec.experiment.rllib.env_runners, self._sampler
        if not sampler or self._is_remake_due:
            return
        is_in_pieces = options.rollout_fragment_length or options.batch_mode == "complete_episodes"
        try:
            with self._sampling(steps):
                self._is_sampling = True
                if isinstance(sampler, Collector) and not is_in_pieces:
                    sampler.run(steps)  # Its trajectories go on, so they are not cut here.
                    self._envs.vector_envs[0].update_normalizers()
                    self._has_rows_ahead = True
                else:
                    self._sample_up_to(sampler, steps)
        except TrialError as fault:
            self._fault = fault

    @property
    def stage(self) -> int:
        return self._envs.schedule.stage

    def is_outdated(self, index: int) -> bool:
        """Whether that copy's episode began in an earlier stage of the curriculum."""
        return self.stage > 0 and self._envs.adapters[index].is_outdated

    def live_envs(self) -> list[EnvAdapter]:
        """Training's copies of the environment. A worker beside remote runners has none."""
        if (self._index or not self.spec.plan.env_runners) and not self._is_closed:
            self._open_envs()
        return self._envs.adapters

    def remake_envs(self, args: dict[str, Any]) -> None:
        """Give up the running episodes, and build the environments with those `env.args`."""
        self._envs.schedule.base_args = copy.deepcopy(args)
        self._is_remake_due = self._is_sampling  # An episode's hook has to wait for the batch.
        if not self._is_sampling:
            self._close_envs()
            self.live_envs()

    def evaluate(self, request: Evaluation, weights: PolicyWeights) -> list[Episode] | None:
        """Returns None if the run was stopped before the episodes ended."""
        spec, episodes, rng = self.spec, request.episodes, self._evaluation_rng
        stats = EpisodeStats(infos_by_episode=True)
        normalizers = normalizers_for(spec.experiment, spec.layout, learning=False)
        self._set_weights(weights, normalizers)
        # With other arguments, the global state may not fit the critic.
        actors = self._evaluation_actors = self._evaluation_actors or {
            name: ZeroCriticInput(actor, spec.layout.policies[name].critic_inputs)
            for name, actor in self.models.actors(rng).items()
        }
        rng.bit_generator.state = spec.rng(*request.stream, Stream.ACTIONS).bit_generator.state
        # Copies that go through a series of scenarios would all play the first ones.
        size = min(episodes, spec.plan.envs_per_runner) if spec.layout.follows_seed else 1
        *seeds, global_seed = draw_seeds(spec.rng(*request.stream), size + 1)
        variant, greedy = EnvVariant(weights.stage), []
        if not request.as_in_training:
            variant = evaluation_variant(spec.experiment, weights.stage)
            greedy = spec.experiment.greedy(actors)

        def progress() -> str:
            return (
                f"evaluating: an evaluation episode has not ended yet; {len(stats.episodes)} of "
                f"{episodes} have, in {stats.env_steps:,} steps"
            )

        with (
            seeded_globally(global_seed),
            _as_sampling_fault(lambda: None),
            activity.doing(progress, is_optional=True),
            self._acting(),
        ):
            if spec.experiment.env.one_per_process:
                self._close_envs()
            envs = self._envs.for_evaluation(variant, seeds, request.after)
            layout = spec.layout.without_critics()
            env = MultiAgentVectorEnv(
                envs, layout, spec.experiment, episode_stats=stats, normalizers=normalizers
            )
            with closing(env):
                for index, seed in enumerate(seeds):
                    env.reset(index, seed)
                collector = Collector(env, actors, spec.experiment, greedy=greedy)
                for played in range(0, episodes, size):
                    collector.run(min(size, episodes - played))
                    collector.play_to_the_end()
            return stats.episodes
        return None

    def seed_global_generators(self) -> None:
        """RLlib's seed plus worker index would be shared with other seeds, and with a resume."""
        (seed,) = draw_seeds(self._envs.fresh_rng(Stream.GLOBAL_GENERATORS), 1)
        seed_everything(seed, self._backend)

    def close(self) -> None:
        self._is_closed = True
        try:
            self._close_envs()
        except SystemExit as error:  # Ray would end the process without a word.
            raise TrialError(explain(error)) from None
        finally:
            last_words.flush_files()  # Ray may kill this process next.

    def _close_envs(self) -> None:
        sampler, self._sampler = self._sampler, None
        self._is_sampling = self._is_remake_due = False
        if isinstance(sampler, Collector) and self._has_rows_ahead and not self._is_closed:
            self._fragments.append(sampler.flush())
        self._has_rows_ahead = False
        if sampler:
            sampler.close()
        self._envs.close()

    def _set_weights(self, weights: PolicyWeights, normalizers: dict[str, Normalizer]) -> None:
        self.models.set_weights(weights.weights)
        for name, stats in weights.observation_stats.items():
            normalizers[name].shared = stats

    def _open_envs(self) -> None:
        if not (self._envs.vector_envs or self.spec.experiment.env.is_external):
            self.seed_global_generators()
            self._envs.open()

    def _open_sampler(self) -> Sampler:
        spec, stats, normalizers = self.spec, self._episode_stats, self._normalizers
        if spec.experiment.env.is_external:
            self.seed_global_generators()
            actors = self._training_actors()
            from harness.serving.app import ExternalSampler  # Few runners need a web framework.

            return ExternalSampler(spec.layout, spec.experiment, actors, stats, normalizers)

        self._open_envs()
        if spec.plan.sampler == "rllib":
            assert self._make_rllib_sampler, "RLlib's sampler exists only in RLlib's runners"
            return self._make_rllib_sampler(self._envs.vector_envs, self._envs.seeds)

        if spec.paths.samples_on_gpu and (sampler := self._open_tensor_sampler()):
            return sampler
        (env,) = self._envs.vector_envs
        if spec.experiment.self_play:
            rng = self._envs.fresh_rng(Stream.OPPONENTS)
            env.opponents = Opponents(env, spec.experiment, self._opponent_pool, rng)
        for index, seed in enumerate(self._envs.seeds):
            env.reset(index, seed)
        return Collector(env, self._training_actors(), spec.experiment, record=True)

    def _open_tensor_sampler(self) -> Sampler | None:
        (adapter,), (seed,) = self._envs.adapters, self._envs.seeds
        assert self._backend
        try:
            return self._backend.tensor_sampler(
                self.spec,
                adapter,
                seed,
                self.models.on_gpu(),
                self._normalizers,
                self._episode_stats,
            )
        except FastPathError as error:
            self.models.failures.add(f"sampling on the GPU, as {error}")
            return None

    @contextmanager
    def _sampling(self, steps: int) -> Iterator[None]:
        started = time.perf_counter()
        with (
            _as_sampling_fault(self._discard_envs),
            activity.doing(lambda: self._progress(steps)),
            self._acting(),
        ):
            yield
        self._is_sampling = False
        self._seconds += time.perf_counter() - started

    def _sample_up_to(self, sampler: Sampler, steps: int) -> None:
        """In pieces of at most `rollout_fragment_length` steps of each environment."""
        options = self.spec.experiment.rllib.env_runners
        worlds = self.spec.layout.worlds
        copies = worlds.count if worlds else self.spec.plan.envs_per_runner
        longest = (options.rollout_fragment_length or math.inf) * copies
        is_whole = options.batch_mode == "complete_episodes"
        while (missing := steps - self._episode_stats.env_steps) > 0 or self._has_rows_ahead:
            length, self._has_rows_ahead = int(max(0, min(missing, longest))), False
            self._fragments.append(sampler.sample(length, whole_episodes=is_whole))

    def _stagger(self, sampler: Sampler, length: int) -> None:
        """Put each of the trial's copies at another step of an episode."""
        spec, self._is_staggered = self.spec, True
        if isinstance(sampler, Collector) and not spec.layout.worlds:
            places = np.arange(self._index - 1, spec.copies, spec.plan.env_runners)
            with activity.doing(lambda: "spreading its copies out over an episode"):
                sampler.skip(places * length // spec.copies)

    def _training_actors(self) -> dict[str, Actor]:
        if not self._actors:
            rng = self.spec.fresh_rng(Stream.ACTIONS, self._index)
            self._actors = self.models.actors_by_group(rng)
        return self._actors

    def _discard_envs(self) -> None:
        self._fragments, self._has_rows_ahead = [], False
        with suppress(Exception):
            self._close_envs()
        self._episode_stats.drain()

    def _progress(self, steps: int) -> str:
        if (taken := self._episode_stats.env_steps) > steps:
            return f"waiting for an episode to end, {taken - steps:,} steps past its {steps:,}"
        return f"sampling step {taken:,} of {steps:,}"


def seed_everything(seed: int, backend: Backend | None) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if backend:
        backend.seed(seed)


@contextmanager
def _as_sampling_fault(clean_up: Callable[[], None]) -> Iterator[None]:
    """Raise an exception as text: the trainer's process may be unable to unpickle the user's."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if is_sigterm(error):
            raise
        logging.getLogger(__name__).exception("Sampling failed")
        clean_up()
        kind = TrialError if isinstance(error, TrialError) else SamplingFault
        raise kind(explain(error)) from None
