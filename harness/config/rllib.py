"""The `rllib:` block: AlgorithmConfig builder methods, and the arguments that take effect.

RLlib accepts any argument and ignores those that its stack does not read, so the list is closed.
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
    """The same, for actions."""


class Learning(Section):
    learner_connector: Text | None = None
    """The same, for the train batch."""


class Callbacks(Section):
    callbacks_class: Text | None = None
    """`file.py:Class`, an RLlibCallback. Hooks on episodes and samples need RLlib's sampler."""


class Environment(Section):
    clip_rewards: Positive | None = None
    """Clip the rewards that are learned from to this size. Reported returns stay whole."""


class FrameworkOptions(Section):
    eager_tracing: bool = True
    """TensorFlow. `false` runs the model eagerly, for a debugger."""


class Reporting(Section):
    metrics_num_episodes_for_smoothing: Count = 100
    """The fewest recent episodes that a reported return averages, once there are so many."""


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
