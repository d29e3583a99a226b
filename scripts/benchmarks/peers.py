"""Trains a workload with another library's PPO, and logs a line of JSON for each iteration.

Usage: peers.py rl-games|sample-factory WORKLOAD.json, in .venv-peers. compare.py starts it.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
import torch
from contenders import report
from seats import Copies


class Repeated(gymnasium.Space):
    def __init__(self, child_space: gymnasium.Space, max_len: int) -> None:
        super().__init__()
        self.child_space, self.max_len = child_space, max_len


# This environment can import neither Ray nor harness, and the workloads need little of them.
sys.modules["ray.rllib.env.multi_agent_env"] = SimpleNamespace(MultiAgentEnv=object)
sys.modules["harness.envs"] = SimpleNamespace(Repeated=Repeated)

WORKLOAD = json.loads(Path(sys.argv[2]).read_text())
MODEL, TRAINING, WORKERS = WORKLOAD["model"], WORKLOAD["training"], WORKLOAD["workers"]
ENVS = WORKLOAD["resources"]["envs_per_runner"]
HORIZON, SEQUENCE = TRAINING["train_batch_size"] // (ENVS * (WORKERS or 1)), 20
HAS_GPU = WORKLOAD["resources"]["gpu"] != "none"
COMPILES = TRAINING["minibatch_size"] <= 128
THREADS = 1 if COMPILES else len(os.sched_getaffinity(0))
"""With small minibatches, rl-games is fastest compiled and on one thread, and otherwise not."""


def with_rl_games(folder: str) -> None:
    from rl_games.common import env_configurations, vecenv
    from rl_games.torch_runner import Runner

    copies = Copies(WORKLOAD["env"], ENVS)

    class Vector(vecenv.IVecEnv):
        """It logs, as it sees each iteration begin."""

        steps, paid = 0, 0.0

        def reset(self) -> np.ndarray:
            return copies.reset()[0]

        def step(self, actions: np.ndarray) -> tuple[Any, ...]:
            if self.steps % HORIZON == 0:
                torch.set_num_threads(THREADS)  # The library sets its own.
                report(
                    self.steps * copies.num_agents, self.paid / HORIZON * copies.rows_per_episode
                )
                self.paid = 0.0
            rows, rewards, ended, *_ = copies.step(actions)
            self.steps, self.paid = self.steps + 1, self.paid + float(rewards.mean())
            return rows, rewards, ended, {}

        def get_number_of_agents(self) -> int:
            return copies.seats

        def get_env_info(self) -> dict[str, Any]:
            spaces = {key: getattr(copies, key) for key in ("observation_space", "action_space")}
            return spaces | {"agents": copies.seats}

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


def make_copies(_: str, cfg: Any, env_config: Any, render_mode: None = None) -> Copies:
    """All the copies that a worker of Sample Factory steps at once, as one environment."""
    seed = env_config.env_id if env_config else 0
    copies = Copies(WORKLOAD["env"], ENVS, seed)
    if isinstance(copies.action_space, gymnasium.spaces.MultiDiscrete):  # It knows only Tuple.
        parts = map(gymnasium.spaces.Discrete, copies.action_space.nvec)
        copies.action_space = gymnasium.spaces.Tuple(parts)
    return copies


def with_sample_factory(folder: str) -> None:
    from sample_factory.algo.utils.misc import LEARNER_ENV_STEPS
    from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
    from sample_factory.envs.env_utils import register_env
    from sample_factory.train import make_runner

    register_env("workload", make_copies)
    is_recurrent, size = bool(MODEL.get("rnn")), TRAINING["minibatch_size"]
    one = Copies(WORKLOAD["env"], 1)
    options = {
        "env": "workload",
        "train_dir": folder,
        "device": "gpu" if HAS_GPU else "cpu",
        "serial_mode": not WORKERS,
        "async_rl": bool(WORKERS),
        # Without it, Python handles each agent's row by itself.
        "batched_sampling": True,
        "num_workers": WORKERS or 1,
        # On two cores, a second split gains nothing on slow_sim and loses a tenth on relay.
        **dict.fromkeys(("num_envs_per_worker", "worker_num_splits"), 1),
        "set_workers_cpu_affinity": bool(WORKERS),
        "decorrelate_envs_on_one_worker": False,
        **dict.fromkeys(("normalize_input", "normalize_returns"), False),
        "use_rnn": is_recurrent,
        "rnn_type": "lstm",
        "rnn_size": MODEL.get("lstm_cell_size", 1),
        "recurrence": SEQUENCE if is_recurrent else 1,
        "nonlinearity": "tanh",
        "actor_critic_share_weights": bool(MODEL.get("vf_share_layers")),
        "rollout": HORIZON,
        "batch_size": size,
        "num_epochs": TRAINING["num_epochs"],
        "num_batches_per_epoch": TRAINING["train_batch_size"] * one.seats // size,
        "learning_rate": TRAINING["lr"],
        "gamma": TRAINING["gamma"],
        "gae_lambda": TRAINING.get("lambda", 0.95),
        "ppo_clip_ratio": TRAINING.get("clip_param", 0.3),
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    flags += ["--encoder_mlp_layers", *map(str, MODEL["fcnet_hiddens"])]
    _, runner = make_runner(parse_full_cfg(parse_sf_args(flags)[0], flags))

    def on_trained(_: Any, message: dict[str, Any], policy: int) -> None:
        if not WORKERS:
            torch.set_num_threads(THREADS)  # The library sets its own.
        returns = runner.policy_avg_stats.get("reward", [[]])[policy]
        # An agent that leaves ends its seat's episode, so take the reward of a step.
        lengths = runner.policy_avg_stats.get("len", [[]])[policy]
        mean = float(sum(returns) / sum(lengths)) * one.rows_per_episode if returns else None
        report(message[LEARNER_ENV_STEPS], mean)

    # Its register_policy_msg_handler would replace this list with the function.
    runner.policy_msg_handlers[LEARNER_ENV_STEPS].append(on_trained)
    runner.init()
    runner.run()
    # It returns only after a failure, and Python would then wait for the workers for ever.
    for worker in multiprocessing.active_children():
        worker.kill()


if __name__ == "__main__":
    trainers = {"rl-games": with_rl_games, "sample-factory": with_sample_factory}
    trainers[sys.argv[1]](str(Path(sys.argv[2]).with_name("run")))
