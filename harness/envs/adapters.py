"""Adapters that give every environment API the same interface: dicts by agent id."""

import contextlib
import inspect
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from harness.errors import EnvError

Agent = Hashable
ALL = "__all__"
SINGLE_AGENT = "agent"
MASK_METHODS = (
    *("action_masks", "action_mask", "get_action_masks", "get_action_mask", "valid_action_mask"),
    *("avail_actions", "get_avail_actions", "legal_actions", "get_legal_actions"),
)
_IDS = (str, Integral, tuple)
_FIVE_DICTS = (dict,) * 5


class DictStep(NamedTuple):
    observations: Mapping[Agent, Any]
    rewards: Mapping[Agent, Any] = {}
    terminated: Mapping[Agent, Any] = {}
    truncated: Mapping[Agent, Any] = {}
    infos: Mapping[Agent, Any] = {}


@dataclass(frozen=True, kw_only=True)
class ArrayStep:
    """One step of an environment that follows the array protocol, and steps all agents as arrays.

    It has a fixed list of `seats`. A seat is a row of every array, and holds at most one agent.
    """

    observations: Any
    """Nested as the space is. A `Repeated` field is a pair: padded items, and their counts."""
    acting: np.ndarray | None = None
    """Which seats hold an agent that acts next. Default: all."""
    rewards: np.ndarray | None = None
    terminated: np.ndarray | None = None
    """Which agents have just left. Their seats may take new agents from the next step on."""
    truncated: np.ndarray | None = None
    action_mask: np.ndarray | None = None
    """For each seat, a flag for each discrete action. Default: the observations' mask, if any."""
    all_terminated: bool = False
    """The episode has terminated, so there is no future value to bootstrap from."""
    all_truncated: bool = False
    """The episode is cut short, as by a time limit."""
    metrics: Mapping[str, float] = field(default_factory=dict)


@runtime_checkable
class ArrayEnv(Protocol):
    seats: Sequence[str]

    def reset_arrays(self, seed: int | None) -> ArrayStep: ...

    def step_arrays(self, actions: Any) -> ArrayStep: ...


class EnvAdapter:
    """Adapts RLlib's MultiAgentEnv, today's and Ray 1.x's. Subclasses adapt the other APIs."""

    is_outdated = False
    """Whether its episode began in an earlier stage of the curriculum, and so is not reported."""
    config: Any = None
    """The EnvConfig that it was built with."""
    schedule: Any = None
    """The EnvSchedule that built it, if its arguments change between episodes."""
    _mask_call: tuple[Any, bool] | None = None

    def __init__(self, env: Any) -> None:
        self.env = env

    def declared_agents(self) -> list[Agent]:
        """The ids that are known before a reset. There may be more."""
        if isinstance(self.env, ArrayEnv):
            return list(self.env.seats)
        for name in ("possible_agents", "observation_spaces", "_agent_ids"):
            agents = getattr(self.env, name, None)
            # RLlib copies `agents` here, and an older environment may keep objects there, not ids.
            if isinstance(agents, Collection) and all(isinstance(a, _IDS) for a in agents):
                ids = sorted(agents, key=str) if isinstance(agents, set) else list(agents)
                if ids:
                    return ids
        return []

    def space(self, kind: str, agent: Agent | None) -> Any:
        """The `observation` or `action` space of an agent, or the shared one. None if unknown."""
        shared = getattr(self.env, f"{kind}_space", None)
        if callable(shared):
            return None if agent is None else shared(agent)
        if agent is None:
            return shared
        each = getattr(self.env, f"{kind}_spaces", None)
        if each and agent in each:
            return each[agent]
        if getter := getattr(self.env, f"get_{kind}_space", None):
            with contextlib.suppress(KeyError, AttributeError):
                shared = getter(agent)
        by_agent = getattr(shared, "spaces", shared)
        return by_agent[agent] if isinstance(by_agent, Mapping) and agent in by_agent else shared

    def reset(self, seed: int | None) -> DictStep:
        result = reset_env(self.env, seed)
        observations = result[0] if isinstance(result, tuple) and result else result
        if not isinstance(observations, Mapping):
            raise EnvError(f"reset() returned {result!r:.60}, not observations by agent id.")
        infos = result[1] if isinstance(result, tuple) and len(result) > 1 else None
        return DictStep(observations, infos=infos if isinstance(infos, Mapping) else {})

    def step(self, actions: dict[Agent, Any]) -> DictStep:
        result = self.env.step(actions)
        if type(result) is tuple and tuple(map(type, result)) == _FIVE_DICTS:
            return DictStep._make(result)
        result = checked_step_result(result)
        if len(result) == 4:
            result = (*result[:2], *_endings(*result[2:]), result[3])
        for name, part in zip(DictStep._fields, result, strict=True):
            if not isinstance(part, dict | Mapping) and (part is not None or name != "infos"):
                raise EnvError(f"step() returned {name} {part!r:.60}, not a dict by agent id.")
        return DictStep(result[0], result[1], result[2], result[3], result[4] or {})

    def skip_episode(self) -> None:
        """Begin an episode that will not be played."""
        self.env.reset_arrays(0) if isinstance(self.env, ArrayEnv) else self.reset(0)

    def state(self) -> Any:
        """What `state()` gives, or None if the environment has none."""
        state = _optional_call(self.env, "state")
        return (
            _optional_call(getattr(self.env, "unwrapped", None), "state")
            if state is None
            else state
        )

    def mask_method(self, agents: Sequence[Agent]) -> str | None:
        """The name of its method for masks, such as sb3-contrib's MaskablePPO calls.

        One that needs other arguments than an agent's id is the environment's own business.
        """
        for name in filter(self._method, MASK_METHODS):
            call, self._mask_call = self._method(name), None
            if not required_parameters(call):
                return name
            if not isinstance(self, SingleAgentAdapter):
                with contextlib.suppress(Exception):
                    self.masks_from(name, agents)
                    return name
        return None

    def masks_from(self, method: str, agents: Sequence[Agent]) -> Mapping[Agent, Any]:
        """The masks of the agents that are to act. The method may take an agent, or give a dict."""
        if self._mask_call is None:
            self._mask_call = (call := self._method(method)), bool(required_parameters(call))
        call, takes_agent = self._mask_call
        if takes_agent or not agents:
            return {agent: call(agent) for agent in agents}
        masks = call()
        if isinstance(masks, Mapping) and agents[0] in masks:
            return masks
        declared = self.declared_agents()
        if len(declared) > 1 and _has_a_part_for_each(masks, declared):
            return dict(zip(declared, masks, strict=True))
        if len(agents) > 1:
            raise EnvError(
                f"{method}() gives {masks!r:.60}, and {len(agents)} agents are to act. Return a "
                "dict by agent id, or write env.action_mask: false."
            )
        return {agents[0]: masks}

    def frame(self) -> Any:
        """What `render()` gives, or None if the environment does not render."""
        return _optional_call(self.env, "render")

    def close(self) -> None:
        _optional_call(self.env, "close")

    def _method(self, name: str) -> Any:
        """Of the outermost layer that has it. An attribute that holds an array counts as one."""
        # Some wrappers warn if they have to pass a name on.
        for layer in (each for each in layers_of(self.env) if name in dir(each)):
            if callable(found := getattr(layer, name)):
                return found
            if isinstance(found, Collection):
                return lambda: getattr(layer, name)
        return None


