"""Environments that report an outcome on an episode's last step."""

from typing import ClassVar

import gymnasium as gym
from gymnasium.spaces import Discrete


class Outcomes(gym.Env):
    """One episode in four succeeds, and lasts `length` steps. The others last thrice as long.

    `worn` counts the episodes of all copies in the process, so it only ever rises.
    """

    observation_space = action_space = Discrete(2)
    worn: ClassVar[int] = 0

    def __init__(self, length=1, cost=1.0):
        self.length, self.cost, self.episodes = length, cost, 0

    def reset(self, *, seed=None, options=None):
        self.succeeds = self.episodes % 4 == 0
        self.left = self.length * (1 if self.succeeds else 3)
        return 0, {}

    def step(self, action):
        self.left -= 1
        info = {"on_course": self.succeeds}
        if not self.left:
            self.episodes += 1
            Outcomes.worn += 1
            info |= {"success": self.succeeds, "cost": self.cost, "worn": Outcomes.worn}
        return 0, self.cost, not self.left, False, info


class Pair:
    """Both agents report at the end, and only one of them has succeeded."""

    observation_space = action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        return {"a": 0, "b": 0}, {}

    def step(self, actions):
        infos = {"a": {"success": True, "won": True}, "b": {"success": False}}
        return {}, {"a": 1.0, "b": 0.0}, {"__all__": True}, {"__all__": False}, infos
