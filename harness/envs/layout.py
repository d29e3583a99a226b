"""Which policy controls which agent, and the shapes of each policy's inputs and actions."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from harness.config import Experiment, Model
from harness.envs.adapters import Agent, EnvAdapter
from harness.envs.vector.timestep import TimeSteps
from harness.errors import ConfigError, EnvError
from harness.spaces.actions import ActionCodec
from harness.spaces.canonical import canonical
from harness.spaces.encoders import Rows
from harness.spaces.masks import MASK
from harness.spaces.observations import FrameStack, ObservationCodec
from harness.spaces.pixels import PIXELS, PixelCodec, PixelScaler
from harness.spaces.structure import enclosing, leaf_spaces

SHARED = "shared"
Encoded = tuple[np.ndarray, dict[str, np.ndarray]]
"""The observations and the extras of some time steps."""


@dataclass(eq=False)
class PolicyMapping:
    """Finds the one policy whose patterns match an agent's id."""

    patterns: dict[str, Sequence[str]]
    is_literal: bool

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

    Its network reads one *row* for each agent step: the encoded `observations`, then the previous
    action and reward and a one-hot of the agent's id, if the settings ask for them.
    """

    observations: ObservationCodec
    actions: ActionCodec
    previous_action: bool = False
    previous_reward: bool = False
    reward_unit: float = 1.0
    """What the previous reward is divided by."""
    agents: tuple[str, ...] = ()
    """The agents that were seen before training."""
    masked: bool | None = False
    """Whether action masks are applied. None: from the first one on, as the probe met none."""
    critic_inputs: int = 0
    """The size of the global state that a central critic gets, or 0 without one."""
    agent_ids: tuple[str, ...] = ()
    """With `env.agent_id`, the agent at each place of the one-hot."""
    rows_per_step: float = field(default=1.0, compare=False)
    """How many of its agents acted in an environment step before training, on average."""
    frames: FrameStack | None = None
    """With `env.frame_stack`, how several of the environment's observations make one."""
    agent_actions: Mapping[str, ActionCodec] = field(default_factory=dict)
    """The known agents whose action bounds are not those of `actions`."""
    has_common_scale: bool = False
    """Whether the observation space encloses the unlike bounds of its agents."""
    given_spaces: frozenset[str] = frozenset()
    """`observation` and `action`, if the YAML gives that space in place of the environment's."""
    keeps_bytes: bool = False
    """Whether its time steps have their images apart, as the extra column PIXELS."""

    @cached_property
    def pixels(self) -> PixelCodec:
        return PixelCodec(self.env_observations)

    @cached_property
    def pixel_scaler(self) -> PixelScaler:
        columns = self.frames.columns if self.frames else None
        return PixelScaler(self.pixels, columns, self.size - self.observations.size)

    def encode(self, values: Any, who: Callable[[int], str], rows: Rows = None) -> Encoded:
        if not self.keeps_bytes:
            return self.env_observations.encode(values, who, rows), {}
        floats, pixels = self.pixels.encode(values, who, rows)
        return floats, {PIXELS: pixels}

    @property
    def env_observations(self) -> ObservationCodec:
        """Encodes one observation as the environment gives it."""
        return self.frames.frame if self.frames else self.observations

    def observing(self, codec: ObservationCodec, frames: int, mask_key: str) -> "PolicySpaces":
        stack = FrameStack(codec, frames, mask_key) if frames > 1 else None
        return replace(self, observations=stack.stacked if stack else codec, frames=stack)

    def declares(self, key: str) -> bool:
        """Whether the observation space has a field of that dotted name."""
        paths = (path for path, _ in leaf_spaces(self.env_observations.space))
        return any(f"{path}.".startswith(f"{key}.") for path in paths)

    @property
    def size(self) -> int:
        appended = self.previous_action * self.actions.features + self.previous_reward
        return self.observations.size + appended + len(self.agent_ids)

    def with_actions_encoded(self, **choices: Any) -> "PolicySpaces":
        own = {agent: codec.encoded(**choices) for agent, codec in self.agent_actions.items()}
        return replace(self, actions=self.actions.encoded(**choices), agent_actions=own)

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
class WorldsLayout:
    """Of a batched environment."""

    count: int
    is_on_gpu: bool
    autoreset: str = "auto"
    """The mode that stepping showed, as `env.autoreset` names it."""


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
    process_bytes: int = field(default=0, compare=False)
    """What a process grows by as it imports and plays one copy."""
    step_seconds: float = field(default=0.0, compare=False)
    """What the environment took for a step in the checks, with that step's part of a reset."""
    episode_steps: int | None = field(default=None, compare=False)
    """How long an episode may be, if one ended in the checks."""
    mask_key: str = MASK
    mask_method: str | None = None
    """The method of the environment that gives the masks, if they come in no other way."""
    masks_in_infos: Mapping[str, str] = field(default_factory=dict)
    """Whether training's infos had masks `always` or `sometimes`, at an episode's `first` step and
    at its `later` ones. A deployed policy must be given them too."""
    needs_rewards: bool = True
    """Whether a deployed policy that reads its previous reward must be given it."""
    reward_wait: int = 0
    """For how many steps an agent that is done may still be rewarded."""
    refusals: list[str] = field(default_factory=list)
    """What a new experiment is refused for. A stored run is only warned, so that it still opens."""
    examples: dict[str, TimeSteps] = field(default_factory=dict, compare=False)
    """A few real time steps for each policy with a custom model, to try that on."""
    worlds: WorldsLayout | None = None
    is_single_agent: bool = False
    """Whether the environment has Gymnasium's API, with one agent."""
    with_bytes: set[str] = field(default_factory=set, compare=False)
    """The policies whose images are declared as bytes, and were seen to be."""
    follows_seed: bool = True
    """Whether the seed alone decides an episode, so that any copy can play any episode."""
    has_series_in_process: bool = False
    """Whether each episode moves a series on for all copies in the process, as a cursor in a
    module does. Players get the same episodes only if each has a new process."""
    cycle: int = 1
    """A new copy is reset once for each episode that came before it, modulo this number. It is
    above 1 for an environment that goes through a series of scenarios."""

    @property
    def all_policies(self) -> dict[str, PolicySpaces]:
        return self.policies | self.fixed

    def without_critics(self) -> "EnvLayout":
        """For acting alone, which needs no global state."""
        policies = {name: replace(each, critic_inputs=0) for name, each in self.policies.items()}
        return replace(self, policies=policies, state=None)

    def keeping_bytes(self, names: Collection[str]) -> "EnvLayout":
        changed = {name: replace(self.policies[name], keeps_bytes=True) for name in names}
        return replace(self, policies=self.policies | changed)

    def change(self, policy: str, **changes: Any) -> None:
        holder = self.policies if policy in self.policies else self.fixed
        holder[policy] = replace(holder[policy], **changes)


