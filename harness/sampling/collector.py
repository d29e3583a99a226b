"""The loop that acts and steps. Training, evaluation, serving and the checks all run this one."""

from collections.abc import Collection, Mapping

import numpy as np

from harness.config import Experiment
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.envs.vector.timestep import MEMBER, Actions, TimeSteps
from harness.errors import EnvError
from harness.models.actor import Actor
from harness.sampling.batched_policy import BatchedPolicy
from harness.sampling.rollout import Rollout
from harness.sampling.rollout_buffer import RolloutBuffer

MAX_EPISODE_STEPS = 1_000_000


class Collector:
    """Plays a vector environment, which the caller resets first, with an actor for each policy."""

    def __init__(
        self,
        env: MultiAgentVectorEnv,
        actors: Mapping[str, Actor],
        experiment: Experiment,
        *,
        greedy: Collection[str] = (),
        record: bool = False,
    ) -> None:
        """The `greedy` policies do not explore. With `record`, experience is kept for `flush`."""
        self._env, self._policies = env, dict[str, BatchedPolicy]()
        for name, actor in actors.items():
            max_seq_len = experiment.settings_of(name).model.max_seq_len
            buffer = RolloutBuffer(actor.initial_state, max_seq_len) if record else None
            self._policies[name] = BatchedPolicy(actor, explore=name not in greedy, buffer=buffer)
        self._is_mid_episode = np.zeros(env.size, bool)
        self._next_env = 0

    @property
    def is_mid_episode(self) -> bool:
        return bool(self._is_mid_episode.any())

    def observe(self) -> dict[str, TimeSteps]:
        """Give each policy its agents' new time steps, and return them."""
        timesteps = self._env.poll()
        for name, each in timesteps.items():
            self._policies[name].observe(each)
        return timesteps

    def act(self, is_stepping: np.ndarray) -> dict[str, Actions]:
        policies = self._policies.items()
        return {name: actions for name, policy in policies if (actions := policy.act(is_stepping))}

    def step(self, is_stepping: np.ndarray) -> list[int]:
        """Step the marked environments once, and return those whose episode has ended."""
        self.observe()
        return self._env.step(np.flatnonzero(is_stepping).tolist(), self.act(is_stepping))

    def run(self, steps: int) -> None:
        """Take so many environment steps, resetting environments as their episodes end.

        A batched environment may take a few more.
        """
        size, stats = self._env.size, self._env.episode_stats
        all_envs, goal = np.ones(size, bool), stats.env_steps + steps
        if self._env.steps_all_at_once:
            while stats.env_steps < goal:
                self._step_and_reset(all_envs)
            return
        rounds, rest = divmod(steps, size)
        for _ in range(rounds):
            self._step_and_reset(all_envs)
        if rest:
            self._step_and_reset((np.arange(size) - self._next_env) % size < rest)
            self._next_env += rest

    def finish_episodes(self, max_steps: int | None = None) -> None:
        """Step the running episodes to their ends, or until about `max_steps` have been taken."""
        if self._env.steps_all_at_once:  # Some world is always in the middle of one.
            return
        steps = 0
        for _ in range(MAX_EPISODE_STEPS):
            if not self.is_mid_episode or (max_steps is not None and steps >= max_steps):
                return
            steps += int(self._is_mid_episode.sum())
            self._step_and_reset(self._is_mid_episode.copy())
        if max_steps is None:
            raise EnvError(
                f"An episode has not ended in {MAX_EPISODE_STEPS:,} steps. Evaluation and "
                "complete_episodes need episodes that end."
            )

    def flush(self) -> dict[str, Rollout]:
        """The experience since the last call, for each policy that has any."""
        self.observe()
        self._env.update_normalizers()
        rollouts: dict[str, Rollout] = {}
        for name, policy in self._policies.items():
            if not (rollout := policy.buffer and policy.buffer.flush()):
                continue
            if group := self._env.groups.get(name):
                rollouts |= {group.names[n]: part for n, part in rollout.split(MEMBER).items()}
            else:
                rollouts[name] = rollout
        return rollouts

    def _step_and_reset(self, is_stepping: np.ndarray) -> None:
        self._is_mid_episode |= is_stepping
        for env in self.step(is_stepping):
            self._is_mid_episode[env] = False
            self._env.reset(env)
