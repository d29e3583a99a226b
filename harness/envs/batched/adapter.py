"""A batched environment's first world as an ordinary environment, for checks and evaluation."""

from contextlib import suppress
from typing import Any

import numpy as np

from harness.envs.adapters import ALL, Agent, DictStep, EnvAdapter
from harness.envs.batched.arrays import copied, mapped, on_host
from harness.envs.batched.infos import masks_in, of_world
from harness.envs.batched.worlds import ByAgent, Worlds, WorldsStep
from harness.errors import EnvError
from harness.spaces.actions import ActionCodec
from harness.spaces.canonical import canonical
from harness.spaces.masks import MASK, read_masks


class OneWorldAdapter(EnvAdapter):
    """The other worlds act at random. Training steps all of `worlds` itself."""

    def __init__(self, worlds: Worlds) -> None:
        super().__init__(worlds.env)
        self.worlds = worlds
        self._codecs = {
            agent: ActionCodec(canonical(worlds.space("action", agent), "action"))
            for agent in worlds.agents
        }
        self._rng = np.random.default_rng(0)

    def declared_agents(self) -> list[Agent]:
        return list(self.worlds.agents)

    def space(self, kind: str, agent: Agent | None) -> Any:
        return self.worlds.space(kind, agent) if agent in self._codecs else None

    def reset(self, seed: int | None) -> DictStep:
        self.last = step = self.worlds.reset(seed)
        self._rng = self._rng if seed is None else np.random.default_rng(seed)
        return DictStep(_first_world(step.observations), infos=of_world(step.infos, 0))

    def step(self, actions: dict[Agent, Any]) -> DictStep:
        step = self.step_all(actions)
        return DictStep(
            _first_world(step.last_observations),
            _first_world(step.rewards),
            {ALL: bool(step.terminated[0])},
            {ALL: bool(step.truncated[0])},
            of_world(step.step_infos, 0),
        )

    def step_all(self, first_worlds: dict[Agent, Any] | None = None) -> WorldsStep:
        """With random actions, except for any of the first world."""
        joint = {
            agent: codec.decode_stacked(self.random_rows(agent, self.last))
            for agent, codec in self._codecs.items()
        }
        if first_worlds:
            mapped(lambda rows, row: rows.__setitem__(0, row), joint, first_worlds)
        self.last = self.worlds.step(joint)
        return self.last

    def state(self) -> Any:
        states = self.worlds.states()
        return None if states is None else _first_world(states)

    def frame(self) -> Any:
        if "rgb_array" in getattr(self.env, "metadata", {}).get("render.modes", ()):
            return self.env.render(mode="rgb_array")
        frames = super().frame()
        return frames[0] if isinstance(frames, tuple | list) and frames else frames

    def random_rows(self, agent: Agent, step: WorldsStep) -> np.ndarray:
        """An encoded action for each world, which its mask allows."""
        codec, count = self._codecs[agent], self.worlds.count
        allowed = np.ones((count, codec.logits), bool)
        key = self.worlds.mask_key or MASK
        for infos in (step.step_infos, step.infos):
            if found := masks_in(step.observations[agent], infos.get(agent), key, count):
                try:
                    allowed[found[1]] = read_masks(*found, codec, str)[found[1]]
                except EnvError:  # An episode's last mask may allow nothing. Training checks masks.
                    for world in np.flatnonzero(found[1]):
                        with suppress(EnvError):
                            own = found[0][world : world + 1], found[1][world : world + 1]
                            allowed[world] = read_masks(*own, codec, str)[0]
        return codec.random(count, self._rng, allowed)


def _first_world(by_agent: ByAgent) -> ByAgent:
    first: ByAgent = mapped(lambda rows: copied(on_host(rows[0]))[()], by_agent)
    return first