class AgentValidator:
    """Maps each new agent to its policy, and raises if its spaces do not fit that policy's."""

    _MAX_CACHED_AGENTS = 10_000

    def __init__(self, layout: EnvLayout) -> None:
        self._layout = layout
        self._known: dict[Agent, tuple[str, ActionCodec]] = {}
        self._last: dict[tuple[str, str], tuple[Any, ActionCodec]] = {}
        """For each policy and kind of space, the last one accepted. Agents often share one."""

    def admit(self, agent: Agent, adapter: EnvAdapter) -> tuple[str, ActionCodec]:
        """The agent's policy, and the codec with its own action bounds."""
        if agent not in self._known:
            if len(self._known) >= self._MAX_CACHED_AGENTS:
                self._known.clear()
            name = self._layout.mapping.policy_of(agent)
            self._check("observation", agent, adapter, name)
            self._known[agent] = name, self._check("action", agent, adapter, name)
        return self._known[agent]

    def _check(self, kind: str, agent: Agent, adapter: EnvAdapter, name: str) -> ActionCodec:
        policy = self._layout.all_policies[name]
        declared = None if kind in policy.given_spaces else adapter.space(kind, agent)
        if declared is None:
            return policy.agent_actions.get(str(agent), policy.actions)
        last, actions = self._last.get((name, kind), (None, policy.actions))
        if declared is last:
            return actions
        space, actions = canonical(declared, kind), policy.actions
        expected = actions.space if kind == "action" else policy.env_observations.space
        if space != expected:
            actions = actions.for_bounds(space) if kind == "action" else actions
            if enclosing(space, expected) is None or not actions.fits(policy.actions):
                other = ", ".join(policy.agents[:1]) or "the others"
                raise spaces_differ(kind, name, (agent, other), (space, expected))
        self._last[name, kind] = declared, actions
        return actions


def spaces_differ(
    kind: str, policy: str, agents: Sequence[Agent], found: Sequence[Any]
) -> EnvError:
    if str(agents[0]) == str(agents[1]):
        return EnvError(
            f"The {kind} space of agent {agents[0]} is {found[0]}, but its policy was made for "
            f"{found[1]}. Keep the spaces the same for all of the environment's arguments."
        )
    return EnvError(
        f"Agents {agents[0]} and {agents[1]} share the policy {policy}, but their {kind} spaces "
        f"differ:\n  {found[0]}\n  {found[1]}\nGive them separate policies, or write "
        "`policies: per_agent`."
    )


_UNUSED_BECAUSE = {
    "conv_filters": "no observation is an image or a board",
    "conv_activation": "no observation is an image",
    "encoder": "no observation holds a Repeated list",
    "attention_size": "no observation holds a Repeated list",
    "neighbour_action": "no observation holds a Repeated list",
}


def fit_layers(experiment: Experiment, layout: EnvLayout) -> None:
    """Give boards the `conv_filters` that no image takes, and refuse what applies to nothing."""

    def applies(key: str, name: str) -> bool:
        policy, model = layout.all_policies[name], experiment.settings_of(name).model
        if key == "encoder":
            return bool(policy.observations.lists) or model.encoder != "attention"
        if key in ("attention_size", "neighbour_action"):
            return bool(policy.observations.lists) or model.encoder != "auto"
        return bool(policy.observations.images or model.custom)

    blocks = [("model", experiment.model, list(layout.policies))]
    blocks += [(f"policies.{n}.model", block.model, [n]) for n, block in experiment.blocks.items()]
    for _, model, names in blocks:
        if model.conv_filters and not any(applies("conv_filters", name) for name in names):
            for name in names:
                if name in layout.policies and experiment.settings_of(name).model.conv_filters:
                    policy = layout.policies[name]
                    encoding = replace(policy.observations.encoding, boards_are_images=True)
                    codec = ObservationCodec(policy.env_observations.space, encoding)
                    frames = experiment.env.frame_stack
                    layout.policies[name] = policy.observing(codec, frames, layout.mask_key)
    for path, model, names in blocks:
        for key, lack in _UNUSED_BECAUSE.items():
            is_changed = getattr(model, key) != getattr(Model(), key)
            if is_changed and not any(applies(key, name) for name in names):
                raise ConfigError(f"{path}.{key} would be ignored: {lack}.")
