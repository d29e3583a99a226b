"""Batched environments, and pictures in several forms."""

import copy

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv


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


class Maskable(Informant):
    def action_masks(self):
        return [False, False, True]

    def info(self):
        return {}


def informants(mode, num_envs=4, has_method=False):
    kind = Maskable if has_method else Informant
    makers = [lambda world=world: kind(world + 3) for world in range(num_envs)]
    env = SyncVectorEnv(makers, autoreset_mode=AutoresetMode[mode])
    return gymnasium.wrappers.vector.RecordEpisodeStatistics(env) if mode == "NEXT_STEP" else env


class Laps:
    """Worlds that end as Counter's do, in any convention. All of its arrays are reused in place.

    Only the action (world + step) % 3 is allowed. Step n pays 10 ** -n, or only the last pays 1.
    """

    def __init__(self, num_envs=4, mode="SAME_STEP", declared=None, **forms):
        self.single_observation_space = Box(-np.inf, np.inf, (2,))
        self.single_action_space = Discrete(3)
        self.num_envs, self.mode, self.forms = num_envs, mode, forms
        self.metadata = {"autoreset_mode": AutoresetMode[declared]} if declared else {}
        self.seen, self.masks = np.zeros((num_envs, 2), np.float32), np.zeros((num_envs, 3), bool)
        self.seen[:, 0] = np.arange(num_envs) % 4
        self.world, self.steps = self.seen.T
        self.rewards, self.ended = np.zeros(num_envs), np.zeros(num_envs, bool)
        if forms.get("masks") == "method":
            self.action_masks = self.allowed

    def allowed(self):
        self.masks[:] = np.arange(3) == (self.world + self.steps)[:, None] % 3
        return self.masks

    def state(self):
        return self.seen[:, [0, 1, 1]] + 100

    def reset(self, *, seed=None, options=None):
        self.steps[options["reset_mask"] if options else slice(None)] = self.ended[:] = 0
        return self.seen, self.info({})

    def step(self, actions):
        is_live = ~self.ended if self.mode == "NEXT_STEP" else np.ones(self.num_envs, bool)
        assert self.allowed()[np.arange(self.num_envs), actions].all()
        self.ended[:] = is_live & (self.steps == self.world + 1)
        self.rewards[:] = self.ended if self.forms.get("is_sparse") else is_live * 10.0**-self.steps
        self.steps[:] = (self.steps + 1) * is_live
        truncated = self.ended & (self.world % 2 == 1)
        fields, finals = {"won": self.ended * 1.0, "TimeLimit.truncated": truncated}, {}
        if self.mode == "SAME_STEP" and self.ended.any():
            finals[self.forms.get("final", "final_obs")] = self.seen * self.ended[:, None]
            if self.forms.get("final_state"):
                finals["final_state"] = self.state()
            self.restart()
        flags = (
            [self.ended] if self.forms.get("values") == 4 else [self.ended & ~truncated, truncated]
        )
        return self.seen, self.rewards, *flags, self.info(fields, finals)

    def restart(self):
        self.steps[self.ended] = 0

    def info(self, fields, finals=()):
        form, masks, finals = self.forms.get("infos"), self.forms.get("masks", "info"), dict(finals)
        if form == "final_info" and finals:
            last = [{k: v[n] for k, v in fields.items()} for n in range(self.num_envs)]
            fields = {"won": 0 * fields["won"], "final_info": np.where(self.ended, last, None)}
        if masks != "method":
            key = "avail_actions" if masks == "lists" else "action_mask"
            fields[key] = self.allowed().tolist() if masks == "lists" else self.allowed()
        if form == "list":
            return [
                {k: v[n] for k, v in (fields | finals if self.ended[n] else fields).items()}
                for n in range(self.num_envs)
            ]
        for name, rows in finals.items():
            if form == "ended rows":
                finals[name] = rows[self.ended]
            elif form in ("objects", "final_info"):
                finals[name] = np.where(self.ended, np.fromiter(rows, object), None)
        return fields | finals


class LapsVectorEnv(Laps, VectorEnv):
    pass


