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
        info = {"one": self.steps * 0 + 1}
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
