"""Gymnasium environments that have an agent for each part of their spaces."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from harness.envs.adapters import (
    ALL,
    Agent,
    DictStep,
    EnvAdapter,
    checked_step_result,
    reset_env,
    with_truncation,
)
from harness.errors import EnvError
from harness.seeding import seeded_globally
from harness.spaces.actions import ActionCodec
from harness.spaces.canonical import canonical
from harness.spaces.masks import MASK, mask_in, read_masks


class GymnasiumTeamAdapter(EnvAdapter):
    """Adapts a Gymnasium Env whose spaces are a Tuple or Dict by agent, as are its rewards."""

    def __init__(self, env: Any, keys: list[Any], mask_key: str = MASK) -> None:
        super().__init__(env)
        self._mask_key = mask_key
        self._is_tuple = not isinstance(env.action_space.spaces, Mapping)
        self._keys: dict[Agent, Any] = {f"agent_{k}" if self._is_tuple else k: k for k in keys}
        self._last_actions: dict[Agent, Any] = {}

    def declared_agents(self) -> list[Agent]:
        return list(self._keys)

    def space(self, kind: str, agent: Agent | None) -> Any:
        by_agent = getattr(self.env, f"{kind}_space").spaces
        return by_agent[self._keys[agent]] if agent in self._keys else None

    def reset(self, seed: int | None) -> DictStep:
        result = reset_env(self.env, seed)
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        # Old `gym` gives no info, and a Tuple of two Dict observations looks like a pair with one.
        has_info = has_info and not (self._is_tuple and isinstance(result[0], Mapping))
        observations, info = result if has_info else (result, {})
        return DictStep(self._by_agent(observations, "observations"), infos=self._infos(info))

    def step_jointly(self, actions: dict[Agent, Any]) -> tuple[Any, ...]:
        """What the environment's own `step` returns."""
        joint: Any = actions
        if self._is_tuple:  # An agent that is done still needs an action in its place.
            self._last_actions |= actions
            joint = tuple(self._last_actions[agent] for agent in self._keys)
        return checked_step_result(self.env.step(joint))

    def step(self, actions: dict[Agent, Any]) -> DictStep:
        result = self.step_jointly(actions)
        if len(result) == 4:
            result = with_truncation(*result)
        observations, rewards, terminated, truncated, info = result
        return DictStep(
            self._by_agent(observations, "observations"),
            self._by_agent(rewards, "rewards"),
            self._flags(terminated, "terminated"),
            self._flags(truncated, "truncated"),
            self._infos(info),
        )

    def _by_agent(self, values: Any, name: str) -> Mapping[Agent, Any]:
        if isinstance(values, Mapping):
            agents = {key: agent for agent, key in self._keys.items()}
            return {agents.get(key, key): value for key, value in values.items()}
        if not (_is_sequence(values) and len(values) == len(self._keys)):
            raise EnvError(
                f"The environment returned {name} {values!r:.60}, not one for each of its "
                f"{len(self._keys)} agents."
            )
        return dict(zip(self._keys, values, strict=True))

    def _flags(self, flags: Any, name: str) -> Mapping[Agent, Any]:
        if isinstance(flags, Mapping) or _is_sequence(flags):
            return self._by_agent(flags, name)
        return {ALL: True} if flags else {}

    def _infos(self, info: Any) -> Mapping[Agent, Any]:
        """One info for all agents counts once, and its action mask has a part for each."""
        if not info:
            return {}
        if not isinstance(info, Mapping) or info.keys() <= set(self._keys.values()):
            return self._by_agent(info, "infos")
        mask_key = self._mask_key
        joint = mask_in(None, info, mask_key)
        masks = {} if joint is None else self._by_agent(joint, mask_key)
        shared = {key: value for key, value in info.items() if key != mask_key}
        return {ALL: shared} | {agent: {mask_key: mask} for agent, mask in masks.items()}


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def team_keys(env: Any, mask_key: str = MASK) -> list[Any]:
    """The keys of a Gymnasium Env's agents, or none if it has one agent.

    A single agent's spaces may be two Tuples of one length too. Only a reward tells them apart.
    """
    keys = []
    for kind in ("observation", "action"):
        parts = getattr(getattr(env, f"{kind}_space", None), "spaces", ())
        keys.append(list(parts if isinstance(parts, Mapping) else range(len(parts))))
    if not keys[0] or set(keys[0]) != set(keys[1]):
        return []
    # A single agent's environment may fail this. If one is broken, its next step shows that.
    with contextlib.suppress(Exception), seeded_globally(0):
        team = GymnasiumTeamAdapter(env, keys[1], mask_key)
        first = team.reset(0)  # What it leaves behind may shape the first real episode.
        actions = {
            agent: _allowed_action(team, agent, first, mask_key) for agent in first.observations
        }
        rewards = team.step_jointly(actions)[1]
        if isinstance(rewards, Mapping | list | tuple) or np.size(rewards) > 1:
            return keys[1]
    return []


def _allowed_action(adapter: EnvAdapter, agent: Agent, step: DictStep, mask_key: str) -> Any:
    codec = ActionCodec(canonical(adapter.space("action", agent), "action"))
    mask = mask_in(step.observations[agent], step.infos.get(agent), mask_key)
    allowed = None if mask is None else read_masks([mask], np.ones(1, bool), codec, str)
    return codec.decode(codec.random(1, np.random.default_rng(0), allowed))[0]
