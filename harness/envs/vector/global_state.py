"""The global state that a central critic gets besides its agent's own observation."""

from functools import partial

import numpy as np

from harness.envs.adapters import Agent
from harness.envs.layout import EnvLayout
from harness.envs.vector.agent_memory import AgentIndex
from harness.envs.vector.batch import EnvBatch
from harness.envs.vector.normalizer import Normalizer
from harness.envs.vector.timestep import NEXT, TimeSteps, with_capacity
from harness.envs.vector.world_batch import WorldBatch

GLOBAL_STATE = "critic_view"
"""The global state's key in `TimeSteps.extras` and in a rollout."""
STATE = "_state"
"""The key of the state's normaliser, beside the policies'. No policy's name starts with `_`."""


def global_state_size(layout: EnvLayout) -> int:
    if layout.state:
        return layout.state.size
    if layout.is_fixed_team:
        return sum(len(p.agents) * p.observations.size for p in layout.all_policies.values())
    return sum(policy.observations.size + 1 for policy in layout.all_policies.values())


def describe_state(_row: int) -> str:
    return "The environment's state()"


class EnvState:
    """The environment's `state()`."""

    def __init__(self, batch: EnvBatch, normalize: Normalizer | None) -> None:
        assert batch.layout.state
        self._codec, self._batch, self._normalize = batch.layout.state, batch, normalize

    def __call__(self, timesteps: dict[str, TimeSteps]) -> np.ndarray:
        """A row for each environment. Only those of environments in `timesteps` are filled in."""
        (envs,) = np.bincount(np.concatenate([each.envs for each in timesteps.values()])).nonzero()
        if isinstance(batch := self._batch, WorldBatch):
            rows = self._codec.encode(batch.timed(batch.states), describe_state, envs)
        else:
            states = [batch.timed(batch.adapters[env].state) for env in envs.tolist()]
            rows = self._codec.encode(states, describe_state)
        states_by_env = np.zeros((envs[-1] + 1, self._codec.size), np.float32)
        states_by_env[envs] = self._normalize(rows) if self._normalize else rows
        return states_by_env


class ConcatenatedState:
    """Each agent's latest observation, side by side. An agent that is absent has zeros."""

    def __init__(self, batch: EnvBatch, envs: int) -> None:
        self._episode_stats, self._rows, self._places = batch.stats, {}, {}
        for name, policy in batch.layout.all_policies.items():
            team = sorted(policy.agents)
            # Agents outside the team share a last place, which the critic does not get.
            self._rows[name] = np.zeros((envs, len(team) + 1, policy.observations.size), np.float32)
            self._places[name] = AgentIndex(name, batch, partial(self._place_in, team))

    def __call__(self, timesteps: dict[str, TimeSteps]) -> np.ndarray:
        ended = []
        for name, each in timesteps.items():
            rows, places = self._rows[name], self._places[name](each)
            rows[each.envs, places] = each.observations[:, : rows.shape[2]]
            is_last = each.step_types > NEXT
            ended.append((rows, each.envs[is_last], places[is_last]))
        state = np.hstack([rows[:, :-1].reshape(len(rows), -1) for rows in self._rows.values()])
        for rows, envs, places in ended:
            rows[envs, places] = 0
        return state

    def _place_in(self, team: list[str], agent: Agent) -> int:
        if str(agent) in team:
            return team.index(str(agent))
        self._episode_stats.agents_outside_team += 1
        return len(team)


class MeanPooledState:
    """For each policy, the mean of its active agents' latest observations, and log(1 + count)."""

    def __init__(self, layout: EnvLayout, envs: int) -> None:
        self._envs = envs
        self._pools = {name: _Pool(p.observations.size) for name, p in layout.all_policies.items()}

    def __call__(self, timesteps: dict[str, TimeSteps]) -> np.ndarray:
        return np.hstack(
            [pool.pooled(timesteps.get(n), self._envs) for n, pool in self._pools.items()]
        )


class _Pool:
    def __init__(self, size: int) -> None:
        self._rows = np.zeros((0, size), np.float32)
        self._slot_envs = np.zeros(0, np.int64)
        """Each slot's environment, or -1 if it is empty."""

    def pooled(self, timesteps: TimeSteps | None, envs: int) -> np.ndarray:
        if timesteps is not None:
            slots = timesteps.slots
            self._rows = with_capacity(self._rows, slots.max() + 1)
            self._slot_envs = with_capacity(self._slot_envs, slots.max() + 1, -1)
            self._rows[slots] = timesteps.observations[:, : self._rows.shape[1]]
            self._slot_envs[slots] = timesteps.envs
        active = np.flatnonzero(self._slot_envs >= 0)
        active = active[np.argsort(self._slot_envs[active], kind="stable")]
        counts = np.bincount(self._slot_envs[active], minlength=envs)
        pooled = np.zeros((envs, self._rows.shape[1] + 1), np.float32)
        if len(active):
            filled = np.flatnonzero(counts)
            sums = np.add.reduceat(self._rows[active], (counts.cumsum() - counts)[filled])
            pooled[filled, :-1] = sums / counts[filled, None]
            pooled[:, -1] = np.log1p(counts)
        if timesteps is not None:
            # An agent's last observation counts in this mean, and in no later one.
            self._slot_envs[slots] = np.where(timesteps.step_types <= NEXT, timesteps.envs, -1)
        return pooled
