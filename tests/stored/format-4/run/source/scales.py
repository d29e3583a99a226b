"""An environment whose masks and numbers format 5 reads otherwise, and a fixed game against it."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


class Scales:
    observation_space = Box(0, np.inf, (3,), np.float64)
    action_space = Dict(move=Discrete(2), attack=Discrete(3), clock=Box(10, np.inf, (1,)))

    def reset(self, *, seed=None, options=None):
        self.now = 0
        return self.seen()

    def seen(self):
        observation = np.array([self.now, 1e-10 * self.now, 1.7e9 + self.now])
        return {"a": observation}, {
            "a": {"action_mask": np.roll([2, 0, 1, 1, 0], 2 * (self.now % 2))}
        }

    def step(self, actions):
        self.now += 1
        observations, infos = self.seen()
        reward = float(sum(np.sum(part) for part in actions["a"].values()))
        return observations, {"a": reward}, {"__all__": self.now == 6}, {}, infos


def actions_in_scales(policy):
    """It is given no rewards, and a mask only at every other step."""
    env, found = Scales(), []
    observations, infos = env.reset()
    for step in range(6):
        actions = policy.act(observations, infos=infos if step % 2 else None)
        found.append({key: np.ravel(part).item() for key, part in actions["a"].items()})
        observations, _, _, _, infos = env.step(actions)
    return found
