"""A rollout worker's copies of the environment: when they are opened, and with which seeds."""

from collections.abc import Callable, Sequence

import numpy as np

from harness import usercode
from harness.envs.adapters import EnvAdapter
from harness.envs.schedule import EnvSchedule, EnvVariant
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.plan.trial import TrialSpec
from harness.seeding import Stream, draw_seeds


class WorkerEnvs:
    """Only the sampler resets them, so that a callback can set them up first."""

    def __init__(
        self,
        spec: TrialSpec,
        worker_index: int,
        vectorize: Callable[[list[EnvAdapter]], MultiAgentVectorEnv],
        on_new: Callable[[Sequence[EnvAdapter]], None],
    ) -> None:
        self._spec, self._index = spec, worker_index
        self._vectorize, self._on_new = vectorize, on_new
        self.schedule = EnvSchedule(
            spec.experiment,
            None,
            worker_index,
            spec.plan.env_runners,
            all_worlds=True,
            cycle=spec.layout.cycle,
        )
        self.schedule.on_rebuilt = lambda adapter: on_new([adapter])
        self.vector_envs: list[MultiAgentVectorEnv] = []
        """One for all copies, or for RLlib's sampler, one for each."""
        self.seeds: list[int] = []
        self.failures = self._reopenings = 0
        """Both change the seeds of new copies."""
        self.episodes = 0
        """Of all the trial's copies."""

    @property
    def adapters(self) -> list[EnvAdapter]:
        return [adapter for env in self.vector_envs for adapter in env.adapters]

    def open(self) -> None:
        count = self._spec.plan.envs_per_runner
        self.seeds = draw_seeds(self.fresh_rng(Stream.ENV_SEEDS), count)
        usercode.unblock_signals()
        after = self.episodes // (count * max(1, self._spec.plan.env_runners))
        envs = [self.schedule.make(index, seed, after) for index, seed in enumerate(self.seeds)]
        groups = [[env] for env in envs] if self._spec.plan.sampler == "rllib" else [envs]
        self.vector_envs = list(map(self._vectorize, groups))
        self._on_new(envs)

    def close(self) -> None:
        envs, self.vector_envs = self.vector_envs, []
        self._reopenings += bool(envs)
        for env in envs:
            env.close()

    def fresh_rng(self, stream: Stream) -> np.random.Generator:
        again = [self._reopenings] if self._reopenings else []
        return self._spec.fresh_rng(stream, self._index, *again, failures=self.failures)

    def for_evaluation(
        self, variant: EnvVariant, seeds: Sequence[int], after: int
    ) -> list[EnvAdapter]:
        """New copies. Users make ports from a copy's two indices, so no live one has the same."""
        experiment, runners = self._spec.experiment, self._spec.plan.env_runners
        index = runners + max(1, self._index) if self.vector_envs or self._index else 0
        schedule = EnvSchedule(experiment, variant, index, runners, cycle=self._spec.layout.cycle)
        return [schedule.make(number, seed, after) for number, seed in enumerate(seeds)]
