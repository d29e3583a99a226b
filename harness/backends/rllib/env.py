"""An MultiAgentVectorEnv as a MultiAgentEnv, for RLlib's own samplers."""

from typing import Any

import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from harness.algorithms.interfaces import TrialSpec
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.envs.vector.timestep import FIRST, NEXT, TERMINATED, TRUNCATED, Actions

WAS_TERMINATED = "harness_terminated"
ById = dict[str, Any]


def policy_of(alias: str, *_: Any, **__: Any) -> str:
    return alias.partition("#")[0]


class RLlibEnv(MultiAgentEnv):
    """RLlib refuses an id that returns, so each life gets an alias: `policy#number`.

    It also ends an episode once every agent that it knows is done, even if others arrive. So when
    that happens it is told that the episode is over, and its next reset() carries on from there.
    Returns are counted in the MultiAgentVectorEnv, which sees the true episodes.
    """

    def __init__(self, config: Any) -> None:
        super().__init__()
        spec: TrialSpec = config["job"]
        self._policies = spec.layout.policies
        self.possible_agents = list(self._policies)
        self.observation_spaces = {name: p.flat_space for name, p in self._policies.items()}
        self.action_spaces = {name: p.actions.flat_space for name, p in self._policies.items()}
        self._shapes = {name: space.shape for name, space in self.observation_spaces.items()}
        self._aliases: dict[tuple[str, int], str] = {}
        self._slots: dict[str, int] = {}
        self._newcomers: list[tuple[str, int, np.ndarray]] = []
        self._lives = 0

    def attach(self, vector_env: MultiAgentVectorEnv, seed: int) -> None:
        """Give it the real environment, which RLlib's idle copies never need."""
        self._vector_env = vector_env
        vector_env.reset(0, seed)
        self._read()

    def get_observation_space(self, agent_id: Any) -> Any:
        return self._policies[policy_of(agent_id)].flat_space

    def get_action_space(self, agent_id: Any) -> Any:
        return self._policies[policy_of(agent_id)].actions.flat_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        while not self._newcomers:
            self._advance({})
        self._lives = 0
        return self._welcome(), {}

    def step(self, action_dict: Any) -> tuple[Any, Any, Any, Any, Any]:
        seen = self._advance(action_dict)
        while not (seen or self._newcomers):
            seen = self._advance({})
        observations = {alias: row for alias, (row, _, _) in seen.items()}
        rewards = {alias: reward for alias, (_, reward, _) in seen.items()}
        terminated = {alias: kind == TERMINATED for alias, (_, _, kind) in seen.items()}
        truncated = {alias: kind == TRUNCATED for alias, (_, _, kind) in seen.items()}
        # The RLModule stack marks all of an episode's last agents terminated if any agent was.
        infos = {alias: {WAS_TERMINATED: flag} for alias, flag in terminated.items()}
        over = not self._slots
        if not over:
            observations |= self._welcome()
        return (
            observations,
            rewards,
            terminated | {"__all__": False},
            truncated | {"__all__": over},
            infos,
        )

    def _advance(self, actions: ById) -> dict[str, tuple[np.ndarray, float, int]]:
        orders = {}
        for name, policy in self._policies.items():
            if acting := [alias for alias in actions if policy_of(alias) == name]:
                rows = np.array([actions[alias] for alias in acting]).reshape(len(acting), -1)
                slots = np.array([self._slots[alias] for alias in acting])
                orders[name] = Actions(slots, rows.astype(policy.actions.dtype))
        if self._vector_env.step([0], orders):
            self._vector_env.reset(0)
        return self._read()

    def _read(self) -> dict[str, tuple[np.ndarray, float, int]]:
        seen = {}
        for name, timesteps in self._vector_env.poll().items():
            rows = timesteps.observations.reshape(-1, *self._shapes[name])
            facts = (
                timesteps.slots.tolist(),
                timesteps.step_types.tolist(),
                timesteps.rewards.tolist(),
            )
            for slot, kind, reward, row in zip(*facts, rows, strict=True):
                if kind == FIRST:
                    self._newcomers.append((name, slot, row))
                    continue
                seen[self._aliases[name, slot]] = row, reward, kind
                if kind != NEXT:
                    del self._slots[self._aliases.pop((name, slot))]
        return seen

    def _welcome(self) -> ById:
        observations = {}
        for name, slot, row in self._newcomers:
            alias = self._aliases[name, slot] = f"{name}#{self._lives}"
            self._lives += 1
            self._slots[alias], observations[alias] = slot, row
        self._newcomers = []
        return observations
