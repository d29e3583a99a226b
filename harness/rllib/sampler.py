"""RLlib's own sampling loop as a Sampler, for users' connectors and episode callbacks."""

from abc import abstractmethod
from collections.abc import Sequence

from harness.envs.vector.env import MultiAgentVectorEnv
from harness.rllib.env import RLlibEnv
from harness.rllib.names import own_name
from harness.sampling.rollout import LOGITS, Rollout
from harness.sampling.sampler import Sampler
from harness.spaces.masks import MASK, MASKED_LOGIT


class RLlibSampler(Sampler):
    def __init__(
        self,
        rllib_envs: Sequence[RLlibEnv],
        envs: Sequence[MultiAgentVectorEnv],
        seeds: Sequence[int],
    ) -> None:
        self._episode_stats, self._layout = envs[0].episode_stats, envs[0].layout
        self._masked: set[str] = set()
        """The policies that have had a mask. Their batches keep that column."""
        for rllib_env, env, seed in zip(rllib_envs, envs, seeds, strict=True):
            rllib_env.attach(env, seed)

    def sample(self, steps: int, *, whole_episodes: bool) -> dict[str, Rollout]:
        stats = self._episode_stats
        env_steps, agent_steps = stats.env_steps, stats.agent_steps
        by_id, taken = self.run_rllib(steps, whole_episodes)
        rollouts = {own_name(self._layout, key): each for key, each in by_id.items()}
        # RLlib may have stepped the environments once more than it has handed over.
        stats.env_steps = env_steps + taken
        stats.agent_steps = agent_steps + sum(map(len, rollouts.values()))
        return {name: self._with_masks(name, each) for name, each in rollouts.items()}

    @abstractmethod
    def run_rllib(self, steps: int, whole_episodes: bool) -> tuple[dict[str, Rollout], int]:
        """Sample about so many environment steps. Gives rollouts by RLlib's ids, and the count."""

    def _with_masks(self, name: str, rollout: Rollout) -> Rollout:
        """The masks that the actions were drawn under, which the logits still show."""
        logits = rollout.columns.get(LOGITS)
        if logits is None or logits.shape[1] != self._layout.policies[name].actions.logits:
            return rollout
        allowed = logits != MASKED_LOGIT
        if not allowed.all():
            self._masked.add(name)
        return rollout.with_columns({MASK: allowed}) if name in self._masked else rollout
