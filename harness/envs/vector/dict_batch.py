"""Turns the steps of environments that return dicts by agent id into TimeSteps."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from harness.envs.adapters import ALL, Agent, DictStep
from harness.envs.layout import AgentValidator
from harness.envs.vector.batch import EnvBatch
from harness.envs.vector.timestep import FIRST, NEXT, TERMINATED, TRUNCATED, Actions, TimeSteps
from harness.errors import EnvError
from harness.spaces.actions import ActionCodec
from harness.spaces.masks import MASK, USUAL_KEYS, mask_in, refuse_other_masks


@dataclass(slots=True)
class _AgentState:
    """An agent whose episode is under way, with the reward earned since its last time step."""

    agent: Agent
    env: int
    policy: str
    buffer: "_PolicyBuffer"
    slot: int
    actions: ActionCodec
    reward: float = 0.0
    observation: Any = None


@dataclass
class _PolicyBuffer:
    """A policy's or a group's active agents by slot, and their time steps since the last poll."""

    name: str
    has_unlike_bounds: bool = False
    active: dict[int, _AgentState] = field(default_factory=dict)
    free_slots: list[int] = field(default_factory=list)
    pending: list[tuple[int, int, int, float, Any, Agent, int]] = field(default_factory=list)
    """Time steps to encode: slot, env, step type, reward, observation, agent, step number."""
    masks: dict[int, Any] = field(default_factory=dict)
    """The action masks of those time steps, by index."""

    def free(self, slot: int) -> None:
        del self.active[slot]
        self.free_slots.append(slot)


class DictEnvBatch(EnvBatch):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.paid_early: list[set[Agent]] = [set() for _ in self.adapters]
        """The agents that have been rewarded in this episode, and are yet to act."""
        self.never_acted: set[str] = set()
        """The unknown agents that were rewarded and never acted, in the last episode with any."""
        self.last_steps = [DictStep({}) for _ in self.adapters]
        """Each environment's last step or reset, as its adapter gave it."""
        self._validator, self._validated = AgentValidator(self.layout), list(self.adapters)
        self._buffers = {name: _PolicyBuffer(name) for name in self._batched_as.values()}
        self._active: list[dict[Agent, _AgentState]] = [{} for _ in self.adapters]
        self._holds_last_observations = False
        self._mask_root = self.layout.mask_key.partition(".")[0]
        self._expects_masks = bool(self._masked or self._observing_masks)
        self._missed_keys = frozenset[str]()
        """A mask under one of these would not be applied, as the checks did not see it."""
        is_waiting = any(each.masked is None for each in self._policies.values())
        if is_waiting and not self.experiment.env.is_lenient:
            self._missed_keys = frozenset(USUAL_KEYS[1:])

    def reset(self, env: int, seed: int | None) -> None:
        if self._holds_last_observations:
            self.release()  # reset() may write over the arrays that step() returned.
        if (adapter := self.adapters[env]) is not self._validated[env]:
            self._validator, self._validated[env] = AgentValidator(self.layout), adapter
        self._episodes[env] = self.stats.new_episode()
        self._add_timesteps(env, self.timed(adapter.reset, seed))

    def decoded(
        self, envs: Iterable[int], chosen: dict[str, Actions]
    ) -> dict[int, dict[Agent, Any]]:
        """For each environment, the actions by agent id."""
        actions: dict[int, dict[Agent, Any]] = {env: {} for env in envs}
        for policy, (slots, rows) in chosen.items():
            buffer = self._buffers[policy]
            if buffer.has_unlike_bounds:
                codecs = (buffer.active[slot].actions for slot in slots.tolist())
                decoded = [c.decode(row[None])[0] for c, row in zip(codecs, rows, strict=True)]
            else:
                decoded = self._policies[policy].actions.decode(rows)
            for slot, action in zip(slots.tolist(), decoded, strict=True):
                state = buffer.active[slot]
                actions[state.env][state.agent] = action
        return actions

    def step(self, envs: Sequence[int], actions_by_policy: dict[str, Actions]) -> list[int]:
        actions, done_envs = self.decoded(envs, actions_by_policy), []
        for env in envs:
            adapter, episode = self.adapters[env], self._episodes[env]
            step = self.timed(adapter.step, actions[env])
            episode.length += 1
            if episode.length > self.stats.longest:
                self.stats.longest = episode.length
            if self._add_timesteps(env, step):
                self.stats.add_episode(episode, is_outdated=adapter.is_outdated)
                self._holds_last_observations = True
                done_envs.append(env)
        return done_envs

    def agent_at(self, policy: str, slot: int) -> Agent:
        return self._buffers[self._batched_as[policy]].active[slot].agent

    def agent_in_slot(self, policy: str, slot: int) -> tuple[Agent, Any]:
        state = self._buffers[self._batched_as[policy]].active[slot]
        return state.agent, state.observation

    def action_codec(self, policy: str, slot: int) -> ActionCodec:
        return self._buffers[policy].active[slot].actions

    def last_infos(self, env: int) -> Mapping[Agent, Any]:
        return self.last_steps[env].infos

    def agent_count(self, env: int, policies: Collection[str]) -> int:
        return sum(state.policy in policies for state in self._active[env].values())

    def release(self) -> None:
        self._holds_last_observations = False
        for name, buffer in self._buffers.items():
            if buffer.pending:
                self._queued[name].append(self._encoded(buffer))

    def _encoded(self, buffer: _PolicyBuffer) -> TimeSteps:
        *numbers, observations, ids, steps = zip(*buffer.pending, strict=True)
        slots, envs, step_types, rewards = map(np.array, numbers)
        name, masks, buffer.pending, buffer.masks = buffer.name, buffer.masks, [], {}

        def who(row: int) -> str:
            return _describe_agent(ids[row], steps[row])

        rows, extras = self._policies[name].encode(observations, who)
        if self.applies_masks(name, has_seen_one=bool(masks)):
            given, has_mask = list(map(masks.get, range(len(rows)))), np.zeros(len(rows), bool)
            has_mask[list(masks)] = True
            extras[MASK] = self.mask_column(
                name, lambda: given, has_mask, step_types, np.array(steps), who
            )
        return TimeSteps(slots, envs, step_types, rewards, rows, extras)

    def _add_timesteps(self, env: int, step: DictStep) -> bool:
        """Queue a time step for each agent in `step`. Return whether the episode is over."""
        active, step_count = self._active[env], self._episodes[env].length
        endings = {agent: TRUNCATED for agent, done in step.truncated.items() if done}
        endings |= {agent: TERMINATED for agent, done in step.terminated.items() if done}
        episode_ending = endings.pop(ALL, None)
        if episode_ending is not None:
            endings = dict.fromkeys(active, episode_ending) | endings
        is_over = episode_ending is not None or (
            bool(endings)
            and ALL not in (*step.terminated, *step.truncated)
            and endings.keys() >= {*active, *step.observations}
        )

        self._add_rewards(env, step.rewards, is_over)
        late = self.late_rewards
        if late.has_departures:
            back = step.observations.keys() - endings.keys() if late.wait else ()
            for policy, slot in late.release(env, step_count, back, is_over=is_over):
                self._buffers[policy].free(slot)

        has_masks, mask_key, self.last_steps[env] = self._expects_masks, self.layout.mask_key, step
        is_reported = step_count and not self.adapters[env].is_outdated
        infos = self._episodes[env].infos or self.stats.infos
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
                may_wait = not is_over and state.policy in self.layout.policies
                seat = state.policy, state.buffer.name, state.slot
                if not (may_wait and late.depart(env, step_count, agent, *seat)):
                    state.buffer.free(state.slot)
        if is_over:
            if self.paid_early[env]:
                self._count_those_who_never_acted(env)
            return True

        mask_infos = step.infos
        if method := self.layout.mask_method:
            acting = [agent for agent in step.observations if agent not in endings]
            masks = self.adapters[env].masks_from(method, acting)
            mask_infos = {agent: {mask_key: mask} for agent, mask in masks.items()}
        for agent, observation in step.observations.items():
            state, step_type = active.get(agent), NEXT
            if state is None:
                if agent in endings:
                    continue
                state = active[agent] = self._admit(agent, env)
                step_type = FIRST
            mask = mask_in(observation, mask_infos.get(agent), mask_key) if has_masks else None
            if mask is not None:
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
                policy = self._validator.admit(agent, self.adapters[env])[0]
                returns[policy] += reward
                if not self.late_rewards.pay(env, episode.length, agent, reward, is_over=is_over):
                    self.paid_early[env].add(agent)
            elif reward and not self.experiment.env.is_lenient:
                check_common_reward(rewards)

    def _count_those_who_never_acted(self, env: int) -> None:
        """A game may end before a known player's first turn. Any other id may be a mistake."""
        policies, mapping = self.layout.policies, self.layout.mapping
        unknown = {
            str(agent)
            for agent in self.paid_early[env]
            if (policy := policies.get(mapping.policy_of(agent)))
            and str(agent) not in policy.agents
        }
        self.stats.uncredited_rewards += len(unknown)
        self.never_acted = unknown or self.never_acted
        self.paid_early[env].clear()

    def _admit(self, agent: Agent, env: int) -> _AgentState:
        policy, actions = self._validator.admit(agent, self.adapters[env])
        self.paid_early[env].discard(agent)
        buffer = self._buffers[self._batched_as[policy]]
        buffer.has_unlike_bounds |= actions is not self._policies[policy].actions
        slot = buffer.free_slots.pop() if buffer.free_slots else len(buffer.active)
        state = buffer.active[slot] = _AgentState(agent, env, policy, buffer, slot, actions)
        return state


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
