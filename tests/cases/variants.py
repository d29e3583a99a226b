"""An environment whose return can be worked out from its arguments and its seed."""

import numpy as np
from gymnasium.spaces import Box, Discrete


class Paid:
    """Each step pays `wage`. The last adds the seed, and reports the sum of `tips`."""

    action_space = Discrete(2)

    def __init__(self, config):
        self.config, self.steps, self.wage = config, config.get("steps", 2), config.get("wage", 1)
        self.observation_space = Box(0, 1, (config.get("width", 1),))
        self.label = config.get("label")

    def reset(self, *, seed=None, options=None):
        self.seed, self.left = seed or 0, self.steps
        return {"a": np.zeros(self.observation_space.shape)}, {}

    def step(self, actions):
        self.left -= 1
        is_last = not self.left
        infos = {"a": {"tips": sum(self.config.get("tips", []))}} if is_last else {}
        observations = {"a": np.zeros(self.observation_space.shape)}
        rewards = {"a": self.wage + self.seed * is_last}
        return observations, rewards, {"__all__": is_last}, {"__all__": False}, infos
