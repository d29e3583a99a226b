"""`env.team_reward`: one reward for all the agents of an environment."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from harness.envs.vector.timestep import FIRST, NEXT, EnvBatch, TimeSteps, with_capacity


class TeamReward:
    """Keeps a running total for each environment.

    An agent earns what the total has grown by since its last time step, so one that waits for its
    turn misses nothing.
    """

    def __init__(self, env_batch: EnvBatch, envs: int, *, is_mean: bool) -> None:
        self._env_batch, self._is_mean = env_batch, is_mean
        self._totals = np.zeros(envs)
        self._paid: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(0))
        """For each policy and slot, the total at that agent's last time step."""

    @contextmanager
    def counting(self, envs: Sequence[int]) -> Iterator[None]:
        """Add up the rewards of a step of those environments."""
        batch = self._env_batch
        before = [(batch.episode_return(env), batch.agent_count(env)) for env in envs]
        yield
        for env, (earlier, agents) in zip(envs, before, strict=True):
            reward = batch.episode_return(env) - earlier
            self._totals[env] += reward / max(agents, 1) if self._is_mean else reward

    def rewards(self, policy: str, timesteps: TimeSteps) -> np.ndarray:
        slots, totals = timesteps.slots, self._totals[timesteps.envs]
        paid = self._paid[policy] = with_capacity(self._paid[policy], slots.max() + 1)
        rewards = np.where(timesteps.step_types == FIRST, 0, totals - paid[slots])
        goes_on = timesteps.step_types <= NEXT
        paid[slots[goes_on]] = totals[goes_on]
        return rewards.astype(np.float32)
