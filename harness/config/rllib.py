"""The `rllib:` block: AlgorithmConfig builder methods, and the arguments that take effect.

RLlib silently ignores arguments that its API stack does not read, so only these are allowed.
"""

from typing import Annotated, Literal

from harness.config.types import Count, Positive, Seconds, Section, Text, Upper


class EnvRunners(Section):
    batch_mode: Literal["truncate_episodes", "complete_episodes"] = "truncate_episodes"
    """`complete_episodes` samples past the batch size until the episodes end."""
    rollout_fragment_length: Count | None = None
    """Cut trajectories after this many steps of an environment. Default: once an iteration."""
    sample_timeout_s: Seconds | None = None
    """Fail the trial if a remote runner takes longer over its part of a batch."""
    env_to_module_connector: Text | None = None
    """`file.py:function` that builds RLlib connectors. PyTorch; needs RLlib's sampler."""
    module_to_env_connector: Text | None = None
    """The same as `env_to_module_connector`, for the connectors that process actions."""


class Learning(Section):
    learner_connector: Text | None = None
    """The same as `env_to_module_connector`, for the connectors that process the train batch."""


class Callbacks(Section):
    callbacks_class: Text | None = None
    """`file.py:Class`, an RLlibCallback. Hooks on episodes and samples need RLlib's sampler."""


class Environment(Section):
    clip_rewards: Positive | None = None
    """Clip rewards to plus or minus this value for learning. Reported returns are not clipped."""


class FrameworkOptions(Section):
    eager_tracing: bool = True
    """TensorFlow only. `false` runs the model eagerly, for a debugger."""


class Reporting(Section):
    metrics_num_episodes_for_smoothing: Count | None = None
    """Average returns over at least this many episodes, however old. Default: recent ones only."""


class Debugging(Section):
    log_level: Annotated[Literal["DEBUG", "INFO", "WARN", "ERROR"], Upper] = "WARN"
    """How much RLlib writes to the run's logs."""


class RLlib(Section):
    env_runners: EnvRunners = EnvRunners()
    training: Learning = Learning()
    callbacks: Callbacks = Callbacks()
    environment: Environment = Environment()
    framework: FrameworkOptions = FrameworkOptions()
    reporting: Reporting = Reporting()
    debugging: Debugging = Debugging()

    def connectors(self) -> dict[str, str]:
        """The user's connector builders, by the path of their setting."""
        named = {
            "rllib.env_runners.env_to_module_connector": self.env_runners.env_to_module_connector,
            "rllib.env_runners.module_to_env_connector": self.env_runners.module_to_env_connector,
            "rllib.training.learner_connector": self.training.learner_connector,
        }
        return {path: reference for path, reference in named.items() if reference}
