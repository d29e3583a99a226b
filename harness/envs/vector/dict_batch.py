"""Turns the steps of environments that return dicts by agent id into TimeSteps."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from harness.envs.adapters import ALL, Agent, DictStep
from harness.envs.layout import AgentValidator
from harness.envs.vector.batch import EnvBatch
from harness.envs.vector.timestep import FIRST, NEXT, TERMINATED, TRUNCATED, Actions, TimeSteps
from harness.errors import EnvError
from harness.spaces.actions import ActionCodec
from harness.spaces.masks import MASK, USUAL_KEYS, mask_in, refuse_other_masks

_PLAIN_NUMBERS = {float, int, np.float32, np.float64, np.int32, np.int64}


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
    seen: Sequence[Any] = ()
    place: int = 0
    """Its last observation is in that place of its roster's list."""

    @property
    def observation(self) -> Any:
        return self.seen[self.place]


class _Part(NamedTuple):
    """The agents of a roster that are batched together."""

    buffer: "_PolicyBuffer"
    pick: Callable[[list[Any]], Sequence[Any]]
    """Takes their values from a list that has one for each agent of the roster."""
    agents: Sequence[Agent]
    numbers: np.ndarray
    """Their slots, environments and step types."""


class _Roster:
    """The agents that get a time step from one step of an environment, in their order.

    Most steps have the same agents as the last. They use its roster, and need no loop over agents.
    """

    def __init__(self, states: Sequence[_AgentState], step_types: Sequence[int]) -> None:
        self.agents, self.observations = [state.agent for state in states], list[Any]()
        by_buffer: dict[_PolicyBuffer, list[int]] = {}
        by_policy: dict[str, list[int]] = {}
        for place, state in enumerate(states):
            state.seen, state.place = self.observations, place
            by_buffer.setdefault(state.buffer, []).append(place)
            by_policy.setdefault(state.policy, []).append(place)
        self.policies = [(name, _picker(places)) for name, places in by_policy.items()]
        self.parts = []
        columns = [s.slot for s in states], [s.env for s in states], list(step_types)
        for buffer, places in by_buffer.items():
            pick = _picker(places)
            numbers = np.array(list(map(pick, columns)))
            self.parts.append(_Part(buffer, pick, pick(self.agents), numbers))

    def queue(
        self, step: int, rewards: list[float], observations: Iterable[Any], masks: list[Any] | None
    ) -> None:
        self.observations[:] = observations
        for part in self.parts:
            buffer, pick = part[:2]
            if masks:
                buffer.masks += [None] * (len(buffer.rewards) - len(buffer.masks))
                buffer.masks += pick(masks)
            buffer.parts.append(part)
            buffer.steps.append(step)
            buffer.rewards += pick(rewards)
            buffer.observations += pick(self.observations)


