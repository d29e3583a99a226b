"""The vector environment: a runner's copies of the environment, stepped together."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np

from harness.config import Experiment
from harness.envs.adapters import Agent, ArrayEnv, EnvAdapter
from harness.envs.batched.adapter import OneWorldAdapter
from harness.envs.layout import EnvLayout, PolicySpaces
from harness.envs.vector.agent_memory import AgentIndex, FrameHistory
from harness.envs.vector.array_batch import ArrayEnvBatch
from harness.envs.vector.batch import EnvBatch, Groups
from harness.envs.vector.dict_batch import DictEnvBatch
from harness.envs.vector.episode_stats import Episode, EpisodeStats
from harness.envs.vector.global_state import (
    GLOBAL_STATE,
    STATE,
    ConcatenatedState,
    EnvState,
    MeanPooledState,
)
from harness.envs.vector.normalizer import Normalizer, StackedNormalizer
from harness.envs.vector.rewards import TeamReward
from harness.envs.vector.scripted_policy import Script, ScriptedPolicy
from harness.envs.vector.timestep import (
    FIRST,
    MEMBER,
    TERMINATED,
    TRUNCATED,
    Actions,
    TimeSteps,
    slots_needed,
    with_capacity,
)
from harness.envs.vector.world_batch import WorldBatch
from harness.errors import EnvError
from harness.spaces.encoders import RepeatedSpan
from harness.spaces.pixels import PIXELS

MAX_EMPTY_STEPS = 100_000


class SideTaker(Protocol):
    """Self-play's opponents, which play some of a policy's agents in some of the environments."""

    def begin_game(self, env: int) -> None: ...

    def end_game(self, env: int, episode: Episode) -> None: ...

    def take_theirs(
        self, policy: str, timesteps: TimeSteps, unnormalized: np.ndarray
    ) -> TimeSteps | None:
        """Keep the opponents' time steps, and return the others, if there are any."""

    def with_their_actions(
        self, envs: Sequence[int], actions: dict[str, Actions]
    ) -> dict[str, Actions]: ...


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
        scripts: Mapping[str, Script] | None = None,
        groups: Groups = (),
        all_worlds: bool = False,
    ) -> None:
        """`scripts` play the layout's fixed policies, in place of those that the YAML names.

        With `all_worlds`, each world of a batched environment counts as a copy.
        """
        self.layout, self.size = layout, len(adapters)
        self.episode_stats = episode_stats or EpisodeStats()
        self.episode_stats.infos.named = experiment.scored_infos
        self.adapters = adapters = list(adapters)
        """A curriculum replaces them in this list, which the batch and the global state share."""
        self._normalizers = normalizers or {}
        self._frames = {n: _histories(each) for n, each in layout.policies.items() if each.frames}
        self._reward_limit = experiment.rllib.environment.clip_rewards
        kind: type[EnvBatch] = (
            ArrayEnvBatch if isinstance(adapters[0].env, ArrayEnv) else DictEnvBatch
        )
        if all_worlds and isinstance(adapters[0], OneWorldAdapter):
            kind, self.size = WorldBatch, adapters[0].worlds.count
        self.env_batch = kind(adapters, layout, experiment, self.episode_stats, groups)
        self.steps_all_at_once, self.late_rewards = kind is WorldBatch, self.env_batch.late_rewards
        self.groups = {names[0]: names for names in groups}
        numbers = {name: number for names in groups for number, name in enumerate(names)}
        self._members = {n: self._numbering(n, lambda own, _: numbers[own]) for n in self.groups}
        self._stacked_normalizers = {
            names[0]: StackedNormalizer([self._normalizers[name] for name in names])
            for names in (groups if self._normalizers else ())
        }
        self._last_actions = {
            name: np.zeros((0, policy.actions.features), np.float32)
            for name, policy in layout.policies.items()
            if policy.previous_action
        }
        scripts = scripts or {name: Script.fixed(experiment, name) for name in layout.fixed}
        self._scripted = {
            name: ScriptedPolicy(name, scripts[name], policy, self.env_batch)
            for name, policy in layout.fixed.items()
        }
        self._rng = np.random.default_rng()
        self._global_state = self._make_global_state()
        self._agent_ids = {
            name: self._numbering(name, lambda own, agent: layout.policies[own].id_index(agent))
            for name, policy in layout.policies.items()
            if policy.agent_ids
        }
        self._team_reward = None
        if how := experiment.env.team_reward:
            team = set(filter(experiment.learns, layout.policies))
            self._team_reward = TeamReward(self.env_batch, self.size, team, is_mean=how == "mean")
            self.late_rewards.share = self._team_reward.share
        self.truncation_is_terminal = experiment.env.time_limit == "terminal"
        self._ready: dict[str, list[TimeSteps]] = defaultdict(list)
        self._empty_steps = 0
        self.opponents: SideTaker | None = None

    def reset(self, env: int, seed: int | None = None) -> None:
        """Begin an episode in an environment that is new, or whose episode is over."""
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])
        if not self.steps_all_at_once and (schedule := (old := self.adapters[env]).schedule):
            self.env_batch.release()
            self.adapters[env], seed = schedule.before_episode(old, seed)
            if self.adapters[env] is not old:
                schedule.on_rebuilt(self.adapters[env])
        if self.opponents:
            self.opponents.begin_game(env)
        self.env_batch.reset(env, seed)
        if self._global_state:
            self._gather()

    def record_actions(self, actions: dict[str, Actions]) -> None:
        """Count agent steps, and keep the actions as the next previous actions. `step` calls it."""
        for name, (slots, rows) in actions.items():
            self.episode_stats.agent_steps += len(slots)
            if name in self._last_actions:
                last = self._last_actions[name] = with_capacity(
                    self._last_actions[name], slots_needed(slots)
                )
                last[slots] = self.layout.policies[name].actions.as_features(rows)

    def step(
        self, envs: Sequence[int], actions: dict[str, Actions], *, is_idle: bool = True
    ) -> list[int]:
        """Advance those environments, and return the ones whose episode is over.

        A step with no actions counts towards MAX_EMPTY_STEPS, unless `is_idle` is false because
        the agents act elsewhere.
        """
        if self.opponents:
            actions = self.opponents.with_their_actions(envs, actions)
        self.record_actions(actions)
        for name, policy in self._scripted.items():
            if scripted := policy.act(envs, self._rng):
                actions = actions | {name: scripted}
        self.episode_stats.env_steps += len(envs)
        self._empty_steps = 0 if actions else self._empty_steps + is_idle
        if self._empty_steps > MAX_EMPTY_STEPS:
            raise EnvError(f"No agent has had an observation for {MAX_EMPTY_STEPS:,} steps.")
        done_envs = (self._team_reward or self.env_batch).step(envs, actions)
        if self.opponents and done_envs:
            episodes = self.episode_stats.episodes[-len(done_envs) :]
            for env, episode in zip(done_envs, episodes, strict=True):
                self.opponents.end_game(env, episode)
        if self._global_state:
            self._gather()  # Read the global state now, before a reset replaces it.
        return done_envs

    def poll(self) -> dict[str, TimeSteps]:
        """The time steps since the last call, for each policy that has any."""
        self._gather()
        ready, self._ready = self._ready, defaultdict(list)
        return {name: TimeSteps.join(parts) for name, parts in ready.items()}

    def update_normalizers(self) -> None:
        """Call it before reading or replacing their statistics."""
        for each in self._stacked_normalizers.values():
            each.hand_back()

    def close(self) -> None:
        for adapter in self.adapters:
            adapter.close()

    def _numbering(self, name: str, number_of: Callable[[str, Agent], int]) -> AgentIndex:
        """`number_of` takes an agent's own policy, which in a group need not be `name`."""
        policy_of = self.layout.mapping.policy_of
        cached = lru_cache(10_000)(lambda agent: number_of(policy_of(agent), agent))
        return AgentIndex(name, self.env_batch, cached)

    def _by_policy(self, polled: dict[str, TimeSteps]) -> dict[str, TimeSteps]:
        by_policy = {name: each for name, each in polled.items() if name not in self.groups}
        for name in self.groups.keys() & polled.keys():
            members = polled[name].extras[MEMBER]
            for number in np.unique(members).tolist():
                by_policy[self.groups[name][number]] = polled[name].take(members == number)
        return by_policy

    def _make_global_state(self) -> EnvState | ConcatenatedState | MeanPooledState | None:
        layout = self.layout
        if not any(policy.critic_inputs for policy in layout.policies.values()):
            return None
        if layout.state:
            return EnvState(self.env_batch, self._normalizers.get(STATE))
        if layout.is_fixed_team:
            return ConcatenatedState(self.env_batch, self.size)
        return MeanPooledState(layout, self.size)

    def _gather(self) -> None:
        polled, unnormalized = self.env_batch.poll(), {}
        for name, timesteps in polled.items():
            rows, extras = timesteps.observations, dict(timesteps.extras)
            if name in self._members:
                extras[MEMBER] = self._members[name](timesteps)
            if name in self._frames:
                floats, pixels = self._frames[name]
                rows = floats.add(timesteps, rows)
                if pixels:
                    extras[PIXELS] = pixels.add(timesteps, extras[PIXELS])
            unnormalized[name] = rows
            if name in self._stacked_normalizers:
                rows = self._stacked_normalizers[name](rows, extras[MEMBER])
            elif name in self._normalizers:
                rows = self._normalizers[name](rows)
            rows = rows.astype(np.float32, copy=False)
            if name in self._scripted:
                polled[name] = timesteps._replace(observations=rows, extras=extras)
            else:
                polled[name] = self._for_learning(name, timesteps, rows, extras)
        states = None
        if self._global_state and polled:
            states = self._global_state(polled if self.layout.state else self._by_policy(polled))
        for name, last in self.late_rewards.take_due():
            self._ready[name].append(last._replace(rewards=self._clipped(last.rewards)))
        for name, timesteps in polled.items():
            if name in self._scripted:
                self._scripted[name].receive(timesteps)
                continue
            if states is not None and self.layout.policies[name].critic_inputs:
                timesteps = timesteps._replace(
                    extras={**timesteps.extras, GLOBAL_STATE: states[timesteps.envs]}
                )
            own: TimeSteps | None = timesteps
            if self.opponents:
                own = self.opponents.take_theirs(name, timesteps, unnormalized[name])
            if own := own and self.late_rewards.without_held(name, own):
                self._ready[name].append(own)

    def _for_learning(
        self, name: str, timesteps: TimeSteps, rows: np.ndarray, extras: dict[str, np.ndarray]
    ) -> TimeSteps:
        """Append the network's other inputs, and set the rewards and endings to learn from."""
        policies, rewards = self.layout.policies, self._clipped(timesteps.rewards)
        policy, parts = policies[name], [rows]
        if policy.previous_action:
            has_acted = timesteps.step_types != FIRST
            parts.append(np.zeros((len(rewards), policy.actions.features), np.float32))
            parts[-1][has_acted] = self._last_actions[name][timesteps.slots[has_acted]]
        if policy.previous_reward:
            units = np.array([policies[each].reward_unit for each in self.groups.get(name, [name])])
            parts.append((rewards / units[extras.get(MEMBER, 0)])[:, None].astype(np.float32))
        if policy.agent_ids:
            indices = self._agent_ids[name](timesteps)[:, None]
            parts.append((indices == np.arange(len(policy.agent_ids))).astype(np.float32))
        rows = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        if self._team_reward:
            rewards = self._clipped(self._team_reward.rewards(name, timesteps))
        step_types = timesteps.step_types
        if self.truncation_is_terminal:
            step_types = np.where(step_types == TRUNCATED, TERMINATED, step_types)
        return TimeSteps(timesteps.slots, timesteps.envs, step_types, rewards, rows, extras)

    def _clipped(self, rewards: np.ndarray) -> np.ndarray:
        limit = self._reward_limit
        return np.clip(rewards, -limit, limit) if limit else rewards


