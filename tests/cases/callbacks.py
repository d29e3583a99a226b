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
