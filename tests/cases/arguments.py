"""Environments that read their arguments in several ways, and wrappers that remember."""

import copy
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

DEFAULTS = {"max_steps": 5, "weather": {"wind": 0}}


class Reads(gym.Env):
    """Reads `max_steps` and `weather.wind` as `how` says, and `bonus_N` only in episode 1,000."""

    observation_space, action_space = Box(-99, 99, (1,)), Discrete(2)

    def __init__(self, config):
        self.config, self.episodes = config, 0
        own = {
            "directly": lambda: config,
            "merged": lambda: {**DEFAULTS, **config},
            "copy": config.copy,
            "deepcopy": lambda: copy.deepcopy(config),
            "items": lambda: vars(SimpleNamespace(**dict(config.items()))),
        }[config.get("how", "directly")]()
        self.limit, self.wind = own.get("max_steps", 5), own.get("weather", {}).get("wind", 0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.episodes = 0, self.episodes + 1
        if self.episodes == 1000:
            self.wind += self.config.get("gust", 0) + self.config.get(f"bonus_{self.steps}", 0)
        return self.np_random.normal(size=1), {}

    def step(self, action):
        self.steps += 1
        seen = self.np_random.normal(size=1)
        return seen, float(seen[0]), self.steps >= self.limit, False, {"speed": 1}


def with_keywords(**keywords):
    return Reads(keywords)


class Centred(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.total, self.seen = 0.0, 0

    def observation(self, observation):
        self.total, self.seen = self.total + observation, self.seen + 1
        return observation - self.total / self.seen


class Standardized(gym.Env):
    """It is no Wrapper, and has its statistics as its own attributes."""

    observation_space, action_space = Reads.observation_space, Reads.action_space

    def __init__(self, inner):
        self.inner, self.mean, self.var, self.count = inner, 0.0, 1.0, 0
        self.reset = inner.reset

    def step(self, action):
        seen, *others = self.inner.step(action)
        self.count += 1
        self.mean += (seen - self.mean) / self.count
        self.var += ((seen - self.mean) ** 2 - self.var) / (self.count + 1)
        return (seen - self.mean) / self.var**0.5, *others


class Smoothed(gym.ObservationWrapper):
    """It remembers only the last observation, if even from the episode before."""

    def __init__(self, env):
        super().__init__(env)
        self.last = np.zeros(1)

    def observation(self, observation):
        mixed, self.last = (observation + self.last) / 2, observation
        return mixed


class Noisy(gym.ObservationWrapper):
    def observation(self, observation):
        self.noise = np.random.default_rng().normal()
        return observation + self.noise


def frozen(env):
    env = gym.wrappers.NormalizeObservation(env)
    env.update_running_mean = False
    return env


def normalized_worlds():
    return gym.vector.SyncVectorEnv([lambda: gym.wrappers.NormalizeObservation(Reads({}))] * 2)
