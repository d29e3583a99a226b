"""Small environments for masks, central critics, sets and opponents."""

import os
import random
import time
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from harness.envs import Repeated
from tests.cases.tasks import Steady, Task


class Locked(Task):
    """Each part of the action pays its option's number, if the mask allows it, and else raises.

    The mask shuts option 2 or 3 at random, and the observation does not say which. So the best
    return, 4 agents x 3 steps x 2.5, needs the mask.
    """

    length = 3

    def __init__(self, where="info", parts=2, allow_nothing=False):
        self.where, self.parts, self.allow_nothing = where, parts, allow_nothing
        self.action_space = MultiDiscrete([4] * parts) if parts > 1 else Discrete(4)
        self.observation_space = Box(-1, 1, (1,))
        if where == "observation":
            self.observation_space = Dict(x=Box(-1, 1, (1,)), action_mask=Box(0, 1, (4 * parts,)))

    def secret(self):
        mask = np.arange(4) != self.rng.integers(2, 4, (self.parts, 1))
        return mask & (not self.allow_nothing)

    def observe(self, mask):
        if self.where == "observation":
            return {"x": np.zeros(1), "action_mask": mask.ravel().astype(np.float32)}
        return np.zeros(1)

    def infos(self):
        masks = {agent: {"action_mask": tuple(mask)} for agent, mask in self.secrets.items()}
        return masks if self.where == "info" else {}

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.infos()

    def step(self, actions):
        _, rewards, terminated, *_ = super().step(actions)
        self.secrets = {agent: self.secret() for agent in self.possible_agents}
        return self.observations(), rewards, terminated, {}, self.infos()

    def reward(self, mask, action):
        assert mask[np.arange(self.parts), action].all(), "an illegal move"
        return np.mean(action)


class Weather(Task):
    """All are paid the weather, which only `state()` shows, or with `told` only `b_1` sees."""

    observation_space = Box(-1, 1, (1,))
    action_space = Discrete(2)

    def __init__(self, told=False):
        self.told = told

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.weather = self.rng.choice([-1.0, 1.0])
        return self.observations(), {}

    def observations(self):
        weather = getattr(self, "weather", 0) * self.told
        return {agent: np.array([weather * (agent == "b_1")]) for agent in self.possible_agents}

    def reward(self, secret, action):
        return self.weather

    def state(self):
        if self.told:
            raise NotImplementedError
        return np.array([100 + self.weather])


class Tallest(Task):
    """Point at the tallest of up to six, for 1. Option 0 points at nobody."""

    observation_space = Dict(own=Box(-1, 1, (1,)), others=Repeated(Box(-1, 1, (2,)), 6))
    action_space = Dict(pick=Discrete(7), other=Discrete(3))

    def __init__(self, most=6):
        self.most = most

    def secret(self):
        return self.rng.uniform(-1, 1, (self.rng.integers(2, self.most + 1), 2))

    def observe(self, secret):
        return {"own": np.zeros(1), "others": list(secret)}

    def reward(self, secret, action):
        return action["pick"] == 1 + secret[:, 0].argmax()


class Duel(Task):
    """`a_0` earns 1 for naming `b_0`'s action. Both see one number."""

    possible_agents = ("a_0", "b_0")
    observation_space = Dict(number=Discrete(3, start=4))
    action_space = Discrete(3, start=4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        number = self.rng.integers(4, 7)
        return {agent: {"number": number} for agent in self.possible_agents}, {}

    def observe(self, secret):
        return {"number": 4}

    def step(self, actions):
        rewards = {"a_0": float(actions["a_0"] == actions["b_0"]), "b_0": 10.0}
        return {}, rewards, {"__all__": True}, {}, {}


def echo(observation, agent):
    assert agent == "b_0"
    return observation["number"]


def stray(observation):
    return 7


def keep_quiet(observation, action_mask):
    assert action_mask.sum() == 3 * (1 + len(observation["neighbours"]))
    return [0, 0, 0]


class Flaky(Steady):
    """Goes wrong once for each file in `folder`, which it removes, whichever process it is in."""

    def __init__(self, folder, fault="raise", after=45):
        self.folder, self.fault, self.left = Path(folder), fault, after

    def step(self, actions):
        self.left -= 1
        if self.left < 0 and (tickets := sorted(self.folder.iterdir())):
            tickets[0].unlink()
            if self.fault == "exit":
                os._exit(1)
            raise LookupError("the antenna fell off")
        return super().step(actions)


class Paid(Steady):
    """Every step pays `wage`, or a number in the file `data`."""

    def __init__(self, wage=1.0, data=None):
        self.wage = float(Path(data).read_text()) if data else wage

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, dict.fromkeys(rewards, self.wage), *rest


class LateMask(Steady):
    action_space = MultiDiscrete([2, 2])

    def __init__(self, after=60):
        self.left = after

    def step(self, actions):
        self.left -= 1
        masks = {agent: {"action_mask": [1, 0, 0, 1]} for agent in actions if self.left < 0}
        return *super().step(actions)[:4], masks


class Long(Paid):
    """An episode has `length` steps, and its info says how far it has come."""

    def __init__(self, wage=1.0, length=150):
        self.wage, self.length = wage, length


class Lottery(Steady):
    """Shows what it draws from NumPy's and Python's global streams."""

    observation_space = Box(0, 1, (2,))

    def observe(self, secret):
        return np.array([np.random.random(), random.random()])


class Stuck(Steady):
    """Sleeps while the file `flag` exists."""

    def __init__(self, flag):
        self.flag = Path(flag)

    def step(self, actions):
        while self.flag.exists():
            time.sleep(0.2)
        return super().step(actions)


class Endless(Steady):
    length = None


class Own(Steady):
    """Each runner's agents see its number, and each step pays that."""

    def __init__(self, config):
        self.number = float(config.worker_index)

    def observe(self, secret):
        return np.array([self.number])

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, dict.fromkeys(rewards, self.number), *rest


class Pictures(Steady):
    observation_space = Box(0, 255, (84, 84, 3), np.uint8)

    def __init__(self, ballast=0):
        self.ballast = np.ones(ballast, np.uint8)

    def observe(self, secret):
        return np.zeros((84, 84, 3), np.uint8)


class Guess(Duel):
    """The number is always the same, so a greedy `b_0` always does the same."""

    def reset(self, *, seed=None, options=None):
        return {agent: {"number": 4} for agent in self.possible_agents}, {}
