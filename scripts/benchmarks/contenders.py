"""Trains one workload with one trainer, and prints a line of JSON after each iteration.

Usage: contenders.py harness|rllib|sb3 WORKLOAD.json. Start it through compare.py, which keeps stock
Ray off the network. Only `harness` imports our trainer; the others are plain scripts.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any


def report(trained: float, return_mean: float | None) -> None:
    line = {"time": time.time(), "trained": trained, "return": return_mean}
    with open(os.environ["BENCHMARK_LOG"], "a") as log:
        print(json.dumps(line), file=log)


def gpu_count(workload: dict[str, Any]) -> int:
    return int(workload["resources"]["gpu"] != "none")


def with_harness(path: Path, workload: dict[str, Any]) -> None:
    from harness import config
    from harness.events import RunListener
    from harness.training import run

    class Reporter(RunListener):
        def on_trial_update(self, trial: Any, progress: float, result: Any) -> None:
            if result:
                report(trial.agent_steps_trained, trial.return_mean)

    with tempfile.TemporaryDirectory() as folder:
        run.train(config.load(path, ["evaluation.final_episodes=0"]), Path(folder), Reporter())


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
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import VecEnv

    envs = [make_env(workload["env"]) for _ in range(workload["resources"]["envs_per_runner"])]
    agents, training = envs[0].possible_agents, workload["training"]

    class Slots(VecEnv):
        def reset(self) -> Any:
            return np.array([row for env in envs for row in env.reset()[0].values()])

        def step_async(self, actions: Any) -> None:
            self.actions = actions.reshape(len(envs), -1)

        def step_wait(self) -> Any:
            rows, rewards, dones = [], [], []
            for env, actions in zip(envs, self.actions, strict=True):
                seen, paid, over, _, _ = env.step(dict(zip(agents, actions, strict=True)))
                rows += (env.reset()[0] if over["__all__"] else seen).values()
                rewards += paid.values()
                dones += [over["__all__"]] * len(agents)
            return np.array(rows), np.array(rewards), np.array(dones), [{} for _ in dones]

        def get_attr(self, *_: Any, **__: Any) -> list[None]:
            return [None] * self.num_envs

        close = set_attr = env_method = env_is_wrapped = get_attr

    spaces = envs[0].observation_spaces[agents[0]], envs[0].action_spaces[agents[0]]
    model = PPO(
        "MlpPolicy",
        Slots(len(envs) * len(agents), *spaces),
        learning_rate=training["lr"],
        gamma=training["gamma"],
        n_steps=training["train_batch_size"] // len(envs),
        batch_size=training["minibatch_size"],
        n_epochs=training["num_epochs"],
        policy_kwargs={"net_arch": workload["model"]["fcnet_hiddens"]},
        device="cuda" if gpu_count(workload) else "cpu",
    )
    while True:
        model.learn(1, reset_num_timesteps=False)
        report(model.num_timesteps, None)


if __name__ == "__main__":
    file = Path(sys.argv[2])
    trainers = {"harness": with_harness, "rllib": with_rllib, "sb3": with_sb3}
    trainers[sys.argv[1]](file, json.loads(file.read_text()))
