"""`env.team_reward`: one reward for all the agents that learn in an environment."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from harness.envs.vector.timestep import FIRST, NEXT, EnvBatch, TimeSteps, with_capacity


class TeamReward:
    """Keeps a running total for each environment.

    An agent earns what the total has grown by since its last time step, so one that waits for its
    turn misses nothing.
    """

    def __init__(
        self, env_batch: EnvBatch, envs: int, team: Collection[str], *, is_mean: bool
    ) -> None:
        self._env_batch, self._team, self._is_mean = env_batch, team, is_mean
        self._totals = np.zeros(envs)
        self._paid: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(0))
        """For each policy and slot, the total at that agent's last time step."""

    @contextmanager
    def counting(self, envs: Sequence[int]) -> Iterator[None]:
        """Add up the rewards of a step of those environments."""
        batch, team = self._env_batch, self._team
        before = [(batch.episode_return(env, team), self.share(env)) for env in envs]
        yield
        for env, (earlier, share) in zip(envs, before, strict=True):
            self._totals[env] += (batch.episode_return(env, team) - earlier) * share

    def share(self, env: int) -> float:
        """How much of one agent's reward goes into the team's."""
        return 1 / max(self._env_batch.agent_count(env, self._team), 1) if self._is_mean else 1.0

    def rewards(self, policy: str, timesteps: TimeSteps) -> np.ndarray:
        slots, totals = timesteps.slots, self._totals[timesteps.envs]
        paid = self._paid[policy] = with_capacity(self._paid[policy], slots.max() + 1)
        rewards = np.where(timesteps.step_types == FIRST, 0, totals - paid[slots])
        goes_on = timesteps.step_types <= NEXT
        paid[slots[goes_on]] = totals[goes_on]
        return rewards
