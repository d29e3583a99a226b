"""Turns the steps of environments that return dicts by agent id into TimeSteps."""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from harness.envs.adapters import ALL, Agent, DictStep, EnvAdapter
from harness.envs.layout import AgentValidator, EnvLayout, PolicySpaces
from harness.envs.vector.episode_stats import Episode, EpisodeStats
from harness.envs.vector.late_rewards import LateRewards
from harness.envs.vector.mask_reader import MaskReader
from harness.envs.vector.timestep import FIRST, NEXT, TERMINATED, TRUNCATED, Actions, TimeSteps
from harness.errors import EnvError
from harness.spaces.actions import ActionCodec
from harness.spaces.masks import MASK, USUAL_KEYS, mask_in, refuse_other_masks


class _AgentState:
    """An agent whose episode is under way, with the reward earned since its last time step."""

    __slots__ = ("actions", "agent", "buffer", "env", "observation", "policy", "reward", "slot")

    def __init__(
        self, agent: Agent, env: int, policy: str, buffer: "_PolicyBuffer", actions: ActionCodec
    ) -> None:
        self.agent, self.env, self.buffer, self.actions = agent, env, buffer, actions
        self.policy = policy
        buffer.has_unlike_bounds |= actions is not buffer.layout.actions
        self.slot = buffer.assign_slot(self)
        self.reward = 0.0
        self.observation: Any = None


class _PolicyBuffer:
    """A policy's or a group's active agents by slot, and their time steps since the last poll."""

    def __init__(self, name: str, layout: PolicySpaces, stats: EpisodeStats, mask_key: str) -> None:
        self.name, self.layout, self.has_unlike_bounds = name, layout, False
        self._stats, self._observes_mask = stats, layout.declares(mask_key)
        self.mask_reader = MaskReader(name, layout, stats)
        self.active: dict[int, _AgentState] = {}
        self.free_slots: list[int] = []
        self.pending: list[tuple[int, int, int, float, Any, Agent, int]] = []
        """Time steps to encode: slot, env, step type, reward, observation, agent, step number."""
        self.masks: dict[int, Any] = {}
        """The action masks of those time steps, by index."""
        self.encoded: list[TimeSteps] = []

    def assign_slot(self, state: _AgentState) -> int:
        slot = self.free_slots.pop() if self.free_slots else len(self.active)
        self.active[slot] = state
        return slot

    def free(self, slot: int) -> None:
        del self.active[slot]
        self.free_slots.append(slot)

    def encode(self) -> None:
        if self.pending:
            slots, envs, step_types, rewards, raw, ids, steps = zip(*self.pending, strict=True)
            self.pending = []

            def who(row: int) -> str:
                return _describe_agent(ids[row], steps[row])

            rows, extras = self.layout.encode(raw, who)
            columns = (
                np.array(slots),
                np.array(envs),
                np.array(step_types),
                np.array(rewards),
            )
            if self.mask_reader.is_on:
                given, self.masks = list(map(self.masks.get, range(len(rows)))), {}
                extras[MASK] = self.mask_reader.read(lambda: given, columns[2] <= NEXT, who)
                if not self._observes_mask:
                    self._stats.info_masks |= {
                        (step == 0, mask is not None)
                        for step, mask, kind in zip(steps, given, step_types, strict=True)
                        if kind <= NEXT
                    }
            self.encoded.append(TimeSteps(*columns, rows, extras))


