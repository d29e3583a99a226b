"""One interface to Gymnasium's VectorEnv, Stable-Baselines3's VecEnv, and `vmas` and its like."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import product
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from harness.config.settings import Env
from harness.envs.adapters import SINGLE_AGENT, Agent, checked_step_result, reset_env
from harness.envs.batched.arrays import (
    copied,
    differ,
    is_tensor,
    leaves,
    mapped,
    on_host,
    with_rows,
)
from harness.envs.batched.infos import (
    FINAL_OBSERVATIONS,
    FINAL_STATE,
    as_columns,
    timed_out,
    with_arrays_copied,
)
from harness.envs.batched.methods import is_gymnasiums_own, mask_method, method_of_worlds
from harness.envs.batched.vmas_reset import reset_together
from harness.errors import EnvError
from harness.spaces.masks import MASK, USUAL_KEYS, mask_in

NEXT_STEP, SAME_STEP, DISABLED = "next_step", "same_step", "disabled"
WRITE_AUTORESET = (
    "Write env.autoreset: same_step if the step that ends an episode returns the next one's first "
    "observation, next_step if the following step does, or disabled if reset() must be called."
)
MANY_WORLDS = 8
"""From this many, resetting them together is faster than one by one."""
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
    last_states: Any = None
    """With `reads_state`, the states before that reset, if there was one."""


def is_batched(env: Any) -> bool:
    """A wrapper that only passes attributes on may be making an ordinary environment of it."""
    has_methods = any(hasattr(type(env), name) for name in ("reset_at", "step_wait"))
    has_methods |= "single_action_space" in (*getattr(env, "__dict__", ()), *dir(type(env)))
    has_worlds = hasattr(type(env), "step") and isinstance(getattr(env, "num_envs", None), Integral)
    return (has_methods and has_worlds) or isinstance(env, VectorEnv)


class Worlds:
    def __init__(self, env: Any, settings: Env) -> None:
        if not isinstance(getattr(env, "num_envs", None), Integral):
            raise EnvError(f"env.batched is true, but {env!r:.60} has no num_envs. Write auto.")
        self.env, self.count, self._settings = env, int(env.num_envs), settings
        self.declared_mode = _declared_mode(env)
        written = None if settings.autoreset == "auto" else settings.autoreset
        self.mode: str = written or self.declared_mode or NEXT_STEP
        """When a world begins its next episode, as `env.autoreset` names it."""
        self.reads_state = self._is_training = self._doubts_mode = False
        self._ended: Any = None
        self.mask_key: str | None = None
        """The first reset finds it."""
        self._masks: Callable[[], Any] | None = None
        self._is_single = _has_one_agent(env)
        self.agents: list[Agent] = [SINGLE_AGENT] if self._is_single else _agents(env)
        self._is_by_name = self._is_single or isinstance(_spaces(env, "action"), Mapping)
        if getattr(env, "terminated_truncated", None) is False:
            env.terminated_truncated = True  # Otherwise vmas's time limit is a termination.
        self._random_state = list(getattr(env, "vmas_random_state", ()))
        self._resets_together = type(env).__module__.startswith("vmas.") and not env.grad_enabled
        self._tensor: Any = None
        """One of its observations, if they are tensors."""

    def begin_training(self, found_mode: str, *, reads_state: bool) -> None:
        """From now on, a truncation needs its last observation. `auto`: no mode was found."""
        self._is_training, self.reads_state = True, reads_state
        self._doubts_mode = found_mode == "auto" and not self._settings.is_lenient
        self.mode = self.mode if found_mode == "auto" else found_mode

    @property
    def resets_on_next_step(self) -> bool:
        """Whether a world spends the step after its episode's end on a reset."""
        return self.mode == NEXT_STEP

    @property
    def uses_reset_at(self) -> bool:
        has_it = hasattr(self.env, "reset_at") and not isinstance(self.env, VectorEnv)
        return has_it and self.mode == DISABLED

    @property
    def is_on_gpu(self) -> bool:
        """False until the first reset has shown a tensor."""
        return self._tensor is not None and bool(self._tensor.is_cuda)

    def space(self, kind: str, agent: Agent) -> Any:
        if self._is_single:
            name = f"{kind}_space"
            return getattr(self.env, f"single_{name}", getattr(self.env, name, None))
        spaces = _spaces(self.env, kind)
        return spaces[agent if isinstance(spaces, Mapping) else self.agents.index(agent)]

    def reset(self, seed: int | None) -> WorldsStep:
        self._ended = None
        with self._own_random_state():
            step = self._first(result := reset_env(self.env, seed))
            if self.mask_key is None:
                self._find_masks(step)
                step = self._first(result)
        example = next(leaves(step.observations))
        self._tensor = example if is_tensor(example) else None
        return step

    def step(self, actions: ByAgent) -> WorldsStep:
        """Unless it `resets_on_next_step`, the worlds whose episodes end begin new ones."""
        given = {agent: mapped(self._as_its_own, actions[agent]) for agent in self.agents}
        joint = given[SINGLE_AGENT] if self._is_single else given
        with self._own_random_state():
            result = self.env.step(joint if self._is_by_name else [*given.values()])
            step = self._stepped(checked_step_result(result))
            ended = step.terminated | step.truncated
            if self._doubts_mode and self.resets_on_next_step:
                self._refuse_paid_resets(step, ended)
            final = self._final(step.infos, *FINAL_OBSERVATIONS)
            if final is not None or self.mode == SAME_STEP:
                step = self._after_own_reset(step, final, ended)
            if self.mode != DISABLED or not ended.any():
                return step
            # The reset may write over these.
            infos = with_arrays_copied(step.step_infos)
            last, rewards, terminated, truncated = copied(step[2:6])
            states = copied(self.states()) if self.reads_state else None
            first = self._restart(ended)
            return WorldsStep(
                first.observations, first.infos, last, rewards, terminated, truncated, infos, states
            )

    def states(self) -> Any:
        """What `state()` gives for all worlds, or None if the environment has none."""
        with suppress(NotImplementedError):
            states = self._state() if self._state else None
            if isinstance(states, list):
                states = mapped(lambda *rows: np.stack(on_host(rows)), *states)
            if states is None or all(
                np.shape(each)[:1] == (self.count,) for each in leaves(states)
            ):
                return states
            raise EnvError(
                f"state() returned {states!r:.60}, not a row for each of the {self.count} worlds. "
                "To leave it out, write env.global_state: observations."
            )
        return None

    def missing_finals(self, step: WorldsStep) -> str | None:
        """What a world that was truncated and reset in that step lacks, to bootstrap its value."""
        if self._settings.time_limit == "terminal":
            return None
        if self._final(step.step_infos, *FINAL_OBSERVATIONS) is None:
            key, other = FINAL_OBSERVATIONS[0], ""
        elif self.reads_state and self._final(step.step_infos, FINAL_STATE) is None:
            key, other = FINAL_STATE, ", or env.global_state: observations"
        else:
            return None
        if not (step.truncated & ~step.terminated).any():
            return None
        return (
            f"A world was truncated and reset in one step, with no info['{key}'] to bootstrap its "
            f"value from. Give it, or write env.time_limit: terminal{other}."
        )

    @cached_property
    def _state(self) -> Callable[[], Any] | None:
        return method_of_worlds(self.env, "state")

    def _find_masks(self, first: WorldsStep) -> None:
        """Find the key of the masks, or else the method that gives them."""
        settings = self._settings
        self.mask_key = settings.mask_key
        if self.mask_key != MASK or not settings.action_mask or settings.is_lenient:
            return
        for key, agent in product(USUAL_KEYS, self.agents):
            if mask_in(first.observations[agent], first.infos.get(agent), key) is not None:
                self.mask_key = key
                return
        self._masks = mask_method(self.env, self.count, None if self._is_single else self.agents)

    def _stepped(self, result: tuple[Any, ...]) -> WorldsStep:
        observations, infos = self._observations(result[0]), self._infos(result[-1])
        rewards = self._by_agent(result[1], "rewards")
        rewards = {agent: self._per_world(each, "rewards") for agent, each in rewards.items()}
        flags = [self._per_world(each, "terminated or truncated") != 0 for each in result[2:-1]]
        if len(flags) == 1:
            truncated = timed_out(next(iter(infos.values()), {}), flags[0])
            flags = [flags[0] & ~truncated, truncated]
        return WorldsStep(observations, infos, observations, rewards, flags[0], flags[1], infos)

    def _refuse_paid_resets(self, step: WorldsStep, ended: Any) -> None:
        before, self._ended = self._ended, ended
        if before is not None and any(each[before].any() for each in step.rewards.values()):
            raise EnvError(
                "A world was rewarded in the step after its episode's end, which the environment "
                f"declares to be a reset. {WRITE_AUTORESET}"
            )

    def _final(self, infos: ByAgent, *names: str) -> Any:
        info = next(iter(infos.values()), None)
        found = (info.get(name) for name in names) if isinstance(info, Mapping) else ()
        return next((each for each in found if each is not None), None)

    def _after_own_reset(self, step: WorldsStep, final: Any, ended: Any) -> WorldsStep:
        """A step in which the environment may have reset the worlds that ended."""
        last = dict(step.observations)
        if final is not None:
            for agent, own in self._finals_by_agent(step.infos, final).items():
                last[agent] = with_rows(last[agent], own, ended)
            if self.mode != SAME_STEP and differ(last, step.observations):
                self.mode = SAME_STEP  # Whatever it declares, it has reset them.
        if self.mode != SAME_STEP:
            return step
        if self._is_training and (missing := self.missing_finals(step)):
            raise EnvError(missing)
        step = step._replace(last_observations=last)
        if self.reads_state and (states := self._final(step.infos, FINAL_STATE)) is not None:
            step = step._replace(last_states=with_rows(self.states(), states, ended))
        if reset_infos := self._reset_infos():  # A VecEnv's step infos are from before the reset.
            new: list[Any] = [each if ended[n] else {} for n, each in enumerate(reset_infos)]
            step = step._replace(infos=self._infos(new))
        return step

    def _reset_infos(self) -> Any:
        """A VecEnv's wrappers have their own, which stay empty."""
        return getattr(getattr(self.env, "unwrapped", self.env), "reset_infos", {})

    def _finals_by_agent(self, infos: ByAgent, final: Any) -> ByAgent:
        if not self._has_infos_by_agent:
            return self._by_agent(final, "final observations")
        return {a: self._final({a: info}, *FINAL_OBSERVATIONS) for a, info in infos.items()}

    def _restart(self, ended: Any) -> WorldsStep:
        env = self.env
        if not self.uses_reset_at:
            return self._first(env.reset(options={"reset_mask": ended}))
        *others, last = np.flatnonzero(on_host(ended)).tolist()
        if len(others) + 1 == self.count:
            return self._first(env.reset())
        if self._resets_together and len(others) + 1 >= MANY_WORLDS:
            env.reset_at(example := others.pop(), return_observations=False)
            self._resets_together = reset_together(env, ended, example)
            if self._resets_together:
                return self._first(env.reset_at(last))  # It gives the observations.
        can_skip = "return_observations" in inspect.signature(env.reset_at).parameters
        for world in others:
            env.reset_at(world, **({"return_observations": False} if can_skip else {}))
        return self._first(env.reset_at(last))

    def _first(self, result: Any) -> WorldsStep:
        env, is_pair = self.env, isinstance(result, tuple) and len(result) == 2
        kinds = Mapping | list if self._is_single else Mapping
        has_info = is_pair and (isinstance(env, VectorEnv) or isinstance(result[1], kinds))
        observations, info = result if has_info else (result, self._reset_infos())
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
        """Each agent's, with what `action_masks()` gives as its mask."""
        if isinstance(given, Mapping):
            is_by_agent = not self._is_single and bool(given.keys() & set(self.agents))
        else:
            given = list(() if given is None else given) or {}
            has_rows = (getattr(x, "shape", ())[:1] == (self.count,) for x in leaves(tuple(given)))
            is_by_agent = not self._is_single and bool(given)
            is_by_agent &= len(given) != self.count or (
                len(given) == len(self.agents) and all(has_rows)
            )
        self._has_infos_by_agent = is_by_agent
        if not is_by_agent:
            infos = dict.fromkeys(self.agents, as_columns(given, self.count))
        else:
            own = given if isinstance(given, Mapping) else self._by_agent(given, "infos")
            infos = {a: as_columns(own[a], self.count) for a in self.agents if a in own}
        if self._masks:
            for agent, masks in self._by_agent(self._masks(), "action_masks()").items():
                others = {k: v for k, v in (infos.get(agent) or {}).items() if k != f"_{MASK}"}
                infos[agent] = others | as_columns({MASK: masks}, self.count)
        return infos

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


def _has_one_agent(env: Any) -> bool:
    if hasattr(env, "single_action_space") or hasattr(env, "step_wait"):
        return True
    joint = getattr(env, "action_space", None)
    has_parts = isinstance(getattr(joint, "spaces", joint), Mapping | list | tuple)
    return not (joint is None or has_parts or getattr(env, "action_spaces", None))


def _declared_mode(env: Any) -> str | None:
    declared = (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    if is_gymnasiums_own(env):  # They write their mode into metadata that a whole class shares.
        declared = env.unwrapped.autoreset_mode
    spelled = re.sub("[^a-z]", "", str(getattr(declared, "name", declared)).lower())
    for mode in (NEXT_STEP, SAME_STEP, DISABLED):
        if spelled == mode.replace("_", ""):
            return mode
    if isinstance(env, VectorEnv):
        return None
    if hasattr(env, "reset_at"):
        return DISABLED
    return SAME_STEP if hasattr(env, "step_wait") else None  # As `gym` and VecEnv have it.
