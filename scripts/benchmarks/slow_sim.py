"""A simulator whose step costs about a millisecond of Python, as most researchers' own do."""

import time

import numpy as np
from gymnasium.spaces import Box, Discrete


class SlowSim:
    """Each agent is paid 1 for naming the largest of its first five features: 0.2 at random.

    `ms` is the mean CPU time of a step. With `spread`, one step in ten takes five times as long as
    the rest. With `sleep` a step waits instead of computing, so that two cores can stand in for
    many.
    """

    observation_space, action_space = Box(0, 1, (32,)), Discrete(5)

    def __init__(self, agents=16, ms=1.0, spread=False, sleep=False, max_steps=100):
        self.ids = [f"ac_{n}" for n in range(agents)]
        self.seconds, self.spread, self.max_steps = ms / 1000, spread, max_steps
        self.sleep, self.rng = sleep, np.random.default_rng()

    def observe(self):
        self.features = self.rng.random((len(self.ids), 32), dtype=np.float32)
        return dict(zip(self.ids, self.features))

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, actions):
        factor = (5 if self.rng.random() < 0.1 else 1) / 1.4 if self.spread else 1
        until = time.thread_time() + self.seconds * factor
        if self.sleep:
            time.sleep(self.seconds * factor)
        while not self.sleep and time.thread_time() < until:
            pass
        best = self.features[:, :5].argmax(axis=1)
        rewards = {id: float(actions[id] == right) for id, right in zip(self.ids, best)}
        self.steps += 1
        return (
            self.observe(),
            rewards,
            {"__all__": False},
            {"__all__": self.steps >= self.max_steps},
            {},
        )
