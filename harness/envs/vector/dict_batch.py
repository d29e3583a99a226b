"""Follows the lives of agents in environments that speak in dicts."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from harness.envs.adapters import ALL, Agent, DictStep, EnvAdapter
from harness.envs.spec import AgentValidator, EnvLayout, PolicySpaces
from harness.envs.vector.episode_stats import Episode, EpisodeStats
from harness.envs.vector.timestep import FIRST, NEXT, TERMINATED, TRUNCATED, Actions, TimeSteps
from harness.errors import EnvError
from harness.spaces.masks import MASK, MaskShapeError, mask_in, read_masks


class _AgentState:
    __slots__ = ("agent", "env", "observation", "reward", "slot", "team")

    def __init__(self, agent: Agent, env: int, team: "_PolicyBuffer") -> None:
        self.agent, self.env, self.team = agent, env, team
        self.slot = team.seat(self)
        self.reward = 0.0
        self.observation: Any = None


class _PolicyBuffer:
    """One policy's living agents, and what they have seen since it was last taken."""

    def __init__(self, name: str, layout: PolicySpaces) -> None:
        self.name, self.layout = name, layout
        self.lives: dict[int, _AgentState] = {}
        self.free: list[int] = []
        self.events: list[tuple[int, int, int, float, Any, Agent, int]] = []
        self.masks: dict[int, Any] = {}
        """By the number of the event."""
        self.encoded: list[TimeSteps] = []

    def seat(self, life: _AgentState) -> int:
        slot = self.free.pop() if self.free else len(self.lives)
        self.lives[slot] = life
        return slot

    def encode(self) -> None:
        if self.events:
            slots, envs, step_types, rewards, raw, agents, steps = zip(*self.events, strict=True)
            self.events = []

            def who(row: int) -> str:
                return _who(agents[row], steps[row])

            rows = self.layout.observations.encode(raw, who)
            columns = (
                np.array(slots),
                np.array(envs),
                np.array(step_types),
                np.array(rewards, np.float32),
            )
            extras = {}
            if self.layout.masked:
                given, self.masks = list(map(self.masks.get, range(len(rows)))), {}
                try:
                    extras[MASK] = read_masks(given, columns[2] <= NEXT, self.layout.actions, who)
                except MaskShapeError as error:
                    error.policy = self.name
                    raise
            self.encoded.append(TimeSteps(*columns, rows, extras))


class DictEnvBatch:
    def __init__(
        self, adapters: Sequence[EnvAdapter], layout: EnvLayout, episode_stats: EpisodeStats
    ) -> None:
        self._adapters, self._episode_stats = adapters, episode_stats
        self._validator = AgentValidator(layout)
        self._teams = {
            name: _PolicyBuffer(name, each) for name, each in layout.all_policies.items()
        }
        self._any_masked = any(policy.masked for policy in layout.all_policies.values())
        self._lives: list[dict[Agent, _AgentState]] = [{} for _ in adapters]
        self._episodes = [Episode() for _ in adapters]
        self._holds_last_observations = False

    def reset(self, env: int, seed: int | None) -> None:
        if self._holds_last_observations:
            self._encode()  # reset() may write over the arrays that step() returned.
        started = time.perf_counter()
        step = self._adapters[env].reset(seed)
        self._episode_stats.env_seconds += time.perf_counter() - started
        self._episodes[env] = Episode()
        self._read(env, step)

    def step(self, envs: Sequence[int], orders: dict[str, Actions]) -> list[int]:
        actions: dict[int, dict[Agent, Any]] = {env: {} for env in envs}
        for policy, (slots, rows) in orders.items():
            team = self._teams[policy]
            for slot, action in zip(slots.tolist(), team.layout.actions.decode(rows), strict=True):
                life = team.lives[slot]
                actions[life.env][life.agent] = action
        over = []
        for env in envs:
            started = time.perf_counter()
            step = self._adapters[env].step(actions[env])
            self._episode_stats.env_seconds += time.perf_counter() - started
            self._episodes[env].length += 1
            if self._read(env, step):
                self._episode_stats.episodes.append(self._episodes[env])
                self._holds_last_observations = True
                over.append(env)
        return over

    def poll(self) -> dict[str, TimeSteps]:
        self._encode()
        taken = {}
        for name, team in self._teams.items():
            if team.encoded:
                taken[name], team.encoded = TimeSteps.join(team.encoded), []
        return taken

    def agent_in_slot(self, policy: str, slot: int) -> tuple[Agent, Any]:
        life = self._teams[policy].lives[slot]
        return life.agent, life.observation

    def _encode(self) -> None:
        self._holds_last_observations = False
        for team in self._teams.values():
            team.encode()

    def _read(self, env: int, step: DictStep) -> bool:
        """Turn one step into events, and say whether the episode is over."""
        lives, now = self._lives[env], self._episodes[env].length
        self._pay(env, step.rewards)
        has_masks = self._any_masked
        for info in step.infos.values():
            if info and isinstance(info, dict):
                has_masks |= MASK in info
                if now:
                    self._episode_stats.note(info)

        endings = {agent: TRUNCATED for agent, done in step.truncated.items() if done}
        endings.update({agent: TERMINATED for agent, done in step.terminated.items() if done})
        for_all = endings.pop(ALL, None)
        if for_all is not None:
            endings = dict.fromkeys(lives, for_all) | endings
        for agent, kind in endings.items():
            if life := lives.pop(agent, None):
                last = step.observations.get(agent)
                last = life.observation if last is None else last
                life.team.events.append((life.slot, env, kind, life.reward, last, agent, now))
                del life.team.lives[life.slot]
                life.team.free.append(life.slot)
        if for_all is not None:
            return True

        for agent, observation in step.observations.items():
            life, kind = lives.get(agent), NEXT
            if life is None:
                if agent in endings:
                    continue
                life = lives[agent] = _AgentState(agent, env, self._team_of(agent, env))
                kind = FIRST
            if has_masks and (mask := mask_in(observation, step.infos.get(agent))) is not None:
                self._episode_stats.masks_seen.add(life.team.name)
                if life.team.layout.masked:
                    life.team.masks[len(life.team.events)] = mask
            life.team.events.append((life.slot, env, kind, life.reward, observation, agent, now))
            life.reward, life.observation = 0.0, observation
        return bool(endings) and not lives and ALL not in (*step.terminated, *step.truncated)

    def _pay(self, env: int, rewards: Mapping[Agent, Any]) -> None:
        lives, episode = self._lives[env], self._episodes[env]
        returns = episode.returns
        for agent, reward in rewards.items():
            if type(reward) is not float or not math.isfinite(reward):
                reward = checked_reward(reward, _who(agent, episode.length))
            if life := lives.get(agent):
                life.reward += reward
                returns[life.team.name] += reward
            elif reward and agent != ALL:
                returns[self._team_of(agent, env).name] += reward
                self._episode_stats.uncredited_rewards += 1

    def _team_of(self, agent: Agent, env: int) -> _PolicyBuffer:
        return self._teams[self._validator.admit(agent, self._adapters[env])]


def _who(agent: Agent, step: int) -> str:
    return f"Agent {agent}, step {step}"


def checked_reward(reward: Any, who: str) -> float:
    try:
        value = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise EnvError(f"{who}: reward is {reward!r:.60}, not a number.") from None
    if not math.isfinite(value):
        raise EnvError(f"{who}: reward is {'NaN' if math.isnan(value) else value}.")
    return value