def _histories(policy: PolicySpaces) -> tuple[FrameHistory, FrameHistory | None]:
    """Of its floats, and of its images if it has them apart."""
    stack = policy.frames
    assert stack
    is_pixel = policy.pixels.is_pixel if policy.keeps_bytes else np.zeros(stack.frame.size, bool)
    pixels = FrameHistory(stack, is_pixel, np.uint8) if policy.keeps_bytes else None
    return FrameHistory(stack, ~is_pixel, stack.frame.encoding.dtype), pixels


def normalizers_for(
    experiment: Experiment, layout: EnvLayout, *, learning: bool
) -> dict[str, Normalizer]:
    if not experiment.env.normalize:
        return {}
    normalizers = {
        name: Normalizer(
            policy.observations.size,
            learning=learning and not experiment.is_frozen(name),
            lists=attended_lists(experiment, name, policy),
        )
        for name, policy in layout.policies.items()
    }
    if layout.state:
        normalizers[STATE] = Normalizer(layout.state.size, learning=learning)
    elif any(policy.critic_inputs for policy in layout.policies.values()):
        # A central critic reads these too. A script gets the environment's own observation.
        for name, policy in layout.fixed.items():
            normalizers[name] = Normalizer(policy.observations.size, learning=learning)
    return normalizers


def attended_lists(
    experiment: Experiment, name: str, policy: PolicySpaces
) -> tuple[RepeatedSpan, ...]:
    return policy.observations.lists if experiment.settings_of(name).model.attends else ()