def _optional_call(holder: Any, name: str) -> Any:
    with contextlib.suppress(NotImplementedError):
        return method() if callable(method := getattr(holder, name, None)) else None
    return None


def reset_env(env: Any, seed: int | None) -> Any:
    if seed is None:
        return env.reset()
    if _takes_seed(env):
        return env.reset(seed=seed)
    if callable(set_seed := getattr(env, "seed", None)):
        set_seed(seed)
    return env.reset()


def _endings(dones: Any, infos: Any) -> tuple[Any, dict[Agent, bool]]:
    """Ray 1.x's flags as terminations and truncations, by what old `gym` puts in an info."""
    if not (isinstance(dones, Mapping) and isinstance(infos, Mapping) and any(dones.values())):
        return dones, {}
    timed_out = {
        agent: True
        for agent, info in infos.items()
        if isinstance(info, Mapping) and info.get("TimeLimit.truncated")
        if dones.get(agent) or dones.get(ALL)
    }
    return {agent: done for agent, done in dones.items() if agent not in timed_out}, timed_out


def required_parameters(function: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]


def _has_a_part_for_each(masks: Any, agents: Sequence[Agent]) -> bool:
    is_listed = isinstance(masks, Collection) and not isinstance(masks, Mapping)
    return is_listed and len(masks) == len(agents) and not any(map(np.isscalar, masks))


def layers_of(env: Any) -> Iterator[Any]:
    """An environment's wrappers from the outside in, and last the environment itself."""
    seen = set()
    while id(env) not in seen and callable(getattr(env, "reset", None)):
        seen.add(id(env))
        yield env
        env = getattr(env, "env", None)


def _takes_seed(env: Any) -> bool:
    """A wrapper that takes any keywords passes them on, so the layer inside it decides."""
    for layer in layers_of(env):
        parameters = inspect.signature(layer.reset).parameters
        if "seed" in parameters:
            return True
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return False
    return True


class PettingZooParallelAdapter(EnvAdapter):
    """The episode ends when every agent is done, whether or not it has left `env.agents`."""

    def reset(self, seed: int | None) -> DictStep:
        self._done: set[Agent] = set()
        return super().reset(seed)

    def step(self, actions: dict[Agent, Any]) -> DictStep:
        step = super().step(actions)
        self._done.difference_update(step.observations)
        for flags in (step.terminated, step.truncated):
            self._done.update(agent for agent, flag in flags.items() if flag)
        is_over = self._done.issuperset(self.env.agents)
        return step._replace(truncated={**step.truncated, ALL: is_over})


