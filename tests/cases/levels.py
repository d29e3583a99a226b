"""Environments whose return is their level."""

import copy

import gymnasium as gym
from gymnasium.spaces import Box, Discrete


class Levels(gym.Env):
    observation_space = action_space = Discrete(2)

    def __init__(self, level=1, length=1):
        self.level, self.length, self.episodes = level, length, 0

    def reset(self, *, seed=None, options=None):
        self.t, self.episodes = 0, self.episodes + 1
        return 0, {}

    def step(self, action):
        self.t += 1
        info = {"level": self.level, "stats": {"episodes": self.episodes}}
        return 0, self.level / self.length, self.t == self.length, False, info


class Settable(Levels):
    def set_task(self, level):
        self.level = level


class TakesADict(Levels):
    """Only set_task knows the level."""

    def __init__(self, length=1):
        super().__init__(0, length)

    def set_task(self, task):
        self.level = task["level"]


class Growing(Levels):
    def __init__(self, level=1):
        super().__init__(level)
        self.observation_space = Box(0, 1, (level,))

    def reset(self, *, seed=None, options=None):
        return self.observation_space.low, super().reset()[1]

    def step(self, action):
        return self.observation_space.low, *super().step(action)[1:]


class Relay:
    """Each runner hands over to the next, so that all known agents are done thrice an episode."""

    observation_space = action_space = Discrete(2)
    order = ("first", "second", "first", "last")

    def reset(self, *, seed=None, options=None):
        self.leg = 0
        return {"first": 0}, {"first": {"leg": 0}}

    def step(self, actions):
        (runner,) = actions
        self.leg += 1
        seen = dict.fromkeys(self.order[self.leg : self.leg + 1], 0)
        done = {runner: True, "__all__": not seen}
        return seen, {runner: 1.0}, done, {"__all__": False}, {runner: {"leg": self.leg}}


class Windy(Levels):
    """Its constructor takes the wind, and its set_task the level. The return is their sum."""

    def __init__(self, wind=0):
        super().__init__(wind)
        self.wind = wind

    def set_task(self, level):
        self.level = level + self.wind


class ReadsPart(Levels):
    """Its set_task reads the level, and leaves the bonus to the constructor."""

    def __init__(self, level=0, bonus=0):
        super().__init__()
        self.bonus = bonus

    def set_task(self, task):
        self.level = task["level"] + self.bonus


class TakesANumber(Levels):
    def set_task(self, task):
        self.level = task


class TaskSettable(TakesANumber):
    def get_task(self):
        return self.level


class HasAnotherTask(Levels):
    """Its task is a bonus, which no argument gives."""

    bonus = 0

    def get_task(self):
        return self.bonus

    def set_task(self, task):
        self.bonus = task

    def step(self, action):
        _, reward, *others = super().step(action)
        return 0, reward + self.bonus, *others


class CopiesItsTask(Levels):
    def set_task(self, task):
        self.level = copy.deepcopy(task)


class OnlyTold(TakesANumber):
    def __init__(self):
        super().__init__()


class ToldWithGetTask(OnlyTold, TaskSettable):
    pass


class TakesASpec(OnlyTold):
    def set_task(self, spec, verbose=False):
        self.level = dict(spec)["level"]


class KeepsTheDict(OnlyTold):
    def set_task(self, goal):
        self.goal = goal

    def step(self, action):
        self.level = self.goal["level"]
        return super().step(action)
