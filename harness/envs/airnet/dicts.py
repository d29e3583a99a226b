"""airnet in RLlib's MultiAgentEnv API: dicts by agent id, and a new id for each flight."""

from typing import Any

import numpy as np

from harness.envs import ArrayStep
from harness.envs.airnet.network import NEIGHBOURS, TERMINALS, AirNet
from harness.spaces.actions import unstack

ById = dict[str, Any]


class AirNetDicts:
    def __init__(self, network: AirNet) -> None:
        self.network = network
        self.observation_space = network.observation_space
        self.action_space = network.action_space
        self.flights = 0
        self.ids: dict[int, str] = {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[ById, ById]:
        if seed is not None:
            self.flights = 0
        step = self.network.reset_arrays(seed)
        self.ids = {}
        self._assign_ids()
        return self._observations(step.observations), self._masks(step)

    def step(self, actions: ById) -> tuple[ById, ById, ById, ById, ById]:
        rows = np.zeros((len(self.network.seats), TERMINALS), np.int64)
        rows[list(self.ids)] = [actions[agent] for agent in self.ids.values()]
        step = self.network.step_arrays(rows)
        assert step.rewards is not None and step.terminated is not None
        rewards = dict(zip(self.ids.values(), step.rewards[list(self.ids)].tolist(), strict=True))
        left = {self.ids.pop(seat): True for seat in np.flatnonzero(step.terminated).tolist()}
        self._assign_ids()
        return (
            self._observations(step.observations),
            rewards,
            left | {"__all__": False},
            {"__all__": step.all_truncated},
            self._masks(step) | {"__common__": dict(step.metrics)},
        )

    def render(self) -> np.ndarray:
        return self.network.render()

    def _assign_ids(self) -> None:
        for seat in np.flatnonzero(self.network.present).tolist():
            if self.network.is_station[seat]:
                self.ids[seat] = self.network.seats[seat]
            elif seat not in self.ids:
                self.ids[seat] = f"ac_{self.flights}"
                self.flights += 1

    def _masks(self, step: ArrayStep) -> ById:
        assert step.action_mask is not None
        return {agent: {"action_mask": step.action_mask[seat]} for seat, agent in self.ids.items()}

    def _observations(self, stacked: ById) -> ById:
        padded, counts = stacked["neighbours"]
        filled = np.arange(NEIGHBOURS) < counts[:, None]
        neighbours = unstack({key: values[filled] for key, values in padded.items()})
        edges = [0, *np.cumsum(counts).tolist()]
        own = unstack(stacked["own"])
        return {
            agent: {"own": own[seat], "neighbours": neighbours[edges[seat] : edges[seat + 1]]}
            for seat, agent in self.ids.items()
        }
