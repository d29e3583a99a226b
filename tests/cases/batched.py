"""Batched environments, and pictures in several forms."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv


class Counter(gymnasium.Env):
    """World n counts its steps, earns n + 1 for each, and ends at n + 2: odd ones by truncation."""

    observation_space = Dict(count=Box(-np.inf, np.inf, (2,)), action_mask=Box(0, 1, (3,), np.int8))
    action_space = Discrete(3)

    def __init__(self, world=0):
        self.world = world

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        assert action != self.world % 3 and self.steps < self.world + 2
        self.steps += 1
        is_over, is_odd = self.steps == self.world + 2, bool(self.world % 2)
        info = {"last": self.world} if is_over else {"one": 1}
        return self.observe(), self.world + 1, is_over and not is_odd, is_over and is_odd, info

    def observe(self):
        mask = (np.arange(3) != self.world % 3).astype(np.int8)
        return {"count": np.array([self.world, self.steps], np.float32), "action_mask": mask}


def counters(mode, num_envs=4):
    makers = [lambda world=world: Counter(world) for world in range(num_envs)]
    return SyncVectorEnv(makers, copy=False, autoreset_mode=AutoresetMode[mode])


class Informant(gymnasium.Env):
    """Its masks are in the info, and forbid action 0 on all steps but the second, which has none.

    Only a reset has a `score` of 0, and only a first step a `rare` that is a number.
    """

    observation_space, action_space = Box(-9, 9, (1,)), Discrete(3)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), self.info()

    def step(self, action):
        assert action or self.steps == 1
        self.steps += 1
        return np.zeros(1, np.float32), 1.0, self.steps == self.length, False, self.info()

    def info(self):
        mask = {} if self.steps == 1 else {"action_mask": np.array([0, 1, 1], np.int8)}
        return mask | {"score": min(self.steps, 1), "rare": 2.0 if self.steps == 1 else np.nan}


def informants(mode, num_envs=4):
    makers = [lambda world=world: Informant(world + 3) for world in range(num_envs)]
    env = SyncVectorEnv(makers, autoreset_mode=AutoresetMode[mode])
    return gymnasium.wrappers.vector.RecordEpisodeStatistics(env) if mode == "NEXT_STEP" else env


class InPlace:
    """A reset clears the array in which a step has reported the win. Action 0 is forbidden."""

    observation_space, action_space = Tuple([Box(-9, 9, (1,))]), Tuple([Discrete(3)])

    def __init__(self, num_envs=4, masks_from=("reset", "reset_at")):
        self.metadata = {"render.modes": ["rgb_array"]}  # As vmas has it.
        self.num_envs, self.masks_from = num_envs, masks_from
        self.steps, self.won = np.zeros((2, num_envs))
        self.info = {"won": self.won, "action_mask": np.tile([0, 1, 1], (num_envs, 1))}

    def reset(self, seed=None):
        return self.reset_at(slice(None), "reset")

    def render(self, mode):
        return np.zeros((6, 8, 3), np.uint8) if mode == "rgb_array" else None

    def reset_at(self, index, caller="reset_at"):
        self.steps[index] = self.won[index] = 0
        observations = [self.steps[:, None]]
        return (observations, self.info) if caller in self.masks_from else observations

    def step(self, actions):
        assert actions[0][(self.steps > 0) | (len(self.masks_from) == 2)].all()
        self.steps += 1
        self.won[:] = ended = self.steps == np.arange(self.num_envs) + 2
        return [self.steps[:, None]], [self.steps * 0], ended, ended & False, self.info


class Tensors:
    """Two agents, as vmas gives them. Each earns 1 for the sign of its last number."""

    observation_space = Tuple([Box(-8, 8, (3,))] * 2)

    def __init__(self, num_envs=4, device="cpu", mode=None, continuous=False, fault=None):
        import torch

        self.num_envs, self.torch, self.mode, self.fault = num_envs, torch, mode, fault
        self.action_space = Tuple([Box(-3, 1, (1,)) if continuous else Discrete(2, start=-1)] * 2)
        self.worlds = torch.arange(num_envs, device=device)
        self.metadata = {"autoreset_mode": AutoresetMode[mode]} if mode else {}

    def reset(self, seed=None):
        if seed is not None:
            self.torch.manual_seed(seed)
        self.steps, self.is_over = 0 * self.worlds, self.worlds < 0
        self.signs = self.draw()
        return self.observe()

    def reset_at(self, index):
        self.steps[index] = 0
        return self.observe()

    def step(self, actions):
        pairs = zip(actions, self.signs, strict=True)
        rewards = [((each.reshape(-1) >= 0) == (sign > 0)).float() for each, sign in pairs]
        is_reset = self.is_over & (self.mode == "NEXT_STEP")
        self.steps, self.signs = (self.steps + 1) * ~is_reset, self.draw()
        self.is_over, is_odd = self.steps == self.worlds % 4 + 2, self.worlds % 2 == 1
        info = {"one": 1.0 * ~is_reset}
        if self.mode == "SAME_STEP":
            info |= {} if self.fault == "final" else {"final_obs": self.observe()}
            self.steps = self.steps * ~self.is_over
        if self.fault == "rewards":
            rewards = [each.sum() for each in rewards]
        return self.observe(), rewards, self.is_over & ~is_odd, self.is_over & is_odd, info

    def draw(self):
        return self.torch.rand(2, self.num_envs, device=self.worlds.device).round() * 2 - 1

    def observe(self):
        return [self.torch.stack([self.worlds % 4, self.steps, sign], 1) for sign in self.signs]


class Camera(gymnasium.Env):
    """Two pictures with numbers between them. From step `floats_from`, one is not of bytes."""

    observation_space = Dict(
        a=Box(0, 255, (3, 8, 9), np.uint8), b=Box(0, 5, (2,)), c=Box(0, 9, (9, 9), np.uint8)
    )
    action_space = Discrete(2)

    def __init__(self, floats_from=None):
        self.steps, self.floats_from = 0, floats_from

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        draw, is_float = self.np_random.integers, self.steps >= (self.floats_from or np.inf)
        second = draw(0, 9, (9, 9)) + (0.5 if is_float else 0)
        return {"a": draw(0, 256, (3, 8, 9), np.uint8), "b": draw(0, 5, 2), "c": second}, {}

    def step(self, action):
        self.steps += 1
        return self.reset()[0], float(action), self.steps % 7 == 0, self.steps % 5 == 0, {}
