"""Robots start anywhere on a grid, and must all be on one square when time runs out.

Change it, or replace it with your own. It follows RLlib's MultiAgentEnv API, in which
observations, actions, rewards and infos are dicts by agent id.
"""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Space

ByAgent = dict[str, Any]

MOVES = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)])  # Stay, up, down, left, right.
COLORS = np.array([(0, 114, 178), (230, 159, 0), (0, 158, 115), (204, 121, 167)])


class Rendezvous:
    # The spaces of one robot. It sees the rows and columns to the others' mean position.
    observation_space: Space[Any] = Box(-np.inf, np.inf, (2,))
    action_space: Space[Any] = Discrete(len(MOVES))

    def __init__(self, robots: int = 3, size: int = 8, max_steps: int = 15) -> None:
        """The arguments come from `env.args` in experiment.yaml."""
        if robots < 2 or size < 2 or max_steps < 1:
            raise ValueError("robots and size must be 2 or more, and max_steps 1 or more.")
        self.ids = [f"robot_{number}" for number in range(robots)]
        self.size, self.max_steps = size, max_steps
        self.rng = np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.positions = self.rng.integers(self.size, size=(len(self.ids), 2))
        self.steps = 0
        return self.observations(), {}

    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        moves = MOVES[[actions[robot] for robot in self.ids]]
        self.positions = np.clip(self.positions + moves, 0, self.size - 1)
        self.steps += 1

        distances = np.abs(self.offsets()).sum(axis=1)
        together, is_last = not distances.any(), self.steps >= self.max_steps
        rewards = dict(zip(self.ids, together - distances / self.size, strict=True))
        # Numbers in infos are averaged. This one is given only on an episode's last step, so
        # `info/success` is the share of episodes that end with the robots together.
        infos = {robot: {"success": together} for robot in self.ids} if is_last else {}
        terminated, truncated = {"__all__": False}, {"__all__": is_last}
        return self.observations(), rewards, terminated, truncated, infos

    def observations(self) -> ByAgent:
        return dict(zip(self.ids, self.offsets().astype(np.float32), strict=True))

    def offsets(self) -> np.ndarray:
        """From each robot to the mean position of the others."""
        others = (self.positions.sum(axis=0) - self.positions) / (len(self.ids) - 1)
        return others - self.positions

    def render(self) -> np.ndarray:
        """An RGB picture, for videos. Robots that share a square are drawn one inside another."""
        cell = 32
        picture = np.full((self.size * cell, self.size * cell, 3), 250, np.uint8)
        picture[::cell] = picture[:, ::cell] = 220
        for number, (top, left) in enumerate(self.positions * cell):
            square = picture[top : top + cell, left : left + cell]
            margin = 3 + 12 * number // len(self.ids)
            square[margin:-margin, margin:-margin] = COLORS[number % len(COLORS)]
        return picture
