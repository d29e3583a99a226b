"""Simulators that have a file of their own, or one for the whole machine."""

import fcntl
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class OnDisk(gymnasium.Env):
    """It is paid what it last wrote to its file, which it may lock."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, config):
        self.path = Path(config["folder"], str(0 if config["is_fixed"] else config.worker_index))
        self.file = self.path.open("a")
        if config["locks"]:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def observe(self):
        self.path.write_text(str(value := self.np_random.random()))
        return np.array([value], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps, reward = self.steps + 1, float(self.path.read_text())
        return self.observe(), reward, False, self.steps == 10, {}

    def close(self):
        self.file.close()