class PettingZooAECAdapter(EnvAdapter):
    """An agent's reward is what `last()` shows, which the game keeps in `_cumulative_rewards`."""

    def reset(self, seed: int | None) -> DictStep:
        reset_env(self.env, seed)
        self._paid: dict[Agent, float] = {}
        """For a game that does not clear an agent's sum as it moves: how much of it is old."""
        self._playing = dict.fromkeys(self.env.agents)
        self._has_rewards = self._has_sums = False
        return self._next_turn()

    def step(self, actions: dict[Agent, Any]) -> DictStep:
        agent = self.env.agent_selection
        before = self._sums().get(agent, 0)
        self.env.step(actions[agent])
        sums, rewards = self._sums(), getattr(self.env, "rewards", {})
        after, reward = sums.get(agent, 0), rewards.get(agent, 0)
        if before:
            is_cleared = after == reward or after not in (before, before + reward)
            self._paid[agent] = 0 if is_cleared or not after else before
        if not self._has_sums:
            self._has_sums = any(sums.values())
            self._has_rewards = self._has_rewards or any(rewards.values())
        return self._next_turn()

    def _sums(self) -> Mapping[Agent, Any]:
        return getattr(self.env, "_cumulative_rewards", {})

    def _next_turn(self) -> DictStep:
        """Step past the agents that are done, and stop at the next one that must act."""
        parts: list[dict[Agent, Any]] = [{} for _ in DictStep._fields]
        _, rewards, terminated, truncated, _ = parts
        self._playing.update(dict.fromkeys(self.env.agents))
        while self.env.agents:
            agent = self.env.agent_selection
            if agent in parts[0]:
                raise EnvError(f"Agent {agent} is done, but step(None) leaves it in env.agents.")
            for part, value in zip(parts, self.env.last(), strict=True):
                part[agent] = value
            if not (terminated[agent] or truncated[agent]):
                break
            self._playing.pop(agent, None)
            self.env.step(None)
        if len(self._playing) > len(self.env.agents):
            self._add_those_removed(parts)
        self._has_sums = self._has_sums or any(rewards.values())
        for agent in rewards.keys() & self._paid.keys():
            rewards[agent] = rewards[agent] - self._paid[agent]
        truncated[ALL] = not self.env.agents
        if truncated[ALL] and self._has_rewards and not self._has_sums:
            raise EnvError(
                "The game sets self.rewards, and last() has shown none of them in a whole episode. "
                "Call self._accumulate_rewards() at the end of step()."
            )
        return DictStep(*parts)

    def _add_those_removed(self, parts: list[dict[Agent, Any]]) -> None:
        """A game may take agents out of `agents` without giving them a last turn."""
        _, rewards, terminated, truncated, infos = parts
        for agent in self._playing.keys() - self.env.agents:
            del self._playing[agent]
            if agent in self._sums():
                rewards[agent] = self._sums()[agent]
            truncated[agent] = bool(self.env.truncations.get(agent))
            terminated[agent] = self.env.terminations.get(agent) or not truncated[agent]
            infos[agent] = self.env.infos.get(agent, {})


class SingleAgentAdapter(EnvAdapter):
    """Adapts Gymnasium's and old `gym`'s Env."""

    def declared_agents(self) -> list[Agent]:
        return [SINGLE_AGENT]

    def space(self, kind: str, agent: Agent | None) -> Any:
        return getattr(self.env, f"{kind}_space", None)

    def reset(self, seed: int | None) -> DictStep:
        result = reset_env(self.env, seed)
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        observation, info = result if has_info else (result, {})
        return DictStep({SINGLE_AGENT: observation}, infos={SINGLE_AGENT: info})

    def step(self, actions: dict[Agent, Any]) -> DictStep:
        result = checked_step_result(self.env.step(actions[SINGLE_AGENT]))
        if len(result) == 4:
            result = with_truncation(*result)
        observation, reward, terminated, truncated, info = result
        return DictStep(
            {SINGLE_AGENT: observation},
            {SINGLE_AGENT: reward},
            {ALL: terminated},
            {ALL: truncated},
            {SINGLE_AGENT: info},
        )


def with_truncation(observation: Any, reward: Any, done: Any, info: Any) -> tuple[Any, ...]:
    """Old `gym`'s four values as Gymnasium's five."""
    timed_out = isinstance(info, Mapping) and bool(info.get("TimeLimit.truncated"))
    return observation, reward, False if timed_out else done, timed_out, info


def checked_step_result(result: Any) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) not in (4, 5):
        raise EnvError(
            f"step() returned {result!r:.60}, not observations, rewards, terminateds, "
            "truncateds and infos."
        )
    return tuple(result)
