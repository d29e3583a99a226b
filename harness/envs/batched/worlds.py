"""One interface to Gymnasium's VectorEnv in each autoreset mode, and to `vmas` and its like."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from harness.envs.adapters import SINGLE_AGENT, Agent, checked_step_result
from harness.envs.batched.arrays import copied, is_tensor, leaves, mapped, on_host
from harness.envs.batched.infos import with_arrays_copied
from harness.errors import EnvError

ByAgent = dict[Agent, Any]
"""Each agent's arrays have a first axis of worlds."""


class WorldsStep(NamedTuple):
    observations: ByAgent
    """What the agents act on next."""
    infos: ByAgent
    """After a reset of some worlds, they may say nothing of the others."""
    last_observations: ByAgent = {}
    """What followed the actions. It is the same object unless a world has been reset since."""
    rewards: ByAgent = {}
    terminated: Any = None
    truncated: Any = None
    step_infos: ByAgent = {}
    """The infos before that reset."""


def is_batched(env: Any) -> bool:
    """A wrapper that only passes attributes on may be making an ordinary environment of it."""
    has_methods = all(hasattr(type(env), name) for name in ("step", "reset_at"))
    has_worlds = has_methods and isinstance(getattr(env, "num_envs", None), Integral)
    return has_worlds or isinstance(env, VectorEnv)


class Worlds:
    def __init__(self, env: Any, needs_last_observations: bool = True) -> None:
        if not isinstance(getattr(env, "num_envs", None), Integral):
            raise EnvError(f"env.batched is true, but {env!r:.60} has no num_envs. Write auto.")
        self.env, self.count, self._mode = env, int(env.num_envs), _autoreset_mode(env)
        self._needs_last_observations = needs_last_observations
        self._is_single = hasattr(env, "single_action_space")
        self.agents: list[Agent] = [SINGLE_AGENT] if self._is_single else _agents(env)
        self._is_by_name = self._is_single or isinstance(_spaces(env, "action"), Mapping)
        if getattr(env, "terminated_truncated", None) is False:
            env.terminated_truncated = True  # Or vmas gives a time limit as a termination.
        self._random_state = list(getattr(env, "vmas_random_state", ()))
        self._tensor: Any = None
        """One of its observations, if they are tensors."""

    @property
    def resets_on_next_step(self) -> bool:
        """Whether a world spends the step after its episode's end on a reset."""
        return self._mode is AutoresetMode.NEXT_STEP

    @property
    def uses_reset_at(self) -> bool:
        has_it = hasattr(self.env, "reset_at") and not isinstance(self.env, VectorEnv)
        return has_it and self._mode is AutoresetMode.DISABLED

    @property
    def is_on_gpu(self) -> bool:
        """It is known after a reset."""
        return self._tensor is not None and bool(self._tensor.is_cuda)

    def space(self, kind: str, agent: Agent) -> Any:
        if self._is_single:
            return getattr(self.env, f"single_{kind}_space")
        spaces = _spaces(self.env, kind)
        return spaces[agent if isinstance(spaces, Mapping) else self.agents.index(agent)]

    def reset(self, seed: int | None) -> WorldsStep:
        with self._own_random_state():
            step = self._first(self.env.reset() if seed is None else self.env.reset(seed=seed))
        example = next(leaves(step.observations))
        self._tensor = example if is_tensor(example) else None
        return step

    def step(self, actions: ByAgent) -> WorldsStep:
        """Unless it `resets_on_next_step`, the worlds whose episodes end begin new ones."""
        given = {agent: mapped(self._as_its_own, actions[agent]) for agent in self.agents}
        joint = given[SINGLE_AGENT] if self._is_single else given
        with self._own_random_state():
            result = checked_step_result(
                self.env.step(joint if self._is_by_name else [*given.values()])
            )
            flags = [self._per_world(each, "terminated or truncated") != 0 for each in result[2:-1]]
            terminated, truncated = flags if len(flags) == 2 else (flags[0], flags[0] & False)
            observations, infos = self._observations(result[0]), self._infos(result[-1])
            rewards = self._by_agent(result[1], "rewards")
            rewards = {agent: self._per_world(each, "rewards") for agent, each in rewards.items()}
            step = WorldsStep(
                observations, infos, observations, rewards, terminated, truncated, infos
            )
            if self._mode is AutoresetMode.SAME_STEP:
                return self._with_final_observations(step, result[-1])
            if self.resets_on_next_step or not (ended := terminated | truncated).any():
                return step
            # The reset may write over these.
            infos = with_arrays_copied(infos)
            observations, rewards, terminated, truncated = copied(step[2:6])
            first = self._restart(ended)
            return WorldsStep(
                first.observations, first.infos, observations, rewards, terminated, truncated, infos
            )

    def _restart(self, ended: Any) -> WorldsStep:
        env = self.env
        if not self.uses_reset_at:
            return self._first(env.reset(options={"reset_mask": ended}))
        *others, last = np.flatnonzero(on_host(ended)).tolist()
        if len(others) + 1 == self.count:
            return self._first(env.reset())
        can_skip = "return_observations" in inspect.signature(env.reset_at).parameters
        for world in others:
            env.reset_at(world, **({"return_observations": False} if can_skip else {}))
        return self._first(env.reset_at(last))

    def _with_final_observations(self, step: WorldsStep, info: Any) -> WorldsStep:
        final = info.get("final_obs") if isinstance(info, Mapping) else None
        if final is None:
            if self._needs_last_observations and (step.truncated & ~step.terminated).any():
                raise EnvError(
                    "A world was truncated and reset in one step, with no info['final_obs'] to "
                    "bootstrap its value from. Give it, or write env.time_limit: terminal."
                )
            return step._replace(last_observations=dict(step.observations))
        if not (isinstance(final, np.ndarray) and final.dtype == object):
            return step._replace(last_observations=self._observations(final))
        # Gymnasium's own vector environments give each ended world's observation by itself.
        last = copied(step.observations)
        for world in np.flatnonzero(on_host(step.terminated | step.truncated)).tolist():
            mapped(lambda rows, row: rows.__setitem__(world, row), last[SINGLE_AGENT], final[world])  # noqa: B023
        return step._replace(last_observations=last)

    def _first(self, result: Any) -> WorldsStep:
        is_pair = isinstance(result, tuple) and len(result) == 2
        has_info = is_pair and (isinstance(self.env, VectorEnv) or isinstance(result[1], Mapping))
        observations, info = result if has_info else (result, {})
        return WorldsStep(self._observations(observations), self._infos(info))

    def _observations(self, given: Any) -> ByAgent:
        observations = self._by_agent(given, "observations")
        for leaf in leaves(observations):
            if tuple(shape := np.shape(leaf))[:1] != (self.count,):
                raise EnvError(
                    f"The observations have shape {tuple(shape)}, but num_envs is {self.count}, "
                    "and their first axis must be the worlds."
                )
        return observations

    def _infos(self, given: Any) -> ByAgent:
        if isinstance(given, Mapping) and (self._is_single or not given.keys() & set(self.agents)):
            return dict.fromkeys(self.agents, given)
        if isinstance(given, Mapping):
            return {agent: given[agent] for agent in self.agents if agent in given}
        if given and self._is_single:
            raise EnvError("A VectorEnv's info must be a dict of arrays. Remove DictInfoToList.")
        return self._by_agent(given, "infos") if given else {}

    def _by_agent(self, values: Any, name: str) -> ByAgent:
        if self._is_single:
            return {SINGLE_AGENT: values}
        if isinstance(values, Mapping) and values.keys() >= set(self.agents):
            return {agent: values[agent] for agent in self.agents}
        if isinstance(values, list | tuple) and len(values) == len(self.agents):
            return dict(zip(self.agents, values, strict=True))
        raise EnvError(
            f"The environment returned {name} {values!r:.60}, not a list or dict with an entry "
            f"for each of its {len(self.agents)} agents."
        )

    def _per_world(self, values: Any, name: str) -> Any:
        array = values if is_tensor(values) else np.asarray(values)
        if tuple(array.shape) not in ((self.count,), (self.count, 1)):
            raise EnvError(
                f"The environment returned {name} {values!r:.60}, not one number for each of its "
                f"{self.count} worlds."
            )
        return array.reshape(self.count)

    def _as_its_own(self, actions: Any) -> Any:
        if self._tensor is None or is_tensor(actions):
            return actions
        kind = self._tensor.float() if actions.dtype.kind == "f" else self._tensor.long()
        return kind.new_tensor(actions)

    @contextmanager
    def _own_random_state(self) -> Iterator[None]:
        """All of vmas's objects share one, so each evaluation would rewind training's."""
        shared = getattr(self.env, "vmas_random_state", [])
        shared[:] = self._random_state
        yield
        self._random_state = list(shared)


