"""An experiment and a plan in, an RLlib algorithm out. This file imports no framework."""

import importlib
import os
from importlib.util import find_spec

from harness.backends.protocol import Job, Trainer
from harness.config.settings import Framework

ENVIRONMENT: dict[Framework, dict[str, str]] = {
    "tensorflow": {
        # RLlib's Policy stack fails on Keras 3.
        "TF_USE_LEGACY_KERAS": "1",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "TF_NUM_INTRAOP_THREADS": "1",
        "TF_NUM_INTEROP_THREADS": "1",
    },
    # RLlib would spend seconds importing TensorFlow wherever it is installed.
    "torch": {"RLLIB_TEST_NO_TF_IMPORT": "1"} if find_spec("tensorflow") else {},
}
"""Variables that must be set before a process imports RLlib or the framework."""

MODEL_BASE: dict[Framework, str] = {"tensorflow": "TFModelV2", "torch": "TorchRLModule"}
MODULES: dict[Framework, tuple[str, ...]] = {
    "tensorflow": ("tensorflow", "tf_keras"),
    "torch": ("torch",),
}


def build(job: Job) -> Trainer:
    """Start a trial's algorithm in this process."""
    framework = job.experiment.framework
    os.environ.update(ENVIRONMENT[framework])
    trainer: Trainer = importlib.import_module(f"harness.backends.{framework}.algorithm").build(job)
    return trainer
