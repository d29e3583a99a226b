"""Which policy controls which agent, and the shapes of each policy's inputs and actions."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
from gymnasium import spaces

from harness.config import Experiment
from harness.envs.adapters import Agent, EnvAdapter
from harness.errors import EnvError
from harness.spaces.actions import ActionCodec
from harness.spaces.canonical import canonical
from harness.spaces.observations import ObservationCodec

SHARED = "shared"


class PolicyMapping:
    """Finds the one policy whose patterns match an agent's id."""

    def __init__(self, patterns: dict[str, Sequence[str]], *, is_literal: bool) -> None:
        self.patterns, self.is_literal = patterns, is_literal

    @classmethod
    def of(cls, experiment: Experiment, known: Iterable[Agent] = ()) -> "PolicyMapping":
        per_agent = experiment.policies == "per_agent"
        patterns: dict[str, Sequence[str]] = {
            name: [block.agents] if isinstance(block.agents, str) else block.agents
            for name, block in experiment.blocks.items()
        }
        if experiment.policies == "shared":
            patterns = {SHARED: ["*"]}
        for agent in known if per_agent else ():
            name = re.sub(r"[^A-Za-z0-9_-]", "_", str(agent)).lstrip("_-") or "agent"
            while name in patterns:
                name += "_"
            patterns[name] = [str(agent)]
        return cls(patterns, is_literal=per_agent)

    def policy_of(self, agent: Agent) -> str:
        name = str(agent)
        found = [
            policy
            for policy, patterns in self.patterns.items()
            if name in patterns
            or (not self.is_literal and any(fnmatchcase(name, pattern) for pattern in patterns))
        ]
        if len(found) == 1:
            return found[0]
        listed = "".join(f"\n  {p}: {', '.join(globs)}" for p, globs in self.patterns.items())
        if found:
            raise EnvError(
                f"Agent {name} matches the policies {' and '.join(found)}, and must match one. "
                f"The patterns are:{listed}"
            )
        fix = "Declare it in possible_agents" if self.is_literal else "Add it under `policies`"
        raise EnvError(f"Agent {name} matches no policy. {fix}. The patterns are:{listed}")


@dataclass(frozen=True)
class PolicySpaces:
    """One policy's spaces.

    Its network reads one *row* for each agent step: the encoded observation, then the previous
    action and reward and a one-hot of the agent's id, if the settings ask for them.
    """

    observations: ObservationCodec
    actions: ActionCodec
    previous_action: bool = False
    previous_reward: bool = False
    agents: tuple[str, ...] = ()
    """The agents that were seen before training."""
    masked: bool | None = False
    """Whether action masks are applied. None: they would be, but the environment showed none."""
    critic_inputs: int = 0
    """The size of the global state that a central critic gets, or 0 without one."""
    agent_ids: tuple[str, ...] = ()
    """With `env.agent_id`, the agent at each place of the one-hot."""
    rows_per_step: float = field(default=1.0, compare=False)
    """How many of its agents acted in an environment step before training, on average."""

    @property
    def size(self) -> int:
        appended = self.previous_action * self.actions.features + self.previous_reward
        return self.observations.size + appended + len(self.agent_ids)

    def id_index(self, agent: Agent) -> int:
        if str(agent) not in self.agent_ids:
            raise EnvError(
                f"env.agent_id needs a closed set of ids, and agent {agent} is not among the "
                f"{len(self.agent_ids)} that its policy began with. Declare every id in "
                "possible_agents, or write env.agent_id: false."
            )
        return self.agent_ids.index(str(agent))

    @property
    def flat_space(self) -> spaces.Box:
        """What RLlib and custom models see. A lone Box keeps its shape, so images stay images."""
        source = self.observations.space
        is_plain_box = isinstance(source, spaces.Box) and self.size == self.observations.size
        shape = source.shape if is_plain_box and source.shape else (self.size,)
        return spaces.Box(-np.inf, np.inf, shape, np.float32)


@dataclass(frozen=True)
class EnvLayout:
    mapping: PolicyMapping
    policies: dict[str, PolicySpaces]
    """The policies that have a network."""
    fixed: dict[str, PolicySpaces] = field(default_factory=dict)
    """The scripted policies, which have none."""
    state: ObservationCodec | None = None
    """Encodes the environment's `state()`, if it has one and a critic reads it."""
    is_fixed_team: bool = False
    """Whether a central critic gets the observations of each policy's `agents` side by side."""
    notes: list[str] = field(default_factory=list)
    env_bytes: int = 0
    """The memory of one copy of the environment. Measured only if there are to be many."""

    @property
    def all_policies(self) -> dict[str, PolicySpaces]:
        return self.policies | self.fixed

    def change(self, policy: str, **changes: Any) -> None:
        holder = self.policies if policy in self.policies else self.fixed
        holder[policy] = replace(holder[policy], **changes)


class AgentValidator:
    """Maps each new agent to its policy, and raises if its spaces differ from that policy's."""

    _MAX_CACHED_AGENTS = 10_000

    def __init__(self, layout: EnvLayout) -> None:
        self._layout = layout
        self._policies: dict[Agent, str] = {}
        self._accepted: dict[tuple[str, str], Any] = {}

    def policy_for(self, agent: Agent, adapter: EnvAdapter) -> str:
        if agent not in self._policies:
            if len(self._policies) >= self._MAX_CACHED_AGENTS:
                self._policies.clear()
            policy = self._layout.mapping.policy_of(agent)
            expected = self._layout.all_policies[policy]
            self._check("observation", agent, adapter, policy, expected.observations.space)
            self._check("action", agent, adapter, policy, expected.actions.space)
            self._policies[agent] = policy
        return self._policies[agent]

    def _check(
        self, kind: str, agent: Agent, adapter: EnvAdapter, policy: str, expected: Any
    ) -> None:
        declared = adapter.space(kind, agent)
        if declared is None or declared is self._accepted.get((policy, kind)):
            return
        if (space := canonical(declared, kind)) != expected:
            others = ", ".join(self._layout.all_policies[policy].agents[:1]) or "the others"
            raise EnvError(
                f"Agents {agent} and {others} share the policy {policy}, but their {kind} spaces "
                f"differ:\n  {space}\n  {expected}\nGive them separate policies, or write "
                "`policies: per_agent`."
            )
        self._accepted[policy, kind] = declared
