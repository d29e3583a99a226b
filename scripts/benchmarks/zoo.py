"""Times Stable-Baselines3's tuned PPO to a return, beside the runs that learning.py left in FOLDER.

Usage: zoo.py FOLDER [TASK...] [--seeds N], after `scripts/setup torch benchmark`. A run has one
thread, and stops at the first greedy evaluation that meets the mark. Evaluations are not timed.
Runs that FOLDER already has are not repeated.
"""

import argparse
import json
import math
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import torch
from learning import trial_of
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, sync_envs_normalization

STEPS, EVERY, EPISODES = 1_000_000, 100_000, 20
_RELU = {
    "log_std_init": -2,
    "ortho_init": False,
    "activation_fn": torch.nn.ReLU,
    "net_arch": [256, 256],
}


class Task(NamedTuple):
    """The values are from hyperparams/ppo.yml of RL Baselines3 Zoo (Raffin, 2020)."""

    env: str
    mark: float
    copies: int
    normalize: bool
    settings: dict[str, Any]


TASKS = {
    "lunar_lander": Task(
        *("LunarLander-v3", 200, 16, False),
        {"n_steps": 1024, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01},
    ),
    "hopper": Task(
        *("Hopper-v5", 2000, 1, True),
        {"n_steps": 512, "batch_size": 32, "n_epochs": 5, "gamma": 0.999, "gae_lambda": 0.99}
        | {"learning_rate": 9.80828e-5, "ent_coef": 0.00229519, "vf_coef": 0.835671}
        | {"max_grad_norm": 0.7, "policy_kwargs": _RELU},
    ),
    "walker": Task(
        *("Walker2d-v5", 2500, 1, True),
        {"n_steps": 512, "batch_size": 32, "n_epochs": 20, "gamma": 0.99, "clip_range": 0.1}
        | {"learning_rate": 5.05041e-5, "ent_coef": 0.000585045, "vf_coef": 0.871923}
        | {"max_grad_norm": 1},
    ),
}


class Outcome(NamedTuple):
    seconds: float
    steps: int
    score: float

    def __str__(self) -> str:
        return f"{self.score:,.0f} in {self.seconds:,.0f} s ({self.steps / 1e6:.1f}M)"


def theirs(task: Task, seed: int, file: Path) -> Outcome:
    if not file.exists():
        torch.set_num_threads(1)
        model = PPO("MlpPolicy", make(task, task.copies, seed), seed=seed, **task.settings)
        played, seconds, score = make(task, 1, 1000 + seed), 0.0, -math.inf
        while score < task.mark and model.num_timesteps < STEPS:
            started = time.monotonic()
            model.learn(EVERY - model.num_timesteps % EVERY, reset_num_timesteps=False)
            seconds += time.monotonic() - started
            if task.normalize:
                sync_envs_normalization(model.env, played)
                played.training = False
            score, _ = evaluate_policy(model, played, EPISODES)
        file.write_text(json.dumps([seconds, model.num_timesteps, float(score)]))
    return Outcome(*json.loads(file.read_text()))


def make(task: Task, copies: int, seed: int) -> VecEnv:
    # Given an id, it sets a render_mode, with which LunarLander also simulates its exhaust.
    envs = make_vec_env(partial(gymnasium.make, task.env), copies, seed)
    return VecNormalize(envs, gamma=task.settings["gamma"]) if task.normalize else envs


def ours(run: Path) -> Outcome:
    trial = trial_of(run)
    return Outcome(trial["seconds"], trial["env_steps"], trial["final"]["score"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    print("| Task | Return | Stable-Baselines3 | harness |\n" + "|---" * 4 + "|")
    for name in given.tasks:
        task, runs = TASKS[name], [given.folder / f"{name}-{seed}" for seed in range(given.seeds)]
        peer = [theirs(task, seed, run.with_suffix(".zoo")) for seed, run in enumerate(runs)]
        cells = ("; ".join(map(str, each)) for each in (peer, map(ours, runs)))
        print(f"| {name} | {task.mark:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