def _picker(places: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    is_one_run = places[-1] - places[0] < len(places)
    return itemgetter(slice(places[0], places[-1] + 1)) if is_one_run else itemgetter(*places)


@dataclass(eq=False)
class _PolicyBuffer:
    """A policy's or a group's active agents by slot, and their time steps since the last poll."""

    name: str
    has_unlike_bounds: bool = False
    active: dict[int, _AgentState] = field(default_factory=dict)
    free_slots: list[int] = field(default_factory=list)
    parts: list[_Part] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    """Each part's place in its episode. The other lists have an entry for each time step."""
    rewards: list[float] = field(default_factory=list)
    observations: list[Any] = field(default_factory=list)
    masks: list[Any] = field(default_factory=list)
    """It stops at the last step that may have had one."""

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
        self._rosters: list[_Roster | None] = [None for _ in self.adapters]
        """That of each environment's last step, unless an agent began in it."""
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
            states = map(buffer.active.__getitem__, slots.tolist())
            for state, action in zip(states, decoded, strict=True):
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
            if buffer.parts:
                self._queued[name].append(self._encoded(buffer))

    def _encoded(self, buffer: _PolicyBuffer) -> TimeSteps:
        name, parts, steps, masks = buffer.name, buffer.parts, buffer.steps, buffer.masks
        observations = buffer.observations
        rewards = np.fromiter(buffer.rewards, np.float64, len(observations))
        buffer.parts, buffer.steps, buffer.masks = [], [], []
        buffer.observations, buffer.rewards = [], []
        numbers = np.concatenate([part.numbers for part in parts], axis=1)
        step_types = numbers[2]

        def who(row: int) -> str:
            pairs = zip(parts, steps, strict=True)
            return _describe_agent(*[(a, step) for part, step in pairs for a in part.agents][row])

        rows, extras = self._policies[name].encode(observations, who)
        has_mask = [mask is not None for mask in masks]
        if self.applies_masks(name, has_seen_one=True in has_mask):
            missing = len(rows) - len(masks)
            given, has_mask = masks + [None] * missing, has_mask + [False] * missing
            times = np.array(steps).repeat([len(part.agents) for part in parts])
            extras[MASK] = self.mask_column(
                name, lambda: given, np.array(has_mask), step_types, times, who
            )
        return TimeSteps(numbers[0], numbers[1], step_types, rewards, rows, extras)

    def _add_timesteps(self, env: int, step: DictStep) -> bool:
        """Queue a time step for each agent in `step`. Return whether the episode is over."""
        step_count, observations = self._episodes[env].length, step.observations
        endings, is_over = self._endings(env, step)
        roster, rewards = self._rosters[env], None
        if roster and not endings and roster.agents == list(observations):
            rewards = self._rewards_in_order(env, roster, step.rewards)
        if rewards is None:
            self._add_rewards(env, step.rewards, is_over)
        late = self.late_rewards
        if late.has_departures:
            back = observations.keys() - endings.keys() if late.wait else ()
            for policy, slot in late.release(env, step_count, back, is_over=is_over):
                self._buffers[policy].free(slot)

        self.last_steps[env] = step
        has_masks = self._read_infos(env, step.infos, endings, is_over)
        if endings:
            self._end(env, observations, endings, is_over)
        if is_over:
            self._rosters[env] = None
            if self.paid_early[env]:
                self._count_those_who_never_acted(env)
            return True

        if endings:
            observations = {a: each for a, each in observations.items() if a not in endings}
        if roster is None or rewards is None:
            roster, rewards = self._new_roster(env, observations)
        masks = self._masks(env, observations, step.infos) if has_masks else None
        roster.queue(step_count, rewards, observations.values(), masks)
        return False

    def _endings(self, env: int, step: DictStep) -> tuple[dict[Agent, int], bool]:
        """The step type of each agent that is done, and whether the episode is."""
        if not (any(step.terminated.values()) or any(step.truncated.values())):
            return {}, False
        endings = {agent: TRUNCATED for agent, done in step.truncated.items() if done}
        endings |= {agent: TERMINATED for agent, done in step.terminated.items() if done}
        if (episode_ending := endings.pop(ALL, None)) is not None:
            return dict.fromkeys(self._active[env], episode_ending) | endings, True
        says_nothing = ALL not in step.terminated and ALL not in step.truncated
        return endings, says_nothing and endings.keys() >= {*self._active[env], *step.observations}

    def _read_infos(
        self, env: int, infos: Mapping[Agent, Any], endings: Collection[Agent], is_over: bool
    ) -> bool:
        """Add up their numbers. Returns whether this step may have masks."""
        has_masks = self._expects_masks
        if not infos:
            return has_masks
        episode, mask_key = self._episodes[env], self.layout.mask_key
        is_reported = episode.length and not self.adapters[env].is_outdated
        sums = episode.infos or self.stats.infos
        for name, info in infos.items():
            if not isinstance(info, dict):
                info = {name: info}  # A number beside the agents' infos.
            if info:
                has_masks = has_masks or self._mask_root in info or mask_key in info
                if not (has_masks or self._missed_keys.isdisjoint(info)):
                    refuse_other_masks(info, mask_key, _describe_agent(name, episode.length))
                if is_reported:
                    sums.add(info, is_over or name in endings)
        return has_masks

    def _end(
        self, env: int, observations: Mapping[Agent, Any], endings: dict[Agent, int], is_over: bool
    ) -> None:
        active, step_count = self._active[env], self._episodes[env].length
        states = [active.pop(agent) for agent in endings if agent in active]
        last = [
            state.observation if (given := observations.get(state.agent)) is None else given
            for state in states
        ]
        roster = _Roster(states, [endings[state.agent] for state in states])
        roster.queue(step_count, [state.reward for state in states], last, None)
        for state in states:
            may_wait = not is_over and state.policy in self.layout.policies
            seat = state.agent, state.policy, state.buffer.name, state.slot
            if not (may_wait and self.late_rewards.depart(env, step_count, *seat)):
                state.buffer.free(state.slot)

    def _new_roster(self, env: int, agents: Iterable[Agent]) -> tuple[_Roster, list[float]]:
        """Admit those that are new, and take the reward that each of the others has earned."""
        active, states, step_types, rewards = self._active[env], [], [], []
        for agent in agents:
            step_types.append(NEXT if agent in active else FIRST)
            states.append(state := active.get(agent) or self._admit(agent, env))
            rewards.append(state.reward)
            state.reward = 0.0
        roster = _Roster(states, step_types)
        self._rosters[env] = None if FIRST in step_types else roster
        return roster, rewards

    def _masks(
        self, env: int, observations: Mapping[Agent, Any], infos: Mapping[Agent, Any]
    ) -> list[Any]:
        key = self.layout.mask_key
        if method := self.layout.mask_method:
            masks = self.timed(self.adapters[env].masks_from, method, list(observations))
            infos = {agent: {key: mask} for agent, mask in masks.items()}
        return [mask_in(each, infos.get(agent), key) for agent, each in observations.items()]

    def _rewards_in_order(
        self, env: int, roster: _Roster, rewards: Mapping[Agent, Any]
    ) -> list[float] | None:
        """As `_add_rewards`, if the roster's agents and no others have a plain, finite number."""
        if self.side_of or len(rewards) != len(roster.agents):
            return None
        is_in_order = list(rewards) == roster.agents
        values: list[Any] = list(
            rewards.values() if is_in_order else map(rewards.get, roster.agents)
        )
        if (kinds := set(map(type, values))) != {float}:
            if not kinds <= _PLAIN_NUMBERS:
                return None
            values = list(map(float, values))
        if not math.isfinite(sum(values)):
            return None
        returns = self._episodes[env].returns
        for name, pick in roster.policies:
            returns[name] = sum(pick(values), returns[name])
        return values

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
        state = _AgentState(agent, env, policy, buffer, slot, actions)
        buffer.active[slot] = self._active[env][agent] = state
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
