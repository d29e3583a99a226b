"""Train multi-agent RLlib PPO and APPO from YAML.

The names here, in `harness.envs` and in `harness.client` are the public interface. Everything else
may change.
"""

from harness.api import (
    Run,
    check,
    curves,
    doctor,
    evaluate,
    export,
    import_experiment,
    load_policy,
    report,
    resume,
    serve,
    tournament,
    train,
)
from harness.config.schema import json_schema as schema
from harness.errors import ConfigError, HardwareError, HarnessError, TrialError

__all__ = [
    "ConfigError",
    "HardwareError",
    "HarnessError",
    "Run",
    "TrialError",
    "check",
    "curves",
    "doctor",
    "evaluate",
    "export",
    "import_experiment",
    "load_policy",
    "report",
    "resume",
    "schema",
    "serve",
    "tournament",
    "train",
]