class DictEnvBatch:
    side_of: Callable[[Agent], int] | None = None

    def __init__(
        self,
        adapters: Sequence[EnvAdapter],
        layout: EnvLayout,
        episode_stats: EpisodeStats,
        batched_as: Mapping[str, str],
        late_rewards: LateRewards,
        *,
        is_lenient: bool,
    ) -> None:
        self._late_rewards, self._is_lenient = late_rewards, is_lenient
        self.paid_early: list[set[Agent]] = [set() for _ in adapters]
        """The agents that have been rewarded in this episode, and are yet to act."""
        self.never_acted: set[str] = set()
        """Those that were so as the last episode with any ended, and are not known agents."""
        self._adapters, self._episode_stats = adapters, episode_stats
        self._layout, self._validator = layout, AgentValidator(layout)
        policies = layout.all_policies
        self._buffers = {
            name: _PolicyBuffer(name, policies[name], episode_stats, layout.mask_key)
            for name in dict.fromkeys(batched_as.values())
        }
        self._batched_as = batched_as
        self._mask_key = key = layout.mask_key
        self._mask_root = key.partition(".")[0]
        self._expects_masks = any(each.masked or each.declares(key) for each in policies.values())
        self.last_steps = [DictStep({}) for _ in adapters]
        """Each environment's last step or reset, as its adapter gave it."""
        is_waiting = any(each.masked is None for each in policies.values())
        self._missed_keys = frozenset(
            USUAL_KEYS[1:] if is_waiting and not (self._expects_masks or is_lenient) else ()
        )
        """A mask under one of these would not be applied, as the checks did not see it."""
        self._validated = list(adapters)
        self._active: list[dict[Agent, _AgentState]] = [{} for _ in adapters]
        self._episodes = [Episode() for _ in adapters]
        self._holds_last_observations = False

    def reset(self, env: int, seed: int | None) -> None:
        if self._holds_last_observations:
            self._encode()  # reset() may write over the arrays that step() returned.
        if self._adapters[env] is not self._validated[env]:
            self._validator, self._validated[env] = (
                AgentValidator(self._layout),
                self._adapters[env],
            )
        started = time.perf_counter()
        step = self._adapters[env].reset(seed)
        self._episode_stats.env_seconds += time.perf_counter() - started
        self._episodes[env] = self._episode_stats.new_episode()
        self._add_timesteps(env, step)

    def step(self, envs: Sequence[int], actions_by_policy: dict[str, Actions]) -> list[int]:
        actions: dict[int, dict[Agent, Any]] = {env: {} for env in envs}
        for policy, (slots, rows) in actions_by_policy.items():
            buffer = self._buffers[policy]
            if buffer.has_unlike_bounds:
                codecs = (buffer.active[slot].actions for slot in slots.tolist())
                decoded = [c.decode(row[None])[0] for c, row in zip(codecs, rows, strict=True)]
            else:
                decoded = buffer.layout.actions.decode(rows)
            for slot, action in zip(slots.tolist(), decoded, strict=True):
                state = buffer.active[slot]
                actions[state.env][state.agent] = action
        done_envs = []
        for env in envs:
            started = time.perf_counter()
            step = self._adapters[env].step(actions[env])
            self._episode_stats.env_seconds += time.perf_counter() - started
            self._episode_stats.count_step(self._episodes[env])
            if self._add_timesteps(env, step):
                is_outdated = self._adapters[env].is_outdated
                self._episode_stats.add_episode(self._episodes[env], is_outdated=is_outdated)
                self._holds_last_observations = True
                done_envs.append(env)
        return done_envs

    def poll(self) -> dict[str, TimeSteps]:
        self._encode()
        timesteps = {}
        for name, buffer in self._buffers.items():
            if buffer.encoded:
                timesteps[name], buffer.encoded = TimeSteps.join(buffer.encoded), []
        return timesteps

    def agent_in_slot(self, policy: str, slot: int) -> tuple[Agent, Any]:
        state = self._buffers[self._batched_as[policy]].active[slot]
        return state.agent, state.observation

    def action_codec(self, policy: str, slot: int) -> ActionCodec:
        return self._buffers[policy].active[slot].actions

    def last_infos(self, env: int) -> Mapping[Agent, Any]:
        return self.last_steps[env].infos

    def release(self) -> None:
        self._encode()

    def episode_return(self, env: int, policies: Collection[str]) -> float:
        return self._episodes[env].score(policies)

    def agent_count(self, env: int, policies: Collection[str]) -> int:
        return sum(state.policy in policies for state in self._active[env].values())

    def _encode(self) -> None:
        self._holds_last_observations = False
        for buffer in self._buffers.values():
            buffer.encode()

    def _add_timesteps(self, env: int, step: DictStep) -> bool:
        """Queue a time step for each agent in `step`. Return whether the episode is over."""
        active, step_count = self._active[env], self._episodes[env].length
        endings = {agent: TRUNCATED for agent, done in step.truncated.items() if done}
        endings.update({agent: TERMINATED for agent, done in step.terminated.items() if done})
        episode_ending = endings.pop(ALL, None)
        if episode_ending is not None:
            endings = dict.fromkeys(active, episode_ending) | endings
        is_over = episode_ending is not None or (
            bool(endings)
            and ALL not in (*step.terminated, *step.truncated)
            and endings.keys() >= {*active, *step.observations}
        )

        self._add_rewards(env, step.rewards, is_over)
        late = self._late_rewards
        if late.has_departures:
            back = step.observations.keys() - endings.keys() if late.wait else ()
            for policy, slot in late.release(env, step_count, back, is_over=is_over):
                self._buffers[policy].free(slot)

        has_masks, mask_key, self.last_steps[env] = self._expects_masks, self._mask_key, step
        is_reported = step_count and not self._adapters[env].is_outdated
        infos = self._episodes[env].infos or self._episode_stats.infos
        for name, info in step.infos.items():
            if not isinstance(info, dict):
                info = {name: info}  # A number beside the agents' infos.
            if info:
                has_masks = has_masks or self._mask_root in info or mask_key in info
                if not (has_masks or self._missed_keys.isdisjoint(info)):
                    refuse_other_masks(info, mask_key, _describe_agent(name, step_count))
                if is_reported:
                    infos.add(info, is_over or name in endings)

        for agent, step_type in endings.items():
            if state := active.pop(agent, None):
                last = step.observations.get(agent)
                last = state.observation if last is None else last
                state.buffer.pending.append(
                    (state.slot, env, step_type, state.reward, last, agent, step_count)
                )
                may_wait = not is_over and state.policy in self._layout.policies
                seat = state.policy, state.buffer.name, state.slot
                if not (may_wait and late.depart(env, step_count, agent, *seat)):
                    state.buffer.free(state.slot)
        if is_over:
            if self.paid_early[env]:
                self._count_those_who_never_acted(env)
            return True

        mask_infos = step.infos
        if method := self._layout.mask_method:
            acting = [agent for agent in step.observations if agent not in endings]
            masks = self._adapters[env].masks_from(method, acting)
            mask_infos = {agent: {mask_key: mask} for agent, mask in masks.items()}
        for agent, observation in step.observations.items():
            state, step_type = active.get(agent), NEXT
            if state is None:
                if agent in endings:
                    continue
                state = active[agent] = self._admit(agent, env)
                step_type = FIRST
            mask = mask_in(observation, mask_infos.get(agent), mask_key) if has_masks else None
            if mask is not None and state.buffer.mask_reader.notice():
                state.buffer.masks[len(state.buffer.pending)] = mask
            state.buffer.pending.append(
                (state.slot, env, step_type, state.reward, observation, agent, step_count)
            )
            state.reward, state.observation = 0.0, observation
        return False

    def _add_rewards(self, env: int, rewards: Mapping[Agent, Any], is_over: bool) -> None:
        active, episode = self._active[env], self._episodes[env]
        returns = episode.returns
        for agent, reward in rewards.items():
            if type(reward) is not float or not math.isfinite(reward):
                reward = checked_reward(reward, _describe_agent(agent, episode.length))
            if self.side_of and reward and agent != ALL:
                episode.side_returns[self.side_of(agent)] += reward
            if state := active.get(agent):
                state.reward += reward
                returns[state.policy] += reward
            elif reward and agent != ALL:
                policy = self._validator.policy_for(agent, self._adapters[env])
                returns[policy] += reward
                if not self._late_rewards.pay(env, episode.length, agent, reward, is_over=is_over):
                    self.paid_early[env].add(agent)
            elif reward and not self._is_lenient:
                check_common_reward(rewards)

    def _count_those_who_never_acted(self, env: int) -> None:
        """A game may end before a known player's first turn. Any other id may be a mistake."""
        policies, mapping = self._layout.policies, self._layout.mapping
        unknown = {
            str(agent)
            for agent in self.paid_early[env]
            if (policy := policies.get(mapping.policy_of(agent)))
            and str(agent) not in policy.agents
        }
        self._episode_stats.uncredited_rewards += len(unknown)
        self.never_acted = unknown or self.never_acted
        self.paid_early[env].clear()

    def _admit(self, agent: Agent, env: int) -> _AgentState:
        policy, actions = self._validator.admit(agent, self._adapters[env])
        self.paid_early[env].discard(agent)
        buffer = self._buffers[self._batched_as[policy]]
        if policy != buffer.name and actions is self._layout.policies[policy].actions:
            actions = buffer.layout.actions
        return _AgentState(agent, env, policy, buffer, actions)


def _describe_agent(agent: Agent, step: int) -> str:
    return f"Agent {agent}, step {step}"


def check_common_reward(rewards: Mapping[Agent, Any]) -> None:
    """A reward for `__all__` may only sum up the agents' own."""
    own = [float(reward) for agent, reward in rewards.items() if agent != ALL]
    common, sums = float(rewards.get(ALL, 0)), (0, sum(own), sum(own) / max(len(own), 1))
    if not any(math.isclose(common, each, rel_tol=1e-5) for each in sums):
        raise EnvError(
            f"A step has the reward {common:g} for {ALL}, which is no agent, so nothing would "
            "learn from it. Add it to each agent's, by its id."
        )


def checked_reward(reward: Any, who: str) -> float:
    try:
        value = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise EnvError(f"{who}: reward is {reward!r:.60}, not a number.") from None
    if not math.isfinite(value):
        raise EnvError(f"{who}: reward is {'NaN' if math.isnan(value) else value}.")
    return value
