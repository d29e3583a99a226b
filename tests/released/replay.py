"""The inputs that a stored policy is given, both when it is recorded and when it is tested."""

import runpy
from pathlib import Path

import numpy as np


def actions_of(policy):
    """Two episodes of each agent's actions, as flat lists."""
    env = runpy.run_path(str(Path(__file__).with_name("layers.py")))["Layers"]()
    taken = {agent: [] for agent in env.observation_spaces}
    for seed in (0, 1):
        observations, infos = env.reset(seed=seed)
        step = observations, {}, {}, {}, infos
        while actions := policy.act(*step[:4], _with_mask_twice(step[4])):
            for agent, action in actions.items():
                taken[agent] += [int(action["friend"]), *action["dial"].astype(float).round(4)]
            step = env.step(actions)
    return taken


def _with_mask_twice(infos):
    """Format 3's run has its mask under the second key."""
    return {a: info | {"rules": {"legal": info["action_mask"]}} for a, info in infos.items()}


def critic_inputs(size):
    """Three rows of zeros and ones, which are valid flags for a list too, and three states."""
    rng = np.random.default_rng(0)
    rows, states = rng.integers(2, size=(3, size)), rng.normal(size=(3, 2))
    return rows.astype(np.float32), states.astype(np.float32)
