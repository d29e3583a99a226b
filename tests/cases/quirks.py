"""Environments with the habits that public bug reports show. Each says what is right."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from pettingzoo import ParallelEnv

OVER, GOES_ON = {"__all__": True}, {"__all__": False}


class Chase(ParallelEnv):
    """Flags its agents done and leaves `agents` as it is. Episodes have 5 steps."""

    possible_agents = ["prisoner", "guard"]

    def __init__(self, prisoner_leaves=5):
        self.ends = {"prisoner": prisoner_leaves, "guard": 5}

    def observation_space(self, agent):
        return Discrete(2)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.t += 1
        done = {agent: self.t >= self.ends[agent] for agent in actions}
        return dict.fromkeys(actions, 0), dict.fromkeys(actions, 1.0), {}, done, {}


class NeverOver:
    """Its agent is done after one step, and the episode goes on."""

    observation_space = action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        return {"a": 0}, {}

    def step(self, actions):
        return {"a": 0}, {}, GOES_ON | {"a": True}, GOES_ON, {}


class Orders:
    """Declares no spaces. The return is 2."""

    def reset(self, *, seed=None, options=None):
        return {"boss": 0}, {}

    def step(self, actions):
        if "boss" in actions:
            return {"worker_1": actions["boss"]}, {}, GOES_ON, GOES_ON, {}
        return {}, {"boss": 1.0, "worker_1": 1.0}, OVER, GOES_ON, {}


class District:
    """Each building has its own bounds, and is paid for an action within them."""

    def __init__(self, has_shop=True):
        self.observation_spaces = {"house": Box(0, 1, (1,)), "shop": Box(0, 4, (1,))}
        self.action_spaces = {"house": Box(-0.8, 0.8, (1,)), "shop": Box(2, 3, (1,))}
        if not has_shop:
            del self.observation_spaces["shop"], self.action_spaces["shop"]

    def reset(self, *, seed=None, options=None):
        return dict.fromkeys(self.action_spaces, np.ones(1, np.float32)), {}

    def step(self, actions):
        pay = {name: float(each in self.action_spaces[name]) for name, each in actions.items()}
        return {}, pay, OVER, GOES_ON, {"house": {"heating": actions["house"]}}


class Env:
    """Multi-agent, despite its name. The return is 2."""

    observation_space = action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        return {"a": 0, "b": 0}, {}

    def step(self, actions):
        return {}, {"a": 1.0, "b": 1.0}, OVER, GOES_ON, {}


def wrapped_old_gym():
    import gym as old_gym

    class Old(old_gym.Env):
        observation_space = action_space = old_gym.spaces.Discrete(2)

        def reset(self):
            return 0

        def step(self, action):
            return 0, 2.0, True, {}

    return old_gym.Wrapper(old_gym.Wrapper(Old()))


class Scaled(gym.RewardWrapper):
    def __init__(self, env, by=1.0, plus=0.0):
        super().__init__(env)
        self.by, self.plus = by, plus

    def reward(self, reward):
        return self.by * reward + self.plus


def as_vector(env):
    return gym.vector.SyncVectorEnv([lambda: env])


class Late:
    """An agent with a mask joins at that step. Only its action 0 is legal."""

    possible_agents = ["a_0", "b_0"]
    action_space = Discrete(3)

    def __init__(self, joins=40, in_info=False, mask=(1, 0, 0)):
        self.joins, self.in_info, self.mask = joins, in_info, np.array(mask)
        fields = {"x": Box(-1, 1, (1,))} | ({} if in_info else {"action_mask": MultiBinary(3)})
        self.observation_spaces = {"a_0": Box(-1, 1, (1,)), "b_0": Dict(fields)}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"a_0": np.zeros(1)}, {}

    def step(self, actions):
        self.t += 1
        seen, info = {"a_0": np.zeros(1)}, {}
        if self.t >= self.joins:
            seen["b_0"] = {"x": np.zeros(1)}
            (info if self.in_info else seen["b_0"])["action_mask"] = self.mask
        if "b_0" in actions:
            info["illegal"] = int(actions["b_0"] != 0)
        return seen, {}, {"__all__": self.t >= self.joins + 60}, GOES_ON, {"b_0": info}


class Cards(gym.Env):
    """Has its mask in three places, none of them the usual one, and refuses an illegal move."""

    observation_space = Dict(avail_actions=MultiBinary(4), player=Dict(action_mask=MultiBinary(4)))
    action_space = Discrete(4)

    def __init__(self, is_strict=True):
        self.is_strict = is_strict

    def reset(self, *, seed=None, options=None):
        legal = np.array([0, 0, 1, 0], np.int8)
        seen = {"avail_actions": legal, "player": {"action_mask": legal}}
        return seen, {"rules": {"legal": legal.tolist()}}

    def step(self, action):
        assert action == 2 or not self.is_strict
        return self.reset()[0], float(action == 2), True, False, {}


class Repeat(gym.Env):
    """Pays for repeating a 0 or 1 that has a loose upper bound."""

    action_space = Discrete(2)

    def __init__(self, high=1e8, ends=True):
        self.observation_space, self.ends = Box(0, high, (1,)), ends

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = self.np_random.integers(2)
        return np.array([self.bit], np.float32), {}

    def step(self, action):
        return np.float32([self.bit]), float(action == self.bit), self.ends, False, {}


SIMULATOR = {"clock": 0, "open": 0}


class Junction(gym.Env):
    """A process has one such simulator. Episodes have 20 steps."""

    observation_space = action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        SIMULATOR["clock"] = 0
        return 0, {}

    def step(self, action):
        SIMULATOR["clock"] += 1
        return 0, 1.0, False, SIMULATOR["clock"] >= 20, {}


class NoisyJunction(gym.Env):
    """Shows the shared clock beside unseeded noise, and its episodes outlast the check."""

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        SIMULATOR["clock"] = 0
        return np.zeros(2), {}

    def step(self, action):
        SIMULATOR["clock"] += 1
        noise = np.random.default_rng().random()
        return np.array([SIMULATOR["clock"], noise]), noise, False, False, {}


class Licensed(Junction):
    def __init__(self):
        if SIMULATOR["open"]:
            raise RuntimeError("a simulation is already loaded")
        SIMULATOR["open"] += 1

    def close(self):
        SIMULATOR["open"] -= 1


class Dice(gym.Env):
    """Its copies are independent, but share a global generator or ignore the seed."""

    observation_space = Box(0, 1, (1,))
    action_space = Discrete(2)

    def __init__(self, is_global=True):
        self.rng = np.random if is_global else np.random.default_rng()

    def reset(self, *, seed=None, options=None):
        return self.rng.random(1), {}

    def step(self, action):
        return self.rng.random(1), self.rng.random(), self.rng.random() < 0.2, False, {}


PORTS = set()


class Listening(gym.Env):
    """Takes a port that it makes from its indices."""

    observation_space = action_space = Discrete(2)

    def __init__(self, config):
        self.port = 4 * config.worker_index + config.vector_index
        assert self.port not in PORTS, "address already in use"
        PORTS.add(self.port)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, True, False, {}

    def close(self):
        PORTS.discard(self.port)


class Blink(gym.Env):
    """Shows a cue, then a blank, and pays for the cue: two frames are needed."""

    observation_space = Dict(cue=Discrete(3), clock=Box(0, 2, (1,)))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = self.np_random.integers(2), 0
        return {"cue": self.cue, "clock": np.zeros(1)}, {}

    def step(self, action):
        self.t += 1
        reward = float(self.t == 2 and action == self.cue)
        return {"cue": 2, "clock": np.full(1, self.t)}, reward, self.t == 2, False, {}


class Doors(gym.Env):
    """As in RLlib's example of masking. The return is 1 unless an illegal action is taken."""

    observation_space = Dict(action_mask=Box(0, 1, (3,)), observations=Box(-1, 1, (2,)))
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        return {"action_mask": np.float32([1, 0, 1]), "observations": np.zeros(2, np.float32)}, {}

    def step(self, action):
        return self.reset()[0], float(action != 1), True, False, {}


class Shelf(gym.Env):
    """Always shows the same, and reports the action, whose continuous part comes first."""

    observation_space = Dict(
        item=Box(0, 9, (1,), np.int64), kind=Discrete(3, start=1), weight=Box(0, 100, (1,))
    )
    action_space = Tuple([Box(0, 10, (1,)), Discrete(3)])

    def reset(self, *, seed=None, options=None):
        return {"item": np.array([7]), "kind": 2, "weight": np.float32([25])}, {}

    def step(self, action):
        return self.reset()[0], 1.0, True, False, {"dial": action[0], "pick": action[1]}
