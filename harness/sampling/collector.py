"""The loop that acts and steps. Training, evaluation, serving and the checks all run this one."""

from collections.abc import Collection, Mapping

import numpy as np

from harness import activity
from harness.config import Experiment
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.envs.vector.timestep import (
    FIRST,
    MEMBER,
    NEXT,
    Actions,
    TimeSteps,
    slots_needed,
    with_capacity,
)
from harness.errors import EnvError
from harness.models.actor import Actor
from harness.sampling.rollout import Rollout
from harness.sampling.rollout_buffer import RolloutBuffer
from harness.sampling.sampler import Sampler

MAX_EPISODE_STEPS = 1_000_000


class BatchedPolicy:
    """One policy acting for all its agents in one forward pass. It keeps their recurrent states."""

    def __init__(self, actor: Actor, *, explore: bool, buffer: RolloutBuffer | None = None) -> None:
        self.buffer = buffer
        self._actor, self._explore = actor, explore
        self._pending: TimeSteps | None = None
        self._state = [np.zeros((0, *part.shape), part.dtype) for part in actor.initial_state]

    def observe(self, timesteps: TimeSteps) -> None:
        self._pending = TimeSteps.join([self._pending, timesteps]) if self._pending else timesteps
        if self._state and (count := slots_needed(timesteps.slots)) > len(self._state[0]):
            self._state = [with_capacity(part, count) for part in self._state]
        if self.buffer:
            self.buffer.add_timesteps(timesteps)

    def act(self, is_stepping: np.ndarray) -> Actions | None:
        """Act in the environments that are about to step. The others' observations stay pending."""
        timesteps, self._pending = self._pending, None
        if timesteps is None:
            return None
        slots, envs, step_types, _, observations, extras = timesteps
        state = [part.take(slots, axis=0) for part in self._state]
        if state and len(first := (step_types == FIRST).nonzero()[0]):
            for part, initial in zip(state, self._actor.initial_state, strict=True):
                part[first] = initial
        output = self._actor.act(observations, state, self._explore, extras)

        alive = step_types <= NEXT
        acting = alive & is_stepping[envs]
        if (count := np.count_nonzero(acting)) < len(acting):
            if (waiting := alive & ~acting).any():
                self._pending = timesteps.take(waiting)
            if not count:
                return None
            slots, output = slots[acting], output.take(acting)
            state = [part[acting] for part in state]
        if self.buffer:
            self.buffer.add_actions(slots, output, state)
        for part, after in zip(self._state, output.state, strict=True):
            part[slots] = after
        return Actions(slots, output.actions)


class Collector(Sampler):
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

    def sample(self, steps: int, *, whole_episodes: bool) -> dict[str, Rollout]:
        self.run(steps)
        if whole_episodes:
            self.play_to_the_end()
        return self.flush()

    def finish_episodes(self, max_steps: int) -> tuple[dict[str, Rollout], bool]:
        self.play_to_the_end(max_steps)
        return self.flush(), bool(self._is_mid_episode.any())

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
        return self._env.step(is_stepping.nonzero()[0].tolist(), self.act(is_stepping))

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

    def skip(self, steps: np.ndarray) -> None:
        """Take so many steps in each environment, which are neither counted nor learned from."""
        stats = self._env.episode_stats
        counts = stats.env_steps, stats.agent_steps
        for taken in range(steps.max()):
            self._step_and_reset(steps > taken)
            self.flush()
        stats.env_steps, stats.agent_steps = counts

    def play_to_the_end(self, max_steps: int | None = None) -> None:
        """Step the running episodes to their ends, or until about `max_steps` have been taken."""
        if self._env.steps_all_at_once:  # Some world is always in the middle of one.
            return
        steps = 0
        for _ in range(MAX_EPISODE_STEPS):
            if not self._is_mid_episode.any() or (max_steps is not None and steps >= max_steps):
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
            if names := self._env.groups.get(name):
                rollouts |= {names[n]: part for n, part in rollout.split(MEMBER).items()}
            else:
                rollouts[name] = rollout
        return rollouts

    def _step_and_reset(self, is_stepping: np.ndarray) -> None:
        if activity.is_cancelled():
            raise activity.Cancelled
        self._is_mid_episode |= is_stepping
        for env in self.step(is_stepping):
            self._is_mid_episode[env] = False
            self._env.reset(env)
