"""Presents our vector environment to RLlib's own samplers, as a MultiAgentEnv."""

from typing import Any

import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from harness.algorithms.interfaces import TrialSpec
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.envs.vector.timestep import FIRST, NEXT, TERMINATED, TRUNCATED, Actions

TRIAL_SPEC = "trial_spec"
"""The key in RLlib's `env_config`, which reaches every runner."""
WAS_TERMINATED = "harness_terminated"
ById = dict[str, Any]


def policy_of(alias: str, *_: Any, **__: Any) -> str:
    return alias.partition("#")[0]


class RLlibEnv(MultiAgentEnv):
    """RLlib refuses an agent id that comes back, so each appearance gets an alias: `policy#number`.

    RLlib also ends an episode once every agent that it knows is done, even if new ones join. It is
    then told that the episode is over, and its next reset() carries on with the new agents.
    Returns are counted in the vector environment, which sees the real episodes.
    """

    def __init__(self, config: Any) -> None:
        super().__init__()
        spec: TrialSpec = config[TRIAL_SPEC]
        self._policies = spec.layout.policies
        self.possible_agents = list(self._policies)
        self.observation_spaces = {name: p.flat_space for name, p in self._policies.items()}
        self.action_spaces = {name: p.actions.flat_space for name, p in self._policies.items()}
        self._shapes = {name: space.shape for name, space in self.observation_spaces.items()}
        self._aliases: dict[tuple[str, int], str] = {}
        self._slots: dict[str, int] = {}
        self._new_agents: list[tuple[str, int, np.ndarray]] = []
        self._aliases_given = 0

    def attach(self, vector_env: MultiAgentVectorEnv, seed: int) -> None:
        """Connect a real environment. The copies that RLlib makes to read spaces need none."""
        self._vector_env = vector_env
        vector_env.reset(0, seed)
        self._read()

    def get_observation_space(self, agent_id: Any) -> Any:
        return self._policies[policy_of(agent_id)].flat_space

    def get_action_space(self, agent_id: Any) -> Any:
        return self._policies[policy_of(agent_id)].actions.flat_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        while not self._new_agents:
            self._advance({})
        self._aliases_given = 0
        return self._add_new_agents(), {}

    def step(self, action_dict: Any) -> tuple[Any, Any, Any, Any, Any]:
        stepped = self._advance(action_dict)
        while not (stepped or self._new_agents):
            stepped = self._advance({})
        observations = {alias: row for alias, (row, _, _) in stepped.items()}
        rewards = {alias: reward for alias, (_, reward, _) in stepped.items()}
        terminated = {
            alias: step_type == TERMINATED for alias, (_, _, step_type) in stepped.items()
        }
        truncated = {alias: step_type == TRUNCATED for alias, (_, _, step_type) in stepped.items()}
        # The RLModule stack marks all of an episode's last agents terminated if any agent was.
        infos = {alias: {WAS_TERMINATED: flag} for alias, flag in terminated.items()}
        over = not self._slots
        if not over:
            observations |= self._add_new_agents()
        return (
            observations,
            rewards,
            terminated | {"__all__": False},
            truncated | {"__all__": over},
            infos,
        )

    def _advance(self, actions: ById) -> dict[str, tuple[np.ndarray, float, int]]:
        by_policy = {}
        for name, policy in self._policies.items():
            if acting := [alias for alias in actions if policy_of(alias) == name]:
                rows = np.array([actions[alias] for alias in acting]).reshape(len(acting), -1)
                slots = np.array([self._slots[alias] for alias in acting])
                by_policy[name] = Actions(slots, rows.astype(policy.actions.dtype))
        if self._vector_env.step([0], by_policy):
            self._vector_env.reset(0)
        return self._read()

    def _read(self) -> dict[str, tuple[np.ndarray, float, int]]:
        stepped = {}
        for name, timesteps in self._vector_env.poll().items():
            rows = timesteps.observations.reshape(-1, *self._shapes[name])
            fields = (
                timesteps.slots.tolist(),
                timesteps.step_types.tolist(),
                timesteps.rewards.tolist(),
            )
            for slot, step_type, reward, row in zip(*fields, rows, strict=True):
                if step_type == FIRST:
                    self._new_agents.append((name, slot, row))
                    continue
                stepped[self._aliases[name, slot]] = row, reward, step_type
                if step_type != NEXT:
                    del self._slots[self._aliases.pop((name, slot))]
        return stepped

    def _add_new_agents(self) -> ById:
        observations = {}
        for name, slot, row in self._new_agents:
            alias = self._aliases[name, slot] = f"{name}#{self._aliases_given}"
            self._aliases_given += 1
            self._slots[alias], observations[alias] = slot, row
        self._new_agents = []
        return observations
