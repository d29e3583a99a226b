"""Small environments whose best return is known, and some that go wrong."""

import os
import time

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple


class Task:
    """Four agents, `a_0`, `a_1`, `b_0` and `b_1`, that all act at every step."""

    possible_agents = ("a_0", "a_1", "b_0", "b_1")
    length = 1

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.steps = 0
        self.secrets = {agent: self.secret() for agent in self.possible_agents}
        return self.observations(), {}

    def step(self, actions):
        self.steps += 1
        rewards = {a: float(self.reward(self.secrets[a], action)) for a, action in actions.items()}
        return self.observations(), rewards, {"__all__": self.steps == self.length}, {}, {}

    def observations(self):
        return {agent: self.observe(secret) for agent, secret in self.secrets.items()}

    def secret(self):
        return self.rng.integers(2, size=2)

    def observe(self, secret):
        return secret


class Recall(Task):
    """Two bits are shown, and must be named at the third step. Chance earns 2, and the best is 4.

    With `hide`, they are shown at the first step only, so chance is all there is without memory.
    """

    length = 3
    observation_space = Box(-1, 1, (2,))
    action_space = MultiDiscrete([2, 2])

    def __init__(self, hide=True):
        self.hide = hide

    def observe(self, secret):
        return np.zeros(2) if self.hide and self.steps else 2.0 * secret - 1

    def reward(self, secret, action):
        return np.mean(action == secret) * (self.steps == self.length)


class Dials(Task):
    """Name one bit, and turn a dial to 12 or 18 by the other. The best return is 8."""

    observation_space = MultiDiscrete([2, 2])
    action_space = Dict(dial=Box(10, 20, (1,)), rest=Tuple([Discrete(2, start=5)]))

    def reward(self, secret, action):
        assert action in self.action_space
        return (
            (action["rest"][0] - 5 == secret[0])
            + 1
            - abs(action["dial"][0] - 12 - 6 * secret[1]) / 5
        )


class Spot(Task):
    """Say which half of a picture holds the bright spot, flipped by a switch. The best is 4."""

    observation_space = Dict(camera=Box(0, 255, (12, 12, 3), np.uint8), switch=Discrete(2))
    action_space = MultiDiscrete([2, 2])

    def observe(self, secret):
        camera = np.zeros((12, 12, 3), np.uint8)
        camera[self.rng.integers(10) :, 6 * secret[0] : 6 * secret[0] + 6][:3] = 255
        return {"camera": camera, "switch": secret[1]}

    def reward(self, secret, action):
        return np.mean(action == secret)


class Smudge(Task):
    """Say which half of a white picture holds a faint mark. The best is 4."""

    observation_space, action_space = Box(0, 255, (32, 32), np.uint8), Discrete(2)

    def __init__(self, is_drawn=True):
        self.grey = 240 if is_drawn else 255

    def observe(self, secret):
        picture = np.full((32, 32), 255, np.uint8)
        picture[12:18, 4 + 18 * secret[0] :][:, :6] = self.grey
        return picture

    def reward(self, secret, action):
        return action == secret[0]


class Steady(Task):
    """Pays 1 at every step and is only ever cut short, so a state is worth 1 / (1 - gamma)."""

    length = 4
    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Discrete(2)

    def observe(self, secret):
        return np.ones(1)

    def step(self, actions):
        self.steps += 1
        infos = {"a_0": {"steps": self.steps, "note": "text"}}
        over = {"__all__": self.steps == self.length}
        return self.observations(), dict.fromkeys(actions, 1.0), {"__all__": False}, over, infos


class Noisy(Steady):
    def observe(self, secret):
        return self.rng.normal(100, 5, 1)


class Faulty(Steady):
    """Gets past the checks, and goes wrong in training."""

    def __init__(self, fault, after=60):
        self.fault, self.left = fault, after

    def step(self, actions):
        self.left -= 1
        if self.left < 0:
            print("the antenna is about to fall off")
            if self.fault == "raise":
                raise LookupError("the antenna fell off")
            if self.fault == "exit":
                os._exit(1)
            if self.fault == "hang":
                time.sleep(600)
        return super().step(actions)


class Varied(Task):
    """Random observations and rewards, in episodes of 1 to 4 steps, for any kind of action."""

    observation_space = Box(-1, 1, (3,))
    ACTIONS = {
        "discrete": Discrete(3),
        "multi_discrete": MultiDiscrete([3, 2]),
        "box": Box(-1, 1, (2,)),
        "mixed": Tuple([Discrete(3), Box(-1, 1, (2,))]),
    }

    def __init__(self, actions="discrete", masked=False):
        self.action_space, self.masked = self.ACTIONS[actions], masked
        self.options = 5 if actions == "multi_discrete" else 3

    def reset(self, *, seed=None, options=None):
        observations, _ = super().reset(seed=seed)
        self.length = self.rng.integers(1, 5)
        return observations, self.infos()

    def step(self, actions):
        return *super().step(actions)[:4], self.infos()

    def infos(self):
        masks = {a: np.arange(self.options) != self.rng.integers(3) for a in self.possible_agents}
        return {agent: {"action_mask": mask} for agent, mask in masks.items() if self.masked}

    def observe(self, secret):
        return self.rng.uniform(-1, 1, 3)

    def reward(self, secret, action):
        return self.rng.normal()
