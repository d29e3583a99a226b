"""An environment that needs every kind of layer.

Each stored run has its own copy in source/.
"""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from harness.envs import Repeated

FIELDS = Dict(
    camera=Box(0, 255, (8, 8, 2), np.uint8),
    radar=Box(0, 1, (1, 8, 9)),
    friends=Repeated(Box(-1, 1, (2,)), 3),
    foes=Repeated(Box(-1, 1, (1,)), 4),
    own=Box(-2, 2, (2,)),
)
VECTOR = Box(-2, 2, (3,))


class Layers:
    """Observations ignore the actions, so every policy meets the same ones from a seed."""

    observation_spaces = {"all": FIELDS, "shared": FIELDS, "dense": VECTOR, "custom": VECTOR}
    action_space = Dict(friend=Discrete(4), dial=Box(-50, 50, (2,)))

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.steps = 0
        return self.observe()

    def step(self, actions):
        self.steps += 1
        rewards = {
            agent: float(action["friend"] == 1) - abs(action["dial"][0]) / 50
            for agent, action in actions.items()
        }
        observations, infos = self.observe()
        return observations, rewards, {"__all__": False}, {"__all__": self.steps == 6}, infos

    def state(self):
        return np.array([self.steps, 1.0])

    def observe(self):
        observations = {agent: self.draw(s) for agent, s in self.observation_spaces.items()}
        mask = np.arange(4) != self.rng.integers(4)
        return observations, {agent: {"action_mask": mask} for agent in observations}

    def draw(self, space):
        if isinstance(space, Dict):
            return {key: self.draw(space[key]) for key in sorted(space)}
        if isinstance(space, Repeated):
            count = self.rng.integers(space.max_len + 1)
            return [self.draw(space.child_space) for _ in range(count)]
        return self.rng.uniform(space.low, space.high).astype(space.dtype)
