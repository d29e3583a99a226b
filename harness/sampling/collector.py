"""The columnar sampler: one forward pass a policy a step, across all agents and environments."""

from collections.abc import Mapping, Sequence

import numpy as np

from harness.config import Experiment
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.errors import EnvError
from harness.sampling.actor import Actor
from harness.sampling.rollout import Columns
from harness.sampling.rollout_buffer import RolloutBuffer

LONGEST_EPISODE = 1_000_000


class Collector:
    def __init__(
        self,
        vector_env: MultiAgentVectorEnv,
        actors: Mapping[str, Actor],
        experiment: Experiment,
        seeds: Sequence[int],
        *,
        explore: bool = True,
        record: bool = True,
    ) -> None:
        self._vector_env = vector_env
        self._tracks = {
            name: RolloutBuffer.of(
                actor, experiment.settings_of(name), explore=explore, record=record
            )
            for name, actor in actors.items()
        }
        self._mid_episode = np.zeros(vector_env.size, bool)
        self._turn = 0
        for env, seed in enumerate(seeds):
            vector_env.reset(env, seed)
        self._deliver()

    @property
    def is_mid_episode(self) -> bool:
        return bool(self._mid_episode.any())

    def collect(
        self, steps: int, *, whole_episodes: bool = False, extra_steps: int = 0
    ) -> dict[str, Columns]:
        """Take exactly so many environment steps, then finish the episodes if asked to, or as far
        as `extra_steps` more will go."""
        size = self._vector_env.size
        rounds, rest = divmod(steps, size)
        everyone = np.ones(size, bool)
        for _ in range(rounds):
            self._step(everyone)
        if rest:
            self._step((np.arange(size) - self._turn) % size < rest)
            self._turn += rest
        if whole_episodes:
            self._finish_episodes()
        while extra_steps > 0 and self.is_mid_episode:
            extra_steps -= int(self._mid_episode.sum())
            self._step(self._mid_episode.copy())
        cuts = {name: track.cut(size) for name, track in self._tracks.items()}
        return {name: columns for name, columns in cuts.items() if columns is not None}

    def _finish_episodes(self) -> None:
        for _ in range(LONGEST_EPISODE):
            if not self._mid_episode.any():
                return
            self._step(self._mid_episode.copy())
        raise EnvError(
            f"An episode has not ended in {LONGEST_EPISODE:,} steps. Evaluation and "
            "complete_episodes need episodes that end."
        )

    def _step(self, stepping: np.ndarray) -> None:
        orders = {
            name: order
            for name, track in self._tracks.items()
            if (order := track.advance(stepping))
        }
        self._mid_episode |= stepping
        for env in self._vector_env.step(np.flatnonzero(stepping).tolist(), orders):
            self._mid_episode[env] = False
            self._vector_env.reset(env)
        self._deliver()

    def _deliver(self) -> None:
        for name, timesteps in self._vector_env.poll().items():
            self._tracks[name].receive(timesteps)