class LapsVecEnv:
    """Stable-Baselines3's API, in which a step's infos are from before its resets."""

    def __init__(self, **forms):
        self.laps, self.num_envs = Laps(**forms), 4
        self.observation_space = Dict(seen=self.laps.single_observation_space)
        self.action_space = self.laps.single_action_space
        self.laps.restart = lambda: None

    def reset(self):
        seen, self.reset_infos = self.laps.reset()
        return {"seen": seen}

    def step(self, actions):
        self.actions = actions
        return self.step_wait()

    def step_wait(self):
        seen, rewards, ended, infos = self.laps.step(self.actions)
        for world in np.flatnonzero(ended):
            infos[world]["terminal_observation"] = {"seen": infos[world]["terminal_observation"]}
        infos = copy.deepcopy(infos)
        self.laps.steps[ended] = 0
        self.reset_infos = self.laps.info({})
        return {"seen": seen}, rewards, ended, infos

    def env_method(self, name):
        return list(getattr(self.laps, name)())


class Ordered(gymnasium.Env):
    """Its flat mask is in the order of its action space, which is not that of the names."""

    observation_space, action_space = Discrete(2), Dict([("z", Discrete(3)), ("a", Discrete(2))])

    def reset(self, *, seed=None, options=None):
        return 0, {"action_mask": np.array([0, 0, 1, 1, 0], np.int8)}

    def step(self, action):
        assert action == {"z": 2, "a": 0}
        return 0, 1.0, True, False, {}


def ordered():
    return SyncVectorEnv([Ordered] * 3, autoreset_mode=AutoresetMode.SAME_STEP)


class Foggy(VectorEnv):
    """It gives no final observation, and only what it `shows` tells its mode."""

    single_observation_space, single_action_space = Box(0, 99, (1,)), Discrete(2)
    num_envs = 8

    def __init__(self, mode, declared=None, shows=None, cost=0):
        self.mode, self.shows, self.cost = mode, shows, cost
        self.metadata = {"autoreset_mode": AutoresetMode[declared]} if declared else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.ended = np.zeros(8), np.zeros(8, bool)
        return self.observe(), {}

    def step(self, actions):
        is_live = ~self.ended | (self.mode != "NEXT_STEP")
        self.steps = (self.steps + 1) * is_live
        is_due = (self.shows == "lengths") | (self.np_random.random(8) < 0.3)
        self.ended = is_due & (self.steps >= 3)
        if self.mode == "SAME_STEP":
            self.steps[self.ended] = 0
        rewards = (1 + self.np_random.random(8)) * is_live * (self.shows == "rewards") - self.cost
        return self.observe(), rewards, self.ended, np.zeros(8, bool), {}

    def observe(self):
        return self.steps[:, None] * (self.shows == "observations")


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
        self.worlds, self.observed = torch.arange(num_envs, device=device), 0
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
        seen = [self.torch.stack([self.worlds % 4, self.steps, sign], 1) for sign in self.signs]
        self.observed += 1
        if self.fault == "nan" and self.observed == 400:
            seen[1][2, 0] = np.nan
        return seen


class RichTensors(Tensors):
    """It draws no random numbers, and has masks for two steps in three, and perhaps a state."""

    def __init__(self, has_state=False, allows_nothing=False, **others):
        super().__init__(**others)
        self.options = None if others.get("continuous") else self.worlds[:3]
        if self.options is not None:
            self.action_space = Tuple([Discrete(3)] * 2)
        self.has_state, self.allows_nothing, self.calls = has_state, allows_nothing, 0

    def reset(self, seed=None):
        self.calls = 0
        return super().reset(), self.masks()

    def reset_at(self, index):
        return super().reset_at(index), self.masks()

    def step(self, actions):
        self.calls += 1
        last_state = self.torch.stack([self.worlds, self.steps + 1], 1)
        seen, _, *flags, info = super().step(actions)
        rewards = [each.reshape(-1) * (n + 1.0) + self.worlds for n, each in enumerate(actions)]
        return seen, rewards, *flags, info | self.masks() | {"final_state": last_state}

    def state(self):
        return self.torch.stack([self.worlds, self.steps], 1) if self.has_state else None

    def draw(self):
        return self.torch.stack([(self.worlds + self.calls * n) % 3 - 1.0 for n in (1, 2)])

    def masks(self):
        if self.options is None:
            return {}
        allowed = self.options != (self.worlds + self.calls)[:, None] % 3
        is_faulty = self.allows_nothing and self.calls > 400
        return {"action_mask": allowed & (not is_faulty), "_action_mask": self.steps % 3 != 2}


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
