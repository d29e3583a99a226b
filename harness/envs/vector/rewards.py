"""Rewards that go to another action than the one before them: late ones, and a team's."""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from harness.config import Experiment
from harness.envs.adapters import Agent
from harness.envs.vector.episode_stats import EpisodeStats
from harness.envs.vector.timestep import (
    FIRST,
    NEXT,
    Actions,
    TimeSteps,
    slots_needed,
    with_capacity,
)

if TYPE_CHECKING:
    from harness.envs.vector.batch import EnvBatch

_MAX_REMEMBERED = 10_000
"""Of the agents that have left one episode, which may never end."""
_MARGIN = 4
"""How many times as long to wait as a reward that was missed took."""


@dataclass
class _Held:
    """An agent that is done, and keeps its slot until its last time step is delivered."""

    name: str
    slot: int
    gamma: float
    reward: float = 0.0
    discount: float = 1.0
    timestep: TimeSteps | None = None


class LateRewards:
    """Credits a reward that comes after its agent is done to that agent's last action.

    The agent's last time step is held back, but only in an environment that has been seen to pay
    late: holding may put it in a later batch than the steps before it.
    """

    def __init__(self, experiment: Experiment, wait: int, stats: EpisodeStats) -> None:
        self._experiment, self._stats = experiment, stats
        self.wait = wait
        """For how many steps a time step is held. It grows with the delays that are seen."""
        self.share: Callable[[int], float] = lambda _: 1.0
        """The part of its own reward that an agent of that environment learns from."""
        self.found_gammas: Mapping[str, float] = {}
        """What `gamma: auto` stands for in each policy, where rewards are learned from."""
        self.has_departures = False
        self._left_at: dict[int, dict[Agent, int]] = defaultdict(dict)
        self._held: dict[int, dict[Agent, _Held]] = defaultdict(dict)
        self._by_slot: dict[tuple[str, int], _Held] = {}
        self._due: list[_Held] = []

    def depart(self, env: int, step: int, agent: Agent, policy: str, name: str, slot: int) -> bool:
        """An agent is done before its episode is. Returns whether it is held.

        `name` is what its policy's time steps go under.
        """
        left_at, self.has_departures = self._left_at[env], True
        left_at.pop(agent, None)
        left_at[agent] = step
        if len(left_at) > _MAX_REMEMBERED and next(iter(left_at)) not in self._held[env]:
            del left_at[next(iter(left_at))]
        if self.wait:
            gamma = self._experiment.settings_of(policy).training.gamma
            self._held[env][agent] = self._by_slot[name, slot] = _Held(
                name, slot, self.found_gammas.get(policy, 1.0) if gamma == "auto" else gamma
            )
        return bool(self.wait)

    def pay(self, env: int, step: int, agent: Agent, reward: float, *, is_over: bool) -> bool:
        """Reward an agent that is not active. Returns whether it has acted in this episode."""
        if agent not in self._left_at[env]:
            return False
        delay = step - self._left_at[env][agent]
        if held := self._held[env].get(agent):
            # Each payment counts as a step of its own. Else leaving would escape the discount.
            held.reward += held.discount * reward * self.share(env)
            held.discount *= held.gamma
            self.wait = max(self.wait, 2 * delay)
        else:
            self._stats.uncredited_rewards += 1
            self.wait = max(self.wait, _MARGIN * (step if is_over else delay))
        return True

    def release(
        self, env: int, step: int, acting: Container[Agent], *, is_over: bool
    ) -> list[tuple[str, int]]:
        """Stop waiting for the agents that are back or overdue. Returns their names and slots."""
        held, left_at = self._held[env], self._left_at[env]
        if not (held or is_over):
            return []
        agents = [a for a in held if is_over or a in acting or step >= left_at[a] + self.wait]
        released = [held.pop(agent) for agent in agents]
        if is_over:
            left_at.clear()
        for each in released:
            del self._by_slot[each.name, each.slot]
        self._due += released
        return [(each.name, each.slot) for each in released]

    def without_held(self, name: str, timesteps: TimeSteps) -> TimeSteps | None:
        """Keep the last time steps of the agents that are held. Returns the others, if any."""
        if not self._by_slot:
            return timesteps
        is_free = np.ones(len(timesteps.slots), bool)
        for row in np.flatnonzero(timesteps.step_types > NEXT).tolist():
            if held := self._by_slot.get((name, int(timesteps.slots[row]))):
                held.timestep, is_free[row] = timesteps.take(np.array([row])), False
        return timesteps.take(is_free) if is_free.any() else None

    def take_due(self) -> list[tuple[str, TimeSteps]]:
        """The time steps that have been released. Self-play's opponents have kept their own."""
        if not self._due:
            return []
        due, self._due = self._due, []
        return [
            (each.name, last._replace(rewards=last.rewards + each.reward))
            for each in due
            if (last := each.timestep)
        ]


class TeamReward:
    """`env.team_reward`: one reward for all learners, from a running total for each environment.

    An agent earns what the total has grown by since its last time step, so one that waits for its
    turn misses nothing.
    """

    def __init__(
        self, env_batch: "EnvBatch", envs: int, team: Collection[str], *, is_mean: bool
    ) -> None:
        self._env_batch, self._team, self._is_mean = env_batch, team, is_mean
        self._totals = np.zeros(envs)
        self._paid: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(0))
        """For each policy and slot, the total at that agent's last time step."""

    def step(self, envs: Sequence[int], actions: dict[str, Actions]) -> list[int]:
        """As the batch's `step`, and add up that step's rewards."""
        batch, team = self._env_batch, self._team
        before = [(batch.episode_return(env, team), self.share(env)) for env in envs]
        done_envs = batch.step(envs, actions)
        for env, (earlier, share) in zip(envs, before, strict=True):
            self._totals[env] += (batch.episode_return(env, team) - earlier) * share
        return done_envs

    def share(self, env: int) -> float:
        """How much of one agent's reward goes into the team's."""
        return 1 / max(self._env_batch.agent_count(env, self._team), 1) if self._is_mean else 1.0

    def rewards(self, policy: str, timesteps: TimeSteps) -> np.ndarray:
        slots, totals = timesteps.slots, self._totals[timesteps.envs]
        paid = self._paid[policy] = with_capacity(self._paid[policy], slots_needed(slots))
        rewards = np.where(timesteps.step_types == FIRST, 0, totals - paid[slots])
        goes_on = timesteps.step_types <= NEXT
        paid[slots[goes_on]] = totals[goes_on]
        return rewards
