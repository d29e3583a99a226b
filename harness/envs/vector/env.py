"""The vector environment: a runner's copies of the environment, stepped together."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from harness.config import Experiment
from harness.envs import factory
from harness.envs.adapters import EnvAdapter, adapter_for
from harness.envs.array_api import ArrayEnv
from harness.envs.spec import EnvLayout
from harness.envs.vector.array_batch import ArrayEnvBatch
from harness.envs.vector.dict_batch import DictEnvBatch
from harness.envs.vector.episode_stats import EpisodeStats
from harness.envs.vector.global_state import GLOBAL_STATE, STATE, EnvState, MeanPooledState
from harness.envs.vector.normalizer import Normalizer
from harness.envs.vector.scripted_policy import ScriptedPolicy
from harness.envs.vector.timestep import FIRST, Actions, EnvBatch, TimeSteps, with_capacity
from harness.errors import EnvError

MAX_EMPTY_STEPS = 100_000


class MultiAgentVectorEnv:
    """Steps several multi-agent environments, and batches their agents by policy.

    `poll` returns time steps whose observations are ready for a network, and `step` takes the
    actions. Scripted policies act inside `step`, so callers see only policies with a network.
    """

    def __init__(
        self,
        adapters: Sequence[EnvAdapter],
        layout: EnvLayout,
        experiment: Experiment,
        *,
        episode_stats: EpisodeStats | None = None,
        normalizers: dict[str, Normalizer] | None = None,
    ) -> None:
        self.layout, self.size = layout, len(adapters)
        self.episode_stats = episode_stats or EpisodeStats()
        self._adapters, self._normalizers = adapters, normalizers or {}
        self._reward_limit = experiment.rllib.environment.clip_rewards
        batch_class = ArrayEnvBatch if isinstance(adapters[0].env, ArrayEnv) else DictEnvBatch
        self.env_batch: EnvBatch = batch_class(adapters, layout, self.episode_stats)
        self._last_actions = {
            name: np.zeros((0, policy.actions.features), np.float32)
            for name, policy in layout.policies.items()
            if policy.previous_action
        }
        self._scripted = {
            name: ScriptedPolicy(name, experiment.blocks[name].fixed or "", policy, self.env_batch)
            for name, policy in layout.fixed.items()
        }
        self._rng = np.random.default_rng()
        self._global_state: EnvState | MeanPooledState | None = None
        if any(policy.critic_inputs for policy in layout.policies.values()):
            self._global_state = (
                EnvState(layout, adapters, self._normalizers.get(STATE))
                if layout.state
                else MeanPooledState(layout, self.size)
            )
        self._ready: dict[str, list[TimeSteps]] = defaultdict(list)
        self._empty_steps = 0

    def reset(self, env: int, seed: int | None = None) -> None:
        """Begin an episode in an environment that is new, or whose episode is over."""
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])
        self.env_batch.reset(env, seed)
        if self._global_state:
            self._gather()

    def record_actions(self, actions: dict[str, Actions]) -> None:
        """Count agent steps, and keep the actions as the next previous actions. `step` calls it."""
        for name, (slots, rows) in actions.items():
            self.episode_stats.agent_steps += len(slots)
            if name in self._last_actions:
                last = self._last_actions[name] = with_capacity(
                    self._last_actions[name], slots.max() + 1
                )
                last[slots] = self.layout.policies[name].actions.as_features(rows)

    def step(
        self, envs: Sequence[int], actions: dict[str, Actions], *, is_idle: bool = True
    ) -> list[int]:
        """Advance those environments, and return the ones whose episode is over.

        A step with no actions counts towards MAX_EMPTY_STEPS, unless `is_idle` is false because
        the agents act elsewhere.
        """
        self.record_actions(actions)
        for name, policy in self._scripted.items():
            if scripted := policy.act(envs, self._rng):
                actions = actions | {name: scripted}
        self.episode_stats.env_steps += len(envs)
        self._empty_steps = 0 if actions else self._empty_steps + is_idle
        if self._empty_steps > MAX_EMPTY_STEPS:
            raise EnvError(f"No agent has had an observation for {MAX_EMPTY_STEPS:,} steps.")
        done_envs = self.env_batch.step(envs, actions)
        if self._global_state:
            self._gather()  # Read the global state now, before a reset replaces it.
        return done_envs

    def poll(self) -> dict[str, TimeSteps]:
        """The time steps since the last call, for each policy that has any."""
        self._gather()
        ready, self._ready = self._ready, defaultdict(list)
        return {name: TimeSteps.join(parts) for name, parts in ready.items()}

    def close(self) -> None:
        for adapter in self._adapters:
            adapter.close()

    def _gather(self) -> None:
        polled = self.env_batch.poll()
        for name in polled.keys() - self._scripted.keys():
            polled[name] = self._to_network_inputs(name, polled[name])
        states = self._global_state(polled) if self._global_state and polled else None
        for name, timesteps in polled.items():
            if name in self._scripted:
                self._scripted[name].receive(timesteps)
                continue
            if states is not None and self.layout.policies[name].critic_inputs:
                timesteps = timesteps._replace(
                    extras={**timesteps.extras, GLOBAL_STATE: states[timesteps.envs]}
                )
            self._ready[name].append(timesteps)

    def _to_network_inputs(self, name: str, timesteps: TimeSteps) -> TimeSteps:
        """Clip rewards, normalise observations, and append the previous action and reward."""
        policy, rewards = self.layout.policies[name], timesteps.rewards
        if self._reward_limit:
            rewards = np.clip(rewards, -self._reward_limit, self._reward_limit)
        normalize = self._normalizers.get(name)
        parts = [normalize(timesteps.observations) if normalize else timesteps.observations]
        if policy.previous_action:
            has_acted = timesteps.step_types != FIRST
            parts.append(np.zeros((len(rewards), policy.actions.features), np.float32))
            parts[-1][has_acted] = self._last_actions[name][timesteps.slots[has_acted]]
        if policy.previous_reward:
            parts.append(rewards[:, None])
        rows = parts[0] if len(parts) == 1 else np.hstack(parts)
        return TimeSteps(*timesteps[:3], rewards, rows, timesteps.extras)


def make_envs(
    experiment: Experiment, indices: Sequence[int], runner: int = 0, runners: int = 0
) -> list[EnvAdapter]:
    """New copies of the environment, each given its runner's index and its own."""
    configs = [factory.EnvConfig(experiment.env.args, runner, index, runners) for index in indices]
    return [adapter_for(factory.make(experiment.env, config)) for config in configs]


def normalizers_for(
    experiment: Experiment, layout: EnvLayout, *, learning: bool
) -> dict[str, Normalizer]:
    if not experiment.env.normalize:
        return {}
    normalizers = {
        name: Normalizer(
            policy.observations.size, learning=learning and not experiment.is_frozen(name)
        )
        for name, policy in layout.policies.items()
    }
    if layout.state:
        normalizers[STATE] = Normalizer(layout.state.size, learning=learning)
    return normalizers
