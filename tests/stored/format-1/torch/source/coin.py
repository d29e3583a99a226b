"""Two agents each see a coin, and are paid for naming its side."""

import numpy as np
from gymnasium.spaces import Box, Discrete


class Coin:
    possible_agents = ("a_0", "b_0")
    observation_space = Box(-9, 9, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.steps = 0
        return self.toss(), {}

    def toss(self):
        self.sides = {agent: self.rng.integers(2) for agent in self.possible_agents}
        return {agent: np.array([3.0 + side]) for agent, side in self.sides.items()}

    def step(self, actions):
        self.steps += 1
        rewards = {agent: float(action == self.sides[agent]) for agent, action in actions.items()}
        return self.toss(), rewards, {"__all__": self.steps == 5}, {}, {}
