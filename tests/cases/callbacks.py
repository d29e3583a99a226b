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
