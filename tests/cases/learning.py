"""Environments for the presets, the learning doctor, and Gymnasium's way of having many agents."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from tests.cases.tasks import Task


class Bit(Task):
    """Name the bit that is shown. Chance earns 2 x `pay`, and the best is twice that."""

    action_space = Discrete(2)

    def __init__(self, pay=1.0, bound=1.0, agents=4, length=1):
        self.pay, self.observation_space = pay, Box(0, bound, (1,))
        self.possible_agents, self.length = [f"a_{n}" for n in range(agents)], length

    def secret(self):
        return self.rng.integers(2, size=1)

    def reward(self, secret, action):
        return self.pay * (action == secret[0])


class Roles(Task):
    """All see the same, and each is paid for an action of its own. Without ids, 1 is the best."""

    observation_space = Box(-1, 1, (1,))
    action_space = Discrete(4)

    def observe(self, secret):
        return np.zeros(1)

    def step(self, actions):
        rewards = {a: float(actions[a] == self.possible_agents.index(a)) for a in actions}
        return self.observations(), rewards, {"__all__": True}, {}, {}


class Board(Task):
    """Say which plane of a 6 x 7 board has a piece on it. The best return is 4."""

    observation_space = Box(0, 1, (6, 7, 2), np.int8)
    action_space = Discrete(2)

    def observe(self, secret):
        board = np.zeros((6, 7, 2), np.int8)
        board[self.rng.integers(6), self.rng.integers(7), secret[0]] = 1
        return board

    def reward(self, secret, action):
        return action == secret[0]


class Alternate(gymnasium.Env):
    """Pays for changing between actions 0 and 1, and shows nothing. A greedy policy earns 0."""

    observation_space = Box(-1, 1, (1,))
    action_space = Discrete(8)

    def reset(self, *, seed=None, options=None):
        self.steps, self.last = 0, None
        return np.zeros(1), {}

    def step(self, action):
        reward, self.last = float({action, self.last} == {0, 1}), action
        self.steps += 1
        return np.zeros(1), reward, self.steps == 10, False, {}


class Tiring(Bit):
    """After so many episodes it pays the same whatever is done, as if the policy had forgotten."""

    episodes = 0

    def step(self, actions):
        self.episodes += 1
        observations, rewards, *others = super().step(actions)
        if self.episodes > 1500:
            rewards = {agent: float(self.rng.integers(2)) for agent in rewards}
        return observations, rewards, *others


class Cells(gymnasium.Env):
    """As mobile-env: Dicts by integer id, plain flags, and no observations at the end."""

    observation_space = action_space = Dict({0: Discrete(2), 1: Discrete(2)})

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return {0: 0, 1: 0}, {}

    def step(self, actions):
        self.steps += 1
        observations = {0: 0, 1: 0} if self.steps < 5 else {}
        return observations, {0: 1.0, 1: 1.0}, False, self.steps == 5, {"load": self.steps}


class Pair(gymnasium.Env):
    """Tuples by agent, a flag for each, and a mask for each. The first is done a step earlier."""

    observation_space = action_space = Tuple([Discrete(2), Discrete(3)])

    def __init__(self, is_one_agent=False):
        self.is_one_agent = is_one_agent

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return (0, 2), {"action_mask": [[0, 1], [0, 0, 1]]}

    def step(self, actions):
        self.steps += 1
        info = {"action_mask": [[0, 1], [0, 0, 1]]}
        if self.is_one_agent:
            return (0, 2), float(sum(actions)), self.steps == 2, False, info
        assert actions == (1, 2), "the mask forbids it"
        rewards = [actions[0] * (self.steps == 1), 10 * actions[1]]
        return (0, 2), rewards, [True, self.steps == 2], False, info


class Shifts:
    """`a` acts at each of four steps, and `b` only at the first. `late` may join at the second.

    At step n, `a` earns n and `b` 10 n. Each sees its own number plus the step's.
    """

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Discrete(2)

    def __init__(self, late_from_episode=None):
        self.late_from_episode, self.episodes = late_from_episode, 0

    def reset(self, *, seed=None, options=None):
        self.steps, self.episodes = 0, self.episodes + 1
        return {"b": [200.0], "a": [100.0]}, {}

    def step(self, actions):
        self.steps += 1
        observations = {"a": [100.0 + self.steps]}
        if self.steps == 1 and self.episodes >= (self.late_from_episode or np.inf):
            observations["late"] = [300.0]
        rewards = {"a": self.steps, "b": 10 * self.steps}
        return observations, rewards, {}, {"__all__": self.steps == 4}, {}


class Delay(Task):
    """The first action earns 1 at once, or else `late` with the last step. No other one counts."""

    observation_space, action_space = Box(0, 1, (3,)), Discrete(2)

    def __init__(self, agents=1, length=60, late=10, shows_choice=True, is_truncated=False):
        self.possible_agents, self.length = [f"a_{n}" for n in range(agents)], length
        self.late, self.shows_choice, self.is_truncated = late, shows_choice, is_truncated

    def secret(self):
        return {"waits": False}

    def observe(self, secret):
        shown = secret["waits"] and self.shows_choice
        return np.array([self.steps == 0, self.steps / self.length, shown], np.float32)

    def reward(self, secret, action):
        if self.steps == 1:
            secret["waits"] = bool(action)
            return not action
        return self.late * (secret["waits"] and self.steps == self.length)

    def step(self, actions):
        observations, rewards, ended, *_ = super().step(actions)
        return observations, rewards, *(({}, ended) if self.is_truncated else (ended, {})), {}


class Drift(Bit):
    """The right bit pays at once, on top of a wage that drifts whatever the agents do."""

    def __init__(self, agents=16):
        super().__init__(agents=agents, length=100)
        self.observation_space = Box(-np.inf, np.inf, (2,))

    def secret(self):
        return np.array([self.rng.integers(2), self.rng.normal()], np.float32)

    def observe(self, secret):
        return secret.copy()

    def reward(self, secret, action):
        reward = 0.3 * (action == secret[0]) + secret[1]
        secret[:] = self.rng.integers(2), 0.98 * secret[1] + 0.2 * self.rng.normal()
        return reward


class Lock(Bit):
    """Each step costs 1, until the right bit has been named `code` times in a row."""

    def __init__(self, code=30):
        super().__init__(agents=1, length=40)
        self.code = code

    def step(self, actions):
        observations, rewards, ended, *others = super().step(actions)
        self.streak = (self.streak * (self.steps > 1) + 1) * (rewards["a_0"] > 0)
        is_over = ended["__all__"] or self.streak == self.code
        return observations, {"a_0": -1.0}, {"__all__": is_over}, *others

    streak = 0


class Glimpse(Task):
    """Name a bit while it is shown, and for a higher reward once more when it is not."""

    observation_space, action_space = Box(0, 1, (2,)), Discrete(2)
    possible_agents, length = ("a_0",), 2

    def observe(self, secret):
        return np.array([1, 0], np.float32) if self.steps else np.array([0, secret[0]], np.float32)

    def reward(self, secret, action):
        return (action == secret[0]) * (2 if self.steps == 1 else 3)


class Misled(Bit):
    """The reward is for the right bit, and the user's score counts the wrong ones."""

    def step(self, actions):
        observations, rewards, ended, *_ = super().step(actions)
        infos = {agent: {"wrong": 1 - reward} for agent, reward in rewards.items()}
        return observations, rewards, ended, {}, infos
