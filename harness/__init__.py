"""Train multi-agent RLlib PPO and APPO from YAML.

The names here and in `harness.envs` are the public interface. Everything else may change.
"""

from harness.api import Run, check, schema, train
from harness.errors import ConfigError, HardwareError, HarnessError, TrialError

__all__ = [
    "ConfigError",
    "HardwareError",
    "HarnessError",
    "Run",
    "TrialError",
    "check",
    "schema",
    "train",
]
