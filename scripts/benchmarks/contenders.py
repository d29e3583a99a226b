"""Trains one workload with one trainer, and prints a line of JSON after each iteration.

Usage: contenders.py harness|rllib|sb3 WORKLOAD.json. Start it through timing.py, which keeps stock
Ray off the network. Only `harness` imports our trainer; the others are plain scripts.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any


def report(trained: float, return_mean: float | None, **more: float) -> None:
    line = {"time": time.time(), "trained": trained, "return": return_mean, **more}
    with open(os.environ["BENCHMARK_LOG"], "a") as log:
        print(json.dumps(line), file=log)


def gpu_count(workload: dict[str, Any]) -> int:
    return int(workload["resources"]["gpu"] != "none")


def with_harness(path: Path, workload: dict[str, Any]) -> None:
    """The harness of this environment reads the file and the overrides, whatever its version."""
    from harness import config
    from harness.config.settings import Evaluation
    from harness.training import run

    class Reporter(run.RunListener):
        def on_trial_update(self, trial: Any, progress: float, result: Any) -> None:
            if result:
                more = {"steps": trial.env_steps, "runners": dict(result).get("live_runners", 0)}
                report(trial.agent_steps_trained, trial.return_mean, **more)

    overrides = workload["overrides"]
    if "final_episodes" in Evaluation.model_fields:
        overrides = ["evaluation.final_episodes=0", *overrides]
    run.train(config.load(workload["file"], overrides), path.with_name("run"), Reporter())


def make_env(env: dict[str, Any]) -> Any:
    if "Swarm" in env["source"]:
        from swarm import Swarm

        return Swarm(env["args"])
    if "CartPole" in env["source"]:
        from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole

        return MultiAgentCartPole(env["args"])

    from gymnasium.spaces import Dict
    from ray.rllib.env.multi_agent_env import MultiAgentEnv
    from ray.rllib.utils.spaces.repeated import Repeated

    from harness.envs import airnet

    inner: Any = airnet.make(**env["args"])
    outer, peers = MultiAgentEnv(), inner.observation_space["neighbours"]
    outer.observation_space = Dict(
        neighbours=Repeated(peers.child_space, peers.max_len), own=inner.observation_space["own"]
    )
    outer.action_space, outer.reset, outer.step = inner.action_space, inner.reset, inner.step
    return outer


def with_rllib(path: Path, workload: dict[str, Any]) -> None:
    if workload["framework"] == "tensorflow":
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
        import tensorflow  # noqa: F401
    import ray
    from ray.tune import register_env

    ray.init(include_dashboard=False, num_gpus=gpu_count(workload))
    register_env("workload", lambda _: make_env(workload["env"]))
    algorithm = rllib_config(workload).build_algo()
    while True:
        result = algorithm.train()
        runners = result.get("env_runners", {})
        if workload["framework"] == "tensorflow":
            trained = result["num_agent_steps_trained"]
        elif workload["algorithm"] == "APPO":
            learners = result.get("learners", {}).get("__all_modules__", {})
            trained = learners.get("num_module_steps_trained_lifetime", 0)
        else:
            # The learner's counter would count a row again in each epoch.
            trained = sum(runners["num_agent_steps_sampled_lifetime"].values())
        report(float(trained), float(runners.get("episode_return_mean", "nan")))


def rllib_config(workload: dict[str, Any]) -> Any:
    from ray.rllib.algorithms.appo import APPOConfig
    from ray.rllib.algorithms.ppo import PPOConfig

    is_appo, resources = workload["algorithm"] == "APPO", workload["resources"]
    config = (APPOConfig() if is_appo else PPOConfig()).environment("workload")
    config.debugging(seed=workload.get("seeds", [0])[0])
    config.training(**workload["training"])
    config.env_runners(
        num_env_runners=resources["env_runners"],
        num_envs_per_env_runner=resources["envs_per_runner"],
    )
    # Otherwise a minibatch may not have more rows than the batch has environment steps.
    config.experimental(_validate_config=False)
    if workload["policies"] == "per_agent":
        config.multi_agent(policies=["0", "1"], policy_mapping_fn=lambda id, *_, **__: str(id))
    else:
        config.multi_agent(policies=["ac", "bs"], policy_mapping_fn=lambda id, *_, **__: id[:2])
    model = {"vf_share_layers": False} | workload["model"]
    model["use_lstm"] = model.pop("rnn", None) == "lstm"
    if is_appo:
        config.reporting(min_time_s_per_iteration=1)
    if workload["framework"] == "tensorflow":
        config.api_stack(
            enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
        )
        config.resources(num_gpus=gpu_count(workload))
        return config.framework("tf2", eager_tracing=True).training(model=model)
    config.learners(num_gpus_per_learner=gpu_count(workload))
    if is_appo:
        # One pass over each batch, and the learner in the driver, as in the other contenders.
        config.training(circular_buffer_iterations_per_batch=1).learners(num_learners=0)
    return config.rl_module(model_config={"max_seq_len": 20} | model)


def with_sb3(path: Path, workload: dict[str, Any]) -> None:
    import numpy as np
    import torch
    from seats import Copies, Subprocesses
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.vec_env import VecEnv

    training, workers = workload["training"], workload["workers"]
    count, threads = workload["resources"]["envs_per_runner"], torch.get_num_threads()
    copies = Copies(workload["env"], count)
    envs = Subprocesses(workload["env"], count, workers) if workers else copies
    rows = copies.num_agents * (workers or 1)
    infos: list[dict[str, Any]] = [{}] * rows

    class Slots(VecEnv):
        def reset(self) -> Any:
            return envs.reset()[0]

        def step_async(self, actions: Any) -> None:
            self.actions = actions

        def step_wait(self) -> Any:
            return *envs.step(self.actions)[:3], infos

        def get_attr(self, *_: Any, **__: Any) -> list[None]:
            return [None] * self.num_envs

        close = set_attr = env_method = env_is_wrapped = get_attr

    class ActsOnOneThread(BaseCallback):
        """PyTorch's other threads would spin on the subprocesses' cores after each action."""

        def _on_rollout_start(self) -> None:
            torch.set_num_threads(1)

        def _on_rollout_end(self) -> None:
            torch.set_num_threads(threads)

        def _on_step(self) -> bool:
            return True

    model = PPO(
        "MlpPolicy",
        Slots(rows, copies.observation_space, copies.action_space),
        learning_rate=training["lr"],
        gamma=training["gamma"],
        gae_lambda=training.get("lambda", 0.95),
        n_steps=training["train_batch_size"] // (count * (workers or 1)),
        batch_size=training["minibatch_size"],
        n_epochs=training["num_epochs"],
        policy_kwargs={"net_arch": workload["model"]["fcnet_hiddens"]},
        device="cuda" if gpu_count(workload) else "cpu",
    )
    while True:
        model.learn(1, ActsOnOneThread() if workers else None, reset_num_timesteps=False)
        reward = float(np.mean(model.rollout_buffer.rewards))
        report(model.num_timesteps, reward * copies.rows_per_episode)


if __name__ == "__main__":
    file = Path(sys.argv[2])
    trainers = {"harness": with_harness, "rllib": with_rllib, "sb3": with_sb3}
    trainers[sys.argv[1]](file, json.loads(file.read_text()))
