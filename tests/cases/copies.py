"""Environments that do or do not share a simulator, with each source of chance."""

import ctypes
import os
import random

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

GENERATOR = np.random.default_rng()
CHANCES = {
    "none": lambda env: 0.5,
    "seeded": lambda env: env.np_random.random(),
    "own": lambda env: env.rng.random(),
    "module": lambda env: GENERATOR.random(),
    "numpy": lambda env: np.random.random(),
    "new": lambda env: np.random.default_rng().random(),
    "new Random": lambda env: random.Random().random(),
    "system": lambda env: os.urandom(1)[0] / 256,
}
SIMULATOR = {}


class Simulator:
    pass


class Traffic(gym.Env):
    """An episode has 10 to 20 steps, whose rewards add up to 1. `home` is where its clock lives."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, home="own", chance="none"):
        self.home, self.chance, self.rng, self.own = home, chance, np.random.default_rng(), {}

    def clock(self, default={}):  # noqa: B006
        homes = {"own": self.own, "global": SIMULATOR, "default": default}
        return homes.get(self.home, vars(Simulator.instance))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock().update(time=0, end=10 + int(10 * CHANCES[self.chance](self)))
        return np.zeros(1), {}

    def step(self, action):
        clock = self.clock()
        clock["time"] += 1
        noise = np.array([CHANCES[self.chance](self)])
        return noise, 1 / clock["end"], clock["time"] >= clock["end"], False, {}


Simulator.instance = Simulator()


class Counted(Traffic):
    """It shares only a counter and a log."""

    built, log = 0, []

    def __init__(self, chance="none"):
        super().__init__(chance=chance)
        Counted.built += 1

    def step(self, action):
        self.log.append(action)
        return super().step(action)


class Native(Traffic):
    """Its chance is the C library's, which no test can see into."""

    def step(self, action):
        return np.array([ctypes.CDLL(None).rand() % 99 / 99]), *super().step(action)[1:]


class NativeSeed(Traffic):
    """Each episode has a seed that no test can fix. It may draw from the C library's generator."""

    def __init__(self, is_shared):
        super().__init__(chance="system")
        self.is_shared = is_shared

    def step(self, action):
        seen = ctypes.CDLL(None).rand() % 99 / 99 if self.is_shared else 0
        return np.array([seen]), *super().step(action)[1:]


class NativeDays(Traffic):
    """Each reset takes the next day, and it calls native code."""

    day = 0

    def reset(self, *, seed=None, options=None):
        self.day += ctypes.CDLL(None).abs(-1)
        return super().reset(seed=seed)[0] + self.day % 100 / 100, {}


class PaysLate(Traffic):
    """It counts its steps outside Python, and is paid for them after 200."""

    def reset(self, *, seed=None, options=None):
        self.steps, os.environ["STEPS"] = 0, ""
        return np.zeros(1), {}

    def step(self, action):
        self.steps += 1
        os.environ["STEPS"] += "."
        is_over = self.steps == 200
        return np.zeros(1), len(os.environ["STEPS"]) * is_over, is_over, False, {}


class HiddenGoal(Traffic):
    """Random play is never paid, so only the write shows that the goal is shared."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        SIMULATOR["goal"] = str(self.np_random.random())
        return result


class Configured(Traffic):
    """Like copies get on, but its constructor sets the price of them all."""

    def __init__(self, price=1):
        super().__init__()
        SIMULATOR["price"] = price

    def step(self, action):
        return np.zeros(1), SIMULATOR["price"], True, False, {}


class ShutsDown(Configured):
    def close(self):
        SIMULATOR.pop("price", None)


class KeepsItsFirstPrice(Traffic):
    """As one that registers itself once does."""

    def __init__(self, price=1):
        super().__init__()
        SIMULATOR.setdefault("first price", price)

    def step(self, action):
        return np.zeros(1), SIMULATOR["first price"], True, False, {}


class Fleet(gym.vector.VectorEnv):
    """Its worlds' clocks are those of every object."""

    single_observation_space, single_action_space, num_envs = Box(0, 9, (1,)), Discrete(2), 2
    clocks = np.zeros((2, 1))

    def reset(self, *, seed=None, options=None):
        self.clocks[:] = 0
        return self.clocks, {}

    def step(self, actions):
        self.clocks[:] = (self.clocks + 1) % 9
        return self.clocks, np.ones(2), self.clocks[:, 0] == 0, np.zeros(2, bool), {}
