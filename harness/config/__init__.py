"""Loads a YAML file and its overrides as a frozen Experiment, and expands that into trials."""

from harness.config.loading import Study, load
from harness.config.policy import Model, Training
from harness.config.settings import Experiment, PolicySettings
from harness.config.sweep import Trial

__all__ = ["Experiment", "Model", "PolicySettings", "Study", "Training", "Trial", "load"]
