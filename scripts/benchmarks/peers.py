"""Trains the swarm with another library's PPO, and logs a line of JSON for each iteration.

Usage: peers.py rl-games|sample-factory WORKLOAD.json, in .venv-peers. compare.py starts it.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
import torch
from contenders import report

# This environment has no Ray, and the swarm uses nothing of its base class.
sys.modules["ray.rllib.env.multi_agent_env"] = SimpleNamespace(MultiAgentEnv=object)

from swarm import CHOICES, FEATURES, Swarm  # noqa: E402

WORKLOAD = json.loads(Path(sys.argv[2]).read_text())
MODEL, TRAINING = WORKLOAD["model"], WORKLOAD["training"]
ENVS, AGENTS = WORKLOAD["resources"]["envs_per_runner"], WORKLOAD["env"]["args"]["agents"]
HORIZON, SEQUENCE = TRAINING["train_batch_size"] // ENVS, 20
HAS_GPU = WORKLOAD["resources"]["gpu"] != "none"
COMPILES = TRAINING["minibatch_size"] <= 128
THREADS = 1 if COMPILES else len(os.sched_getaffinity(0))
"""With small minibatches, rl-games is fastest compiled and on one thread, and otherwise not."""


class Swarms(gymnasium.Env):
    """All the copies' agents side by side. It logs, as it sees each iteration begin."""

    observation_space = gymnasium.spaces.Box(0, 1, (FEATURES,))
    action_space = gymnasium.spaces.Discrete(CHOICES)
    num_agents, is_multiagent = ENVS * AGENTS, True

    def __init__(self, *_: Any, **__: Any) -> None:
        self._copies = [Swarm(WORKLOAD["env"]["args"]) for _ in range(ENVS)]
        self._steps, self._paid = 0, 0.0

    def reset(self, **_: Any) -> tuple[np.ndarray, dict[str, Any]]:
        return np.array([row for each in self._copies for row in each.reset()[0].values()]), {}

    def step(self, actions: Any) -> tuple[Any, ...]:
        if self._steps % HORIZON == 0:
            torch.set_num_threads(THREADS)  # Both libraries set their own.
            report(self._steps * self.num_agents, self._paid / ENVS)
            self._paid = 0.0
        self._steps += 1
        rows, rewards, ends = [], [], []
        for copy, own in zip(self._copies, np.reshape(actions, (ENVS, -1)), strict=True):
            seen, paid, over, _, _ = copy.step(dict(zip(copy.agents, own, strict=True)))
            rows += (copy.reset()[0] if over["__all__"] else seen).values()
            rewards += paid.values()
            ends.append(over["__all__"])
        self._paid += sum(rewards)
        ended = np.repeat(ends, AGENTS)
        return np.array(rows), np.array(rewards, np.float32), ended, np.zeros_like(ended), {}


def with_rl_games(folder: str) -> None:
    from rl_games.common import env_configurations, vecenv
    from rl_games.torch_runner import Runner

    class Vector(vecenv.IVecEnv):
        swarms = Swarms()

        def reset(self) -> np.ndarray:
            return self.swarms.reset()[0]

        def step(self, actions: np.ndarray) -> tuple[Any, ...]:
            return *self.swarms.step(actions)[:3], {}

        def get_number_of_agents(self) -> int:
            return AGENTS

        def get_env_info(self) -> dict[str, Any]:
            spaces = {key: getattr(Swarms, key) for key in ("observation_space", "action_space")}
            return spaces | {"agents": AGENTS}

    vecenv.register("swarm", lambda *_, **__: Vector())
    env_configurations.register("swarm", {"vecenv_type": "swarm"})
    network = {
        "name": "actor_critic",
        "separate": not MODEL.get("vf_share_layers"),
        "space": {"discrete": None},
        "mlp": {
            "units": MODEL["fcnet_hiddens"],
            "activation": "tanh",
            "initializer": {"name": "default"},
        },
    }
    if MODEL.get("rnn"):
        network["rnn"] = {"name": "lstm", "units": MODEL["lstm_cell_size"], "layers": 1}
    config = {
        "name": "swarm",
        "env_name": "swarm",
        "train_dir": folder,
        "print_stats": False,
        **dict.fromkeys(("device", "device_name"), "cuda:0" if HAS_GPU else "cpu"),
        "num_actors": ENVS,
        "horizon_length": HORIZON,
        "seq_length": SEQUENCE,
        "minibatch_size": TRAINING["minibatch_size"],
        "mini_epochs": TRAINING["num_epochs"],
        "learning_rate": TRAINING["lr"],
        "lr_schedule": None,
        "gamma": TRAINING["gamma"],
        "tau": 1.0,
        "e_clip": 0.3,
        "critic_coef": 1,
        "entropy_coef": 0,
        "grad_norm": 1.0,
        **dict.fromkeys(("clip_value", "truncate_grads", "normalize_input"), False),
        "normalize_advantage": True,
        "reward_shaper": {"scale_value": 1},
        "mixed_precision": False,
        "torch_compile": COMPILES,
    }
    kinds = {"algo": {"name": "a2c_discrete"}, "model": {"name": "discrete_a2c"}}
    runner = Runner()
    runner.load({"params": kinds | {"network": network, "config": config}})
    runner.run({"train": True})


def with_sample_factory(folder: str) -> None:
    from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
    from sample_factory.envs.env_utils import register_env
    from sample_factory.train import run_rl

    register_env("swarm", Swarms)
    is_recurrent, size = bool(MODEL.get("rnn")), TRAINING["minibatch_size"]
    options = {
        "env": "swarm",
        "train_dir": folder,
        "device": "gpu" if HAS_GPU else "cpu",
        # On few cores, one process with one batch of all agents is its fastest way.
        "serial_mode": True,
        "async_rl": False,
        "batched_sampling": True,
        **dict.fromkeys(("num_workers", "num_envs_per_worker", "worker_num_splits"), 1),
        **dict.fromkeys(("normalize_input", "normalize_returns"), False),
        **dict.fromkeys(("set_workers_cpu_affinity", "decorrelate_envs_on_one_worker"), False),
        "use_rnn": is_recurrent,
        "rnn_type": "lstm",
        "rnn_size": MODEL.get("lstm_cell_size", 1),
        "recurrence": SEQUENCE if is_recurrent else 1,
        "nonlinearity": "tanh",
        "actor_critic_share_weights": bool(MODEL.get("vf_share_layers")),
        "rollout": HORIZON,
        "batch_size": size,
        "num_epochs": TRAINING["num_epochs"],
        "num_batches_per_epoch": HORIZON * ENVS * AGENTS // size,
        "learning_rate": TRAINING["lr"],
        "gamma": TRAINING["gamma"],
        "ppo_clip_ratio": 0.3,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    flags += ["--encoder_mlp_layers", *map(str, MODEL["fcnet_hiddens"])]
    run_rl(parse_full_cfg(parse_sf_args(flags)[0], flags))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"rl-games": with_rl_games, "sample-factory": with_sample_factory}[sys.argv[1]](scratch)
