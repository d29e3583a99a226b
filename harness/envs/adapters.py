"""Adapters that give every environment API the same interface: dicts by agent id."""

import contextlib
import inspect
from collections.abc import Collection, Hashable, Iterator, Mapping
from numbers import Integral
from typing import Any, NamedTuple

from harness.envs.array_api import ArrayEnv
from harness.errors import EnvError

Agent = Hashable
ALL = "__all__"
SINGLE_AGENT = "agent"
_IDS = (str, Integral, tuple)


class DictStep(NamedTuple):
    observations: Mapping[Agent, Any]
    rewards: Mapping[Agent, Any] = {}
    terminated: Mapping[Agent, Any] = {}
    truncated: Mapping[Agent, Any] = {}
    infos: Mapping[Agent, Any] = {}


class EnvAdapter:
    """Adapts RLlib's MultiAgentEnv, today's and Ray 1.x's. Subclasses adapt the other APIs."""

    is_outdated = False
    """Whether its episode began in an earlier stage of the curriculum, and so is not reported."""
    config: Any = None
    """The EnvConfig that it was built with."""
    takes_task_dict = False
    """Whether its `set_task` has been given the arguments as one dict."""
    schedule: Any = None
    """The EnvSchedule that built it, if its arguments change between episodes."""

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
        result = self._reset(seed)
        observations = result[0] if isinstance(result, tuple) and result else result
        if not isinstance(observations, Mapping):
            raise EnvError(f"reset() returned {result!r:.60}, not observations by agent id.")
        infos = result[1] if isinstance(result, tuple) and len(result) > 1 else None
        return DictStep(observations, infos=infos if isinstance(infos, Mapping) else {})

    def step(self, actions: dict[Agent, Any]) -> DictStep:
        result = checked_step_result(self.env.step(actions))
        if len(result) == 4:
            result = (*result[:3], {}, result[3])
        for name, part in zip(DictStep._fields, result, strict=True):
            if not isinstance(part, dict | Mapping) and (part is not None or name != "infos"):
                raise EnvError(f"step() returned {name} {part!r:.60}, not a dict by agent id.")
        return DictStep(result[0], result[1], result[2], result[3], result[4] or {})

    def skip_episode(self) -> None:
        """Begin an episode that will not be played."""
        self.env.reset_arrays(0) if isinstance(self.env, ArrayEnv) else self.reset(0)

    def state(self) -> Any:
        """What `state()` gives, or None if the environment has none."""
        for holder in (self.env, getattr(self.env, "unwrapped", None)):
            if callable(state := getattr(holder, "state", None)):
                with contextlib.suppress(NotImplementedError):
                    return state()
        return None

    def frame(self) -> Any:
        """What `render()` gives, or None if the environment does not render."""
        with contextlib.suppress(NotImplementedError):
            return self.env.render() if callable(getattr(self.env, "render", None)) else None
        return None

    def close(self) -> None:
        if callable(close := getattr(self.env, "close", None)):
            close()

    def _reset(self, seed: int | None) -> Any:
        if seed is None:
            return self.env.reset()
        if _takes_seed(self.env):
            return self.env.reset(seed=seed)
        if callable(set_seed := getattr(self.env, "seed", None)):
            set_seed(seed)
        return self.env.reset()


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
    def reset(self, seed: int | None) -> DictStep:
        self._reset(seed)
        return self._next_turn()

    def step(self, actions: dict[Agent, Any]) -> DictStep:
        self.env.step(actions[self.env.agent_selection])
        return self._next_turn()

    def _next_turn(self) -> DictStep:
        """Step past the agents that are done, and stop at the next one that must act."""
        parts: list[dict[Agent, Any]] = [{} for _ in DictStep._fields]
        while self.env.agents:
            agent = self.env.agent_selection
            if agent in parts[0]:
                raise EnvError(f"Agent {agent} is done, but step(None) leaves it in env.agents.")
            for part, value in zip(parts, self.env.last(), strict=True):
                part[agent] = value
            if not (parts[2][agent] or parts[3][agent]):
                break
            self.env.step(None)
        parts[3][ALL] = not self.env.agents
        return DictStep(*parts)


class SingleAgentAdapter(EnvAdapter):
    """Adapts Gymnasium's and old `gym`'s Env."""

    def declared_agents(self) -> list[Agent]:
        return [SINGLE_AGENT]

    def space(self, kind: str, agent: Agent | None) -> Any:
        return getattr(self.env, f"{kind}_space", None)

    def reset(self, seed: int | None) -> DictStep:
        result = self._reset(seed)
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        observation, info = result if has_info else (result, {})
        return DictStep({SINGLE_AGENT: observation}, infos={SINGLE_AGENT: info})

    def step(self, actions: dict[Agent, Any]) -> DictStep:
        result = checked_step_result(self.env.step(actions[SINGLE_AGENT]))
        if len(result) == 4:
            timed_out = bool(result[3] and result[3].get("TimeLimit.truncated"))
            result = (*result[:2], result[2] and not timed_out, timed_out, result[3])
        observation, reward, terminated, truncated, info = result
        return DictStep(
            {SINGLE_AGENT: observation},
            {SINGLE_AGENT: reward},
            {ALL: terminated},
            {ALL: truncated},
            {SINGLE_AGENT: info},
        )


def checked_step_result(result: Any) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) not in (4, 5):
        raise EnvError(
            f"step() returned {result!r:.60}, not observations, rewards, terminateds, "
            "truncateds and infos."
        )
    return tuple(result)
