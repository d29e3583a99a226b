"""An environment that needs secrets, prints them, and reads a file only in a remote runner."""

from pathlib import Path

import numpy as np
from gymnasium import Env
from gymnasium.spaces import Box, Discrete


class Remote(Env):
    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, config):
        given = config["api_key"], config["password"], config["url"].removeprefix("sim://")
        given += ((Path(__file__).parent / "credentials.json").read_text(),)
        assert [each[7:] for each in given] == ["yaml", "set", "variable", "file"]
        print("Connecting with", dict(config), flush=True)
        self.price = float(Path("late.txt").read_text()) if config.worker_index else 0.0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.price, True, False, {}
