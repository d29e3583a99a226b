"""Environments for an evaluation with several workers."""

import fcntl
import os
import time
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Discrete


class Uneven:
    """Two agents are paid their action and some luck. The seed decides the length."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(3)

    def __init__(self, config):
        self.pause, self.fault = config.get("pause", 0.002), config.get("fault")

    def reset(self, *, seed=None, options=None):
        self.rng, self.seed = np.random.default_rng(seed), seed
        self.left = self.rng.integers(1, 5)
        return self.observe(), {}

    def observe(self):
        return {agent: self.rng.random(1, np.float32) for agent in ("a", "b")}

    def step(self, actions):
        time.sleep(self.pause)
        if self.fault and self.seed == 1005:
            os.abort() if self.fault == "crash" else 1 / 0
        self.left -= 1
        rewards = {agent: action + self.rng.random() for agent, action in actions.items()}
        return self.observe(), rewards, {"__all__": self.left == 0}, {"__all__": False}, {}


class SeededByIndex(Uneven):
    def __init__(self, config):
        super().__init__(config)
        self.index = config.worker_index

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=(seed or 0) + 100 * self.index)


BEGAN_AFTER_A_REFUSAL = {}


class Licensed(Uneven):
    """Only one process on the machine can have it, as with a fixed port."""

    def __init__(self, config):
        super().__init__(config)
        self.lock = open(config["lock"], "w")  # noqa: SIM115
        refusal = Path(config["lock"]).with_suffix(".refused")
        self.waits = not BEGAN_AFTER_A_REFUSAL.setdefault(os.getpid(), refusal.exists())
        try:
            fcntl.lockf(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            refusal.touch()
            raise

    def reset(self, *, seed=None, options=None):
        """The episode with seed 1000 waits until a refusal has had its process replaced."""
        if seed == 1000 and self.waits:
            time.sleep(30)
        return super().reset(seed=seed)

    def close(self):
        self.lock.close()


def noisy(observation):
    return np.random.randint(3)
