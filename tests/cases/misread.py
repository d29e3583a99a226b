"""Environments that are easy to misread: by the size of their numbers, their masks or rewards."""

import random
from functools import lru_cache

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import AECEnv

from harness.envs import Repeated

ZERO = np.zeros(1, np.float32)


class Stronger(gymnasium.Env):
    """One step: say which of two readings is larger."""

    action_space = Discrete(2)

    def __init__(self, gain=1.0, offset=0.0, pay=1.0, high=None, in_list=False, base_pay=0):
        self.base_pay = base_pay
        box = Box(0, high or np.inf, (2,), np.float32)
        self.observation_space = Dict(links=Repeated(box, 3)) if in_list else box
        self.gain, self.offset, self.pay, self.in_list = gain, offset, pay, in_list

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pair = self.offset + self.gain * self.np_random.permutation([1.0, 9.0])
        return self.seen(), {}

    def seen(self):
        return {"links": [self.pair] * self.np_random.integers(1, 3)} if self.in_list else self.pair

    def step(self, action):
        is_right = bool(action == self.pair.argmax())
        return self.seen(), self.base_pay + self.pay * is_right, True, False, {"right": is_right}


class Aim(gymnasium.Env):
    """One step, which pays 1 for the action `best`, and 0 for twice that or for 0."""

    observation_space = Box(0, 1, (1,))

    def __init__(self, low, high, best, noise=0.0):
        self.action_space = Box(float(low), float(high), (1,), np.float64)
        self.best, self.noise = best, noise

    def reset(self, *, seed=None, options=None):
        return ZERO, {}

    def step(self, action):
        luck = self.noise * random.SystemRandom().random()
        return ZERO, 1 - abs(action[0] / self.best - 1) + luck, True, False, {}


class Forbidden(gymnasium.Env):
    """Ten steps. Action 2 would pay most, and is masked."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(3)

    def __init__(self, key="action_mask", mask=(1, 1, 0), steps="all"):
        self.key, self.mask, self.steps = key, np.array(mask), steps
        if steps == "none":
            self.action_mask = self.mask

    def info(self):
        has_mask = {"all": True, "later": self.now, "odd": self.now % 2}.get(self.steps)
        is_due = self.steps == "late" and self.episodes > 50
        return {self.key: self.mask} if has_mask or is_due else {}

    def reset(self, *, seed=None, options=None):
        self.now, self.episodes = 0, getattr(self, "episodes", 0) + 1
        return ZERO, self.info()

    def step(self, action):
        self.now += 1
        return ZERO, float(action), self.now == 10, False, self.info()


class HasHelper(Forbidden):
    def get_action_mask(self, state):
        return state > 0


class Worlds:
    """Batched, with its masks in an attribute."""

    single_observation_space, single_action_space, num_envs = Box(0, 1, (1,)), Discrete(3), 4
    metadata = {"autoreset_mode": "SameStep"}
    action_mask = np.tile([True, True, False], (4, 1))

    def reset(self, *, seed=None, options=None):
        return np.zeros((4, 1)), {}

    def step(self, actions):
        return np.zeros((4, 1)), 1.0 * actions, np.ones(4, bool), np.zeros(4, bool), {}


@lru_cache(maxsize=2)
def _square(number):
    return number**2


class Ledger(gymnasium.Env):
    """With `is_shared`, all copies add to one list, which pays only as a long episode ends."""

    observation_space, action_space, orders = Box(0, 1, (1,)), Discrete(2), []

    def __init__(self, is_shared):
        self.is_shared = is_shared

    def reset(self, *, seed=None, options=None):
        self.now, self.orders = 0, Ledger.orders if self.is_shared else []
        self.before = len(self.orders)
        return ZERO, {}

    def step(self, action):
        self.now += 1
        self.orders.append(_square(self.now))
        return (
            ZERO,
            float(self.now == 100) * (len(self.orders) - self.before),
            self.now == 100,
            False,
            {},
        )


def takes_the_masked_action(observation):
    return 2


def halved(env):
    return gymnasium.wrappers.TransformObservation(env, lambda seen: seen / 2, None)


def mirrored(env):
    return gymnasium.wrappers.TransformAction(env, lambda action: 1 - action, None)


class Scout:
    """The scout acts once. It is paid its action `delay` steps later, and in `more` after that."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)
    possible_agents = ("scout", "base")

    def __init__(self, delay=1, more=0, payee="scout", from_episode=0, leaves_at=0):
        self.leaves_at = leaves_at
        self.delay, self.more, self.payee, self.episodes = delay, more, payee, -from_episode

    def reset(self, *, seed=None, options=None):
        self.now, self.episodes = 0, self.episodes + 1
        return dict.fromkeys(self.possible_agents, ZERO), {}

    def step(self, actions):
        self.pay = float(actions["scout"]) if "scout" in actions else self.pay
        is_paid = self.now >= self.delay and self.episodes > 0
        ends = {"scout": self.now == self.leaves_at, "__all__": self.now == self.delay + self.more}
        self.now += 1
        return {"base": ZERO}, {self.payee: self.pay} if is_paid else {}, ends, {}, {}


class OldScout(Scout):
    """With Ray 1.x's API. The base runs out of time, and the infos have a mask for no agent."""

    def step(self, actions):
        observations, rewards, ends, _, _ = super().step(actions)
        infos = {"base": {"TimeLimit.truncated": True}, "action_mask": {"base": [1, 0]}}
        return observations, rewards, ends, infos


class Tag:
    """One step. The runner gets 1 for hiding, and else -1. Each chaser gets the opposite."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, chasers=2):
        self.possible_agents = ["runner", *(f"chaser_{n}" for n in range(chasers))]

    def reset(self, *, seed=None, options=None):
        return dict.fromkeys(self.possible_agents, ZERO), {}

    def step(self, actions):
        won = 2.0 * actions["runner"] - 1
        return {}, dict.fromkeys(actions, -won) | {"runner": won}, {"__all__": True}, {}, {}


class Careless(AECEnv):
    """Four moves, each paying its maker 1. It never clears a sum, and may forget to `add`."""

    metadata, possible_agents = {"name": "careless"}, ("p0", "p1")

    def __init__(self, forgets):
        self.forgets = forgets

    def observation_space(self, agent):
        return Box(0, 1, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def observe(self, agent):
        return ZERO

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = list(self.possible_agents), "p0", 0
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        self.moves += 1
        self.rewards = {agent: int(agent == mover) for agent in self.agents}
        if self.forgets != "add":
            self._accumulate_rewards()
        self.terminations = dict.fromkeys(self.agents, self.moves == 4)
        self.agent_selection = self.agents[self.moves % 2]


class DaysInModule(gymnasium.Env):
    """Each episode pays the number of those before it in the whole process."""

    observation_space, action_space, today = Box(0, 1, (1,)), Discrete(2), [0]

    def reset(self, *, seed=None, options=None):
        self.today[0] += 1
        return ZERO, {}

    def step(self, action):
        return ZERO, float(self.today[0]), True, False, {}
