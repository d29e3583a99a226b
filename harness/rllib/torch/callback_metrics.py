"""Keeps what users' code logs on a runner apart from what RLlib logs there."""

from functools import partial
from typing import Any

from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

_HOOKS = ("environment_created", "episode_created", "episode_start", "episode_step", "episode_end")
_LOGGED_BY_RLLIB = {
    *(f"episode_{kind}_{how}" for kind in ("len", "return") for how in ("min", "mean", "max")),
    *(
        f"num_{what}{span}"
        for what in ("env_steps_sampled", "agent_steps_sampled", "module_steps_sampled", "episodes")
        for span in ("", "_lifetime", "_lifetime_throughput")
    ),
    *("agent_episode_returns_mean", "module_episode_returns_mean", "agent_steps"),
    *("episode_duration_sec_mean", "weights_seq_no", "sample", "time_between_sampling"),
    *("env_reset_timer", "env_step_timer", "rlmodule_inference_timer", "connector_pipeline_timer"),
    *("env_to_module_connector", "module_to_env_connector", "timers"),
    *("env_to_module_sum_episodes_length_in", "env_to_module_sum_episodes_length_out"),
}


class CallbackLogger(MetricsLogger):
    """The hooks' own logger, in which any name is free. RLlib's metrics can be read through it."""

    def __init__(self, runner: Any) -> None:
        super().__init__(stats_cls_lookup=runner.config.stats_cls_lookup)
        self._runner, self._stage = runner, 0
        self._discarded = MetricsLogger(stats_cls_lookup=runner.config.stats_cls_lookup)
        for callbacks in runner._callbacks:
            for name in (f"on_{each}" for each in (*_HOOKS, "sample_end")):
                setattr(callbacks, name, partial(self._call, getattr(callbacks, name)))

    def peek(self, key: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_rllibs = key is not None and key not in self and key in self._runner.metrics
        return (self._runner.metrics.peek if is_rllibs else super().peek)(key, *args, **kwargs)

    def drain(self) -> list[Any]:
        """With what connectors and others have logged to the runner's own `metrics`."""
        self._discarded.reset()
        others = {k: v for k, v in self._runner.get_metrics().items() if k not in _LOGGED_BY_RLLIB}
        return list(filter(None, [others, self.reduce()]))

    def _call(self, hook: Any, **arguments: Any) -> None:
        """Each stage of a curriculum has its own running means, as it has its own returns."""
        worker = self._runner.rollout_worker
        if worker.stage != self._stage:
            self._stage = worker.stage
            self.reset()
        is_outdated = "env_index" in arguments and worker.is_outdated(arguments["env_index"])
        hook(**arguments | {"metrics_logger": self._discarded if is_outdated else self})
