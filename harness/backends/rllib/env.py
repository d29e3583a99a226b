"""Presents our vector environment to RLlib's own samplers, as a MultiAgentEnv."""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from harness.algorithms.interfaces import TrialSpec
from harness.envs.adapters import ALL, SingleAgentAdapter
from harness.envs.spec import PolicyMapping
from harness.envs.vector.env import MAX_EMPTY_STEPS, MultiAgentVectorEnv
from harness.envs.vector.timestep import FIRST, NEXT, TERMINATED, TRUNCATED, Actions
from harness.errors import EnvError

TRIAL_SPEC = "harness/trial_spec"
"""The key in RLlib's `env_config`, which reaches every runner. The others are `env.args`."""
_COMMON = "__common__"
_POLICY_STACKS_AGENT = "agent0"
"""The id for which `episode.last_info_for()` and its like look when they are given none."""
ById = dict[Hashable, Any]


class _Alias(str):
    """An id that is not the environment's, and so carries its policy."""

    policy: str


def _alias(text: str, policy: str) -> _Alias:
    alias = _Alias(text)
    alias.policy = policy
    return alias


def policy_of(mapping: PolicyMapping, agent: Hashable, *_: Any, **__: Any) -> str:
    return agent.policy if isinstance(agent, _Alias) else mapping.policy_of(agent)


class _AgentStep(NamedTuple):
    row: np.ndarray
    reward: float
    step_type: int
    info: dict[Any, Any]


class RLlibEnv(MultiAgentEnv):
    """One of RLlib's episodes is one real episode, with the environment's own ids and infos.

    RLlib refuses an id that comes back, so an agent's second appearance is `id#2`, and so on.
    """

    def __init__(self, config: Any) -> None:
        super().__init__()
        spec: TrialSpec = config[TRIAL_SPEC]
        self._policies, self._mapping = spec.layout.policies, spec.layout.mapping
        self._is_policy_stack = spec.experiment.framework == "tensorflow"
        known = {
            _alias(agent, name): policy
            for name, policy in self._policies.items()
            for agent in policy.agents or [f"{name}#"]
        }
        self.possible_agents = list(known)
        self.observation_spaces = {agent: policy.flat_space for agent, policy in known.items()}
        self.action_spaces = {agent: policy.actions.flat_space for agent, policy in known.items()}
        self._shapes = {name: policy.flat_space.shape for name, policy in self._policies.items()}

    def attach(self, vector_env: MultiAgentVectorEnv, seed: int | None) -> None:
        """Connect a real environment. The copies that RLlib makes to read spaces need none."""
        self._vector_env, self._seed, self._steps_unseen = vector_env, seed, 0
        self._ids: dict[tuple[str, int], tuple[Hashable, Hashable]] = {}
        """For each policy and slot, the agent's own id and the one that RLlib knows."""
        self._slots: dict[Hashable, tuple[str, int]] = {}
        self._appearances: Counter[Hashable] = Counter()
        self._held_back: dict[Hashable, _AgentStep] = {}
        self.last_terminated: dict[Hashable, bool] = {}
        """Each agent's flag in the last step."""

    def get_observation_space(self, agent_id: Any) -> Any:
        return self._policies[policy_of(self._mapping, agent_id)].flat_space

    def get_action_space(self, agent_id: Any) -> Any:
        return self._policies[policy_of(self._mapping, agent_id)].actions.flat_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        """The real reset comes only now, so that on_episode_end finds the episode's last state."""
        steps: dict[Hashable, _AgentStep] = {}
        while not steps:  # An episode may end before any agent with a network has acted.
            self._appearances.clear()
            self._vector_env.reset(0, self._seed)
            steps, is_over, self._seed = self._read(), False, None
            while not (steps or is_over):
                steps, is_over = self._advance({})
        return {agent: step.row for agent, step in steps.items()}, self._infos(steps)

    def step(self, action_dict: Any) -> tuple[Any, Any, Any, Any, Any]:
        steps, is_over = self._advance(action_dict)
        while not (is_over or (steps and self._slots)):
            later, is_over = self._advance({})
            steps |= later
        steps, self._held_back = self._held_back | steps, {}
        joining = [agent for agent, step in steps.items() if step.step_type == FIRST]
        if not is_over and len(joining) == len(self._slots) and not self._is_policy_stack:
            # The RLModule stack would end the episode, as every agent that it knows is done.
            last = next(agent for agent, step in steps.items() if step.step_type > NEXT)
            self._held_back[last] = steps.pop(last)
        acted = {agent: step for agent, step in steps.items() if step.step_type != FIRST}
        terminated = {agent: step.step_type == TERMINATED for agent, step in acted.items()}
        truncated = {agent: step.step_type == TRUNCATED for agent, step in acted.items()}
        is_terminated, self.last_terminated = is_over and all(terminated.values()), terminated
        return (
            {agent: step.row for agent, step in steps.items()},
            {agent: step.reward for agent, step in acted.items()},
            terminated | {ALL: is_terminated},
            truncated | {ALL: is_over and not is_terminated},
            self._infos(steps),
        )

    def _advance(self, actions: ById) -> tuple[dict[Hashable, _AgentStep], bool]:
        """Take a real step. Also returns whether the episode is over."""
        by_policy = {}
        for name, policy in self._policies.items():
            if acting := [agent for agent in actions if self._slots[agent][0] == name]:
                rows = np.array([actions[agent] for agent in acting]).reshape(len(acting), -1)
                slots = np.array([self._slots[agent][1] for agent in acting])
                by_policy[name] = Actions(slots, rows.astype(policy.actions.dtype))
        self._steps_unseen = 0 if by_policy else self._steps_unseen + 1
        if self._steps_unseen > MAX_EMPTY_STEPS:
            raise EnvError(f"No agent with a network has acted in {MAX_EMPTY_STEPS:,} steps.")
        is_over = bool(self._vector_env.step([0], by_policy))
        return self._read(), is_over

    def _read(self) -> dict[Hashable, _AgentStep]:
        steps, infos = {}, self._vector_env.env_batch.last_infos(0)
        for name, timesteps in self._vector_env.poll().items():
            rows = timesteps.observations.reshape(-1, *self._shapes[name])
            fields = (each.tolist() for each in (timesteps.slots, timesteps.step_types))
            for slot, step_type, reward, row in zip(*fields, timesteps.rewards, rows, strict=True):
                if step_type == FIRST:
                    self._add_agent(name, slot)
                own_id, agent = self._ids[name, slot]
                info: dict[Any, Any] = {}
                for part in (infos.get(ALL), infos.get(own_id)):
                    info.update(part if isinstance(part, Mapping) else {})
                steps[agent] = _AgentStep(row, float(reward), step_type, info)
                if step_type > NEXT:
                    del self._ids[name, slot], self._slots[agent]
        return steps

    def _add_agent(self, policy: str, slot: int) -> None:
        agent = own_id = self._vector_env.env_batch.agent_in_slot(policy, slot)[0]
        self._appearances[own_id] += 1
        if (count := self._appearances[own_id]) > 1:
            agent = _alias(f"{own_id}#{count}", policy)
        elif self._is_policy_stack and isinstance(self._vector_env.adapters[0], SingleAgentAdapter):
            agent = _alias(_POLICY_STACKS_AGENT, policy)
        self._ids[policy, slot], self._slots[agent] = (own_id, agent), (policy, slot)

    def _infos(self, steps: dict[Hashable, _AgentStep]) -> ById:
        infos: ById = {agent: step.info for agent, step in steps.items()}
        common = self._vector_env.env_batch.last_infos(0).get(_COMMON)
        return infos if common is None else infos | {_COMMON: common}
