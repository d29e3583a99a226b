"""An environment that shows which copy it is, and that a test can hold up."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Crowd:
    """64 agents, whose steps and resets move the clock on by 15 ms and 1.5 s."""

    observation_space, action_space = Box(0, 1, (2,)), Discrete(2)
    possible_agents = tuple(map(str, range(64)))

    def observe(self, seconds):
        self.clock[0] += seconds
        return dict.fromkeys(self.possible_agents, np.zeros(2, np.float32))

    def reset(self, *, seed=None, options=None):
        self.steps, self.clock = 0, getattr(time.perf_counter, "clock", [0])
        return self.observe(1.5), {}

    def step(self, actions):
        self.steps += 1
        return self.observe(0.015), {}, {"__all__": False}, {"__all__": self.steps == 100}, {}


class Paced(gymnasium.Env):
    """It observes its runner's number and its step, and pays that number at each step.

    The second runner's copies wait while the file `gate` exists, and fail once at step `fails_at`.
    """

    observation_space, action_space = Box(-1, 1, (2,), np.float64), Discrete(2)

    def __init__(self, config):
        self.config, self.runner, self.taken = config, config.worker_index, 0
        self.length, self.pause = config.get("length", 4), config.get("pause", 0)
        self.gate, self.folder = config.get("gate"), config.get("folder")
        if self.runner > config.get("licences", 9):
            raise RuntimeError("no licence")

    def observe(self):
        return np.array([self.runner, self.steps]) / 1000

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps, self.taken = self.steps + 1, self.taken + 1
        while self.runner == 2 and self.gate and os.path.exists(self.gate):
            time.sleep(0.01)
        if self.runner and self.taken > self.config.get("pauses_after", 0):
            time.sleep(self.pause)
        if self.runner == 2 and self.taken == self.config.get("fails_at"):
            raise RuntimeError("lost its socket")
        return self.observe(), float(self.runner), False, self.steps >= self.length, {}

    def close(self):
        if self.folder and self.runner:
            Path(self.folder, f"closed {self.runner}").touch()
