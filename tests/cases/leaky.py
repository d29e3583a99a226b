"""An environment that changes its process, and pays for every such change that it finds."""

import os
import random

import numpy as np
from gymnasium.spaces import Box, Discrete

STEPS = []


class Leaky:
    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        return {"a": np.random.uniform(-1, 1, 1)}, {}

    def step(self, actions):
        STEPS.append(1)
        os.environ["LEAKED"] = os.environ.get("LEAKED", "") + "x"
        reward = len(STEPS) + len(os.environ["LEAKED"]) + random.random() + actions["a"]
        return {}, {"a": reward}, {"__all__": True}, {}, {}