def _spaces(env: Any, kind: str) -> Any:
    """One world's spaces, in a list or a dict by agent."""
    joint = getattr(env, f"{kind}_spaces", None) or getattr(env, f"{kind}_space", None)
    if not isinstance(spaces := getattr(joint, "spaces", joint), Mapping | list | tuple):
        raise EnvError(
            f"A batched environment needs single_{kind}_space for one agent, or as {kind}_space a "
            f"Tuple or Dict with each agent's space in one world. It has {joint!r:.60}."
        )
    return spaces


def _agents(env: Any) -> list[Agent]:
    spaces = _spaces(env, "action")
    names = [getattr(each, "name", each) for each in getattr(env, "agents", None) or ()]
    if len(set(map(str, names))) == len(spaces) and all(isinstance(n, str) for n in names):
        return names
    return (
        list(spaces) if isinstance(spaces, Mapping) else [f"agent_{n}" for n in range(len(spaces))]
    )


def _autoreset_mode(env: Any) -> AutoresetMode:
    if (declared := getattr(env, "metadata", {}).get("autoreset_mode")) is not None:
        return AutoresetMode(declared)
    if isinstance(env, VectorEnv):
        return AutoresetMode.NEXT_STEP
    if hasattr(env, "reset_at"):
        return AutoresetMode.DISABLED
    raise EnvError(
        "A batched environment must say how a world begins its next episode: give it "
        "reset_at(index), or metadata['autoreset_mode'], as Gymnasium's VectorEnv has."
    )
