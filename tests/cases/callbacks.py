from ray.rllib.callbacks.callbacks import RLlibCallback


class PerIteration(RLlibCallback):
    def on_train_result(self, *, algorithm, result, **kwargs):
        result["doubled"] = 2 * result["env_steps"]


class PerEpisode(RLlibCallback):
    def on_episode_end(self, *, episode, metrics_logger=None, **kwargs):
        if metrics_logger is None:
            episode.custom_metrics["answer"] = 42
        else:
            metrics_logger.log_value("answer", 42, reduce="mean")


class NeverCalled(RLlibCallback):
    def on_learn_on_batch(self, **kwargs):
        pass


class DoubleRewards(RLlibCallback):
    def on_postprocess_trajectory(self, *, postprocessed_batch, **kwargs):
        postprocessed_batch["rewards"] *= 2


class OwnAdvantages(RLlibCallback):
    def on_postprocess_trajectory(self, *, policy_id, policies, postprocessed_batch, **kwargs):
        from ray.rllib.evaluation.postprocessing import compute_advantages

        compute_advantages(postprocessed_batch, 100.0, policies[policy_id].config["gamma"])


class ZeroWeights(RLlibCallback):
    def on_train_result(self, *, algorithm, **kwargs):
        if algorithm.config.framework_str == "torch":
            weights = algorithm.get_weights()
            zeros = {name: {key: 0 * v for key, v in w.items()} for name, w in weights.items()}
            algorithm.learner_group.set_weights(zeros)
        else:
            policy = algorithm.get_policy("shared")
            policy.set_weights([0 * each for each in policy.get_weights()])


class CopiesState(RLlibCallback):
    """Does with a Policy what self-play scripts do."""

    def on_train_result(self, *, algorithm, result, **kwargs):
        policy = algorithm.get_policy("shared")
        state = policy.get_state()
        policy.set_state(state | {"weights": [each + 1 for each in state["weights"]]})
        result["seen"] = {
            "optimizer steps": int(state["_optimizer_variables"][0]),
            "kl_coeff": float(policy.kl_coeff),
            "entropy_coeff": float(policy.entropy_coeff),
            "tau": policy.config["tau"],
            "target": float(policy.target_model.variables()[-1][0]),
        }


def remake(runner):
    runner.config.environment(env_config={"level": 5})
    runner.make_env()


class Remake(RLlibCallback):
    def on_train_result(self, *, algorithm, **kwargs):
        algorithm.env_runner_group.foreach_env_runner(remake)


class SetTask(RLlibCallback):
    def on_train_result(self, *, algorithm, **kwargs):
        algorithm.env_runner_group.foreach_env(lambda env: env.set_task(5))


def set_levels(runner):
    if runner.config.framework_str == "torch":
        envs = runner.env.unwrapped.envs
    else:
        envs = runner.async_env.get_sub_environments()
        assert runner.env is (envs[0] if envs else None)
    for env in envs:
        env.unwrapped.level = 5


class SetAttribute(RLlibCallback):
    def on_train_result(self, *, algorithm, **kwargs):
        algorithm.env_runner_group.foreach_env_runner(set_levels)


class SetsUp(RLlibCallback):
    def on_algorithm_init(self, *, algorithm, **kwargs):
        algorithm.env_runner_group.foreach_env(lambda env: env.set_task(3))


class OnCreation(RLlibCallback):
    def on_environment_created(self, *, env, **kwargs):
        env.call("set_task", 3)

    def on_sub_environment_created(self, *, sub_environment, **kwargs):
        sub_environment.set_task(3)


class ReadsResults(RLlibCallback):
    def on_train_result(self, *, algorithm, result, metrics_logger, **kwargs):
        runners = result["env_runners"]
        result["read"] = [
            runners["episode_return_mean"],
            runners["episode_reward_max"],
            runners["episode_len_mean"],
            result["num_env_steps_sampled_lifetime"],
            result["evaluation"]["env_runners"]["episode_return_mean"],
            result["info"]["learner"]["default_policy"]["learner_stats"]["cur_lr"],
            algorithm.config.env_config["level"],
        ]
        result["custom_metrics"]["added"] = 8
        metrics_logger.log_value("num_promotions", 9, reduce="mean")


class AwkwardNames(RLlibCallback):
    NAMES = ("num_collisions", "episode_cost", "agent_distance", "sample", "episode_return_mean")

    def on_episode_end(self, *, episode, metrics_logger=None, **kwargs):
        if metrics_logger is None:
            episode.custom_metrics |= dict.fromkeys(self.NAMES, episode.last_info_for()["level"])
        else:
            for name in self.NAMES:
                metrics_logger.log_value(name, episode.get_infos(-1)["level"])

    def on_train_result(self, *, result, **kwargs):
        runners = result["env_runners"]
        result["read"] = (
            runners.get("episode_cost") or runners["custom_metrics"]["episode_cost_mean"]
        )


class Witness(RLlibCallback):
    """Notes what each episode's end shows."""

    def __init__(self):
        self.ends = []

    def on_episode_end(self, *, episode, env_index, env=None, base_env=None, **kwargs):
        if base_env:
            agents, info = episode.get_agents(), episode.last_info_for("last")
            live = base_env.get_sub_environments()[env_index]
        else:
            agents, info = episode.agent_ids, episode.get_infos(-1)["last"]
            live = env.envs[env_index].unwrapped
        self.ends.append(("last" in agents and "first#2" in agents, info, live.leg))


class Stops(RLlibCallback):
    def on_train_result(self, *, result, **kwargs):
        result["done"] = result["env_runners"]["episode_return_mean"] >= 4


class LogsLevel(RLlibCallback):
    def on_episode_end(self, *, episode, metrics_logger=None, **kwargs):
        if metrics_logger is None:
            episode.hist_data |= {"level": [episode.last_info_for()["level"]], "outcome": ["win"]}
        else:
            metrics_logger.log_value("level", episode.get_infos(-1)["level"])


class RemakesMidBatch(RLlibCallback):
    def on_episode_end(self, *, env_runner=None, worker=None, **kwargs):
        remake(env_runner or worker)
