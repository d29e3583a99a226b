"""Environments whose true scores are known, and scripts that play them."""

import os
import sys
import time

import numpy as np
from gymnasium import Env
from gymnasium.spaces import Box, Discrete

BLANK = np.zeros(1, np.float32)


class Lucky(Env):
    """Whatever the policy does, a share of the episodes succeed early. The rest time out."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, chance=0.25, length=40, level=0, within=1):
        self.chance, self.length, self.within = chance, length, within

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, wins = 0, self.np_random.random() < self.chance
        self.wins_at = self.np_random.integers(self.within) + 1 if wins else None
        return BLANK, {}

    def step(self, action):
        self.steps += 1
        wins = bool(self.steps == self.wins_at)
        return BLANK, float(wins), wins, self.steps == self.length, {}


class Delivers(Env):
    """Action 1 delivers, and the last step does so whatever the action."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return BLANK, {}

    def step(self, action):
        self.steps += 1
        is_last = self.steps == 10
        return BLANK, 0, is_last, False, {"delivered": float(action or is_last)}


class Guarded(Env):
    """It pays the action, and its `action_masks()` allows only the last."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        return BLANK, {}

    def action_masks(self):
        return [False, False, True]

    def step(self, action):
        return BLANK, float(action), True, False, {}


class Troubled(Env):
    """Action 1 pays 1 and ends the episode, but in a share of the episodes there is `trouble`."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, trouble="raises", share=0.1):
        self.trouble, self.share = trouble, share

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        is_played = is_final() and (seed or 0) > 1000  # The checks have small seeds.
        self.is_troubled = is_played and self.np_random.random() < self.share
        return BLANK, {}

    def step(self, action):
        if self.is_troubled and self.trouble == "raises":
            raise RuntimeError("lost the licence")
        # In a loop, only the other action ends the episode.
        return BLANK, float(action), not (self.is_troubled and action), False, {}


def is_final():
    """Whether this is a process of the final evaluation."""
    return "harness.inference.final" in sys.orig_argv


def crashing(observation):
    return os._exit(1) if is_final() else 0


def dawdling(observation):
    time.sleep(0.2 if is_final() else 0)
    return 0


class Lever(Env):
    """Action 1 pays 1 at each step, on top of a `bonus` and of noise that the seed decides."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, length=4, noise=0.0, bonus=0.0, pause=0.0, crashes_alone=False):
        self.length, self.noise, self.bonus, self.pause = length, noise, bonus, pause
        self.crashes = crashes_alone and is_final()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        if self.crashes:
            os._exit(3)
        return BLANK, {}

    def step(self, action):
        time.sleep(self.pause)
        self.steps += 1
        reward = action + self.bonus + self.noise * self.np_random.normal()
        return BLANK, float(reward), False, self.steps == self.length, {"pulls %_": float(action)}


def always(observation):
    return 1


def never(observation):
    return 0


def broken(observation):
    return observation["no such key"]


class FirstTwo:
    """Pulls on an episode's first two steps."""

    def __init__(self):
        self.calls = 0

    def __call__(self, observation):
        self.calls += 1
        return int(self.calls <= 2)


class OwnChannel:
    def __init__(self, agent):
        self.channel = int(agent == "a")

    def act(self, observation):
        return self.channel


class TwoRadios:
    """Two alike radios get 0.5 each when they pick different channels. A fair coin is the best."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return dict.fromkeys("ab", BLANK), {}

    def step(self, actions):
        self.steps += 1
        rewards = dict.fromkeys("ab", 0.5 * float(actions["a"] != actions["b"]))
        ends = {"__all__": self.steps == 20}, {"__all__": False}
        return dict.fromkeys("ab", BLANK), rewards, *ends, {}


class Reach(Env):
    """Flags in every step's info. Episodes take turns: 2 steps and a failure, or 20 and success."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)
    steps, is_long = 0, False

    def reset(self, *, seed=None, options=None):
        self.steps, self.is_long = 0, not self.is_long
        return BLANK, {}

    def step(self, action):
        self.steps += 1
        done = self.steps == (20 if self.is_long else 2)
        won = done and self.is_long
        info = {"is_success": np.float32(won), "won": won, "count": int(won), "long": self.is_long}
        return BLANK, float(won), done, False, info


class Radar(Env):
    """A target is at 2 or 8, and saying which pays 1. `reach` only changes the declared bounds."""

    action_space = Discrete(2)

    def __init__(self, reach=10):
        self.observation_space = Box(0, reach, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.far = self.np_random.integers(2)
        return np.array([2 + 6 * self.far], np.float32), {}

    def step(self, action):
        return BLANK, float(action == self.far), True, False, {}


class Throttle(Env):
    """It pays the action."""

    observation_space = Box(0, 1, (1,))

    def __init__(self, most=10):
        self.action_space = Box(0, most, (1,))

    def reset(self, *, seed=None, options=None):
        return BLANK, {}

    def step(self, action):
        return BLANK, float(action[0]), True, False, {}


def full_throttle(observation):
    return [100]


class Days(Env):
    """Each episode is the next of ten recorded days, and day n pays n. The mean is 4.5."""

    observation_space, action_space = Box(0, 9, (1,)), Discrete(2)

    def __init__(self, noise=0.0, moves_on="reset"):
        self.day, self.moves_on = -1 if moves_on == "reset" else 0, moves_on

    def reset(self, *, seed=None, options=None):
        self.day = (self.day + (self.moves_on == "reset")) % 10
        return np.array([self.day], np.float32), {}

    def step(self, action):
        paid, self.day = self.day, self.day + (self.moves_on == "step")
        return BLANK, float(paid), True, False, {}


class Game:
    """One simultaneous move each. The first player gets `pays[its move][the other's]`."""

    observation_space, action_space, possible_agents = Box(0, 1, (1,)), Discrete(3), ("a", "b")

    def __init__(self, pays=((0, -1, 2), (1, 0, -1), (-2, 1, 0))):
        self.pays = pays

    def reset(self, *, seed=None, options=None):
        return dict.fromkeys("ab", BLANK), {}

    def step(self, actions):
        won = float(self.pays[actions["a"]][actions["b"]])
        return {}, {"a": won, "b": -won}, {"__all__": True}, {"__all__": False}, {}


def hanging(observation):
    time.sleep(600 if is_final() else 0)
    return 0
