"""RLlib's own sampling loop as a Sampler, for users' connectors and episode callbacks."""

from abc import abstractmethod
from collections.abc import Sequence

from harness.backends.rllib.env import RLlibEnv
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.sampling.rollout import Rollout
from harness.sampling.sampler import Sampler


class RLlibSampler(Sampler):
    def __init__(
        self,
        rllib_envs: Sequence[RLlibEnv],
        envs: Sequence[MultiAgentVectorEnv],
        seeds: Sequence[int],
    ) -> None:
        self._episode_stats = envs[0].episode_stats
        for rllib_env, env, seed in zip(rllib_envs, envs, seeds, strict=True):
            rllib_env.attach(env, seed)

    def sample(self, steps: int, *, whole_episodes: bool) -> dict[str, Rollout]:
        stats = self._episode_stats
        env_steps, agent_steps = stats.env_steps, stats.agent_steps
        rollouts, taken = self.run_rllib(steps, whole_episodes)
        # RLlib may have stepped the environments once more than it has handed over.
        stats.env_steps = env_steps + taken
        stats.agent_steps = agent_steps + sum(map(len, rollouts.values()))
        return rollouts

    @abstractmethod
    def run_rllib(self, steps: int, whole_episodes: bool) -> tuple[dict[str, Rollout], int]:
        """Sample about so many environment steps. Also returns how many they were."""
