"""YAML and overrides in, a frozen Experiment and its trials out."""

from harness.config.loading import Study, load
from harness.config.policy import Model, Training
from harness.config.settings import Experiment, PolicySettings
from harness.config.sweep import Trial

__all__ = ["Experiment", "Model", "PolicySettings", "Study", "Training", "Trial", "load"]
