"""Plays one copy of an environment at random, for the checks before training."""

from collections.abc import Iterator

import numpy as np

from harness.config import Experiment
from harness.envs.adapters import EnvAdapter
from harness.envs.layout import EnvLayout
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.envs.vector.timestep import TimeSteps
from harness.models.actor import RandomActor
from harness.sampling.collector import Collector


class RandomPlay:
    """Its actions obey the masks."""

    def __init__(
        self, experiment: Experiment, layout: EnvLayout, adapter: EnvAdapter, seed: int
    ) -> None:
        rng, self._seed = np.random.default_rng(seed), seed
        self.env = MultiAgentVectorEnv([adapter], layout, experiment)
        actors = {name: RandomActor(each.actions, rng) for name, each in layout.policies.items()}
        self._collector = Collector(self.env, actors, experiment)

    def __iter__(self) -> Iterator[dict[str, TimeSteps]]:
        """The time steps of the first reset, and then of each step, without end."""
        self.env.reset(0, self._seed)
        while True:
            yield self._collector.observe()
            self._collector.run(1)

    def one_episode(self) -> Iterator[dict[str, TimeSteps]]:
        """The same, but only to the end of the first episode, with no reset after it."""
        self.env.reset(0, self._seed)
        yield self._collector.observe()
        while not self.env.episode_stats.episodes:
            self.env.step([0], self._collector.act(np.ones(1, bool)))
            yield self._collector.observe()
