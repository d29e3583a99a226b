"""An experiment and a plan in, an RLlib algorithm out. This file imports no framework."""

import importlib
import os
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from harness import environ, invocation, usercode
from harness.algorithms.interfaces import Algorithm, InferenceModel, TrialSpec
from harness.config.settings import Framework
from harness.errors import ConfigError

usercode.hide_namesakes()

ENVIRONMENT: dict[Framework, dict[str, str]] = {
    "tensorflow": {
        # RLlib's Policy stack fails on Keras 3.
        "TF_USE_LEGACY_KERAS": "1",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "TF_NUM_INTRAOP_THREADS": "1",
        "TF_NUM_INTEROP_THREADS": "1",
    },
    "torch": {
        # Even in eager mode, some products on a GPU would go to Triton, which needs a C compiler.
        "TORCH_DISABLE_NATIVE_JIT": os.environ.get("TORCH_DISABLE_NATIVE_JIT", "1"),
        # RLlib would spend seconds importing TensorFlow wherever it is installed.
        **({"RLLIB_TEST_NO_TF_IMPORT": "1"} if usercode.is_installed("tensorflow") else {}),
    },
}
"""Variables that must be set before a process imports RLlib or the framework."""

MODEL_BASE: dict[Framework, str] = {"tensorflow": "TFModelV2", "torch": "TorchRLModule"}
MODULES: dict[Framework, tuple[str, ...]] = {
    "tensorflow": ("tensorflow", "tf_keras"),
    "torch": ("torch",),
}


def require(framework: Framework) -> None:
    if missing := [module for module in MODULES[framework] if not usercode.is_installed(module)]:
        raise ConfigError(
            f"framework is {framework}, but {missing[0]} is not installed here.\n"
            f"  Fix: {invocation.how_to_use(framework)}"
        )


def variables(framework: Framework) -> AbstractContextManager[Any]:
    return environ.updated(ENVIRONMENT[framework])


def load_network(spec: TrialSpec, policy: str, rng: np.random.Generator) -> InferenceModel:
    network: InferenceModel = _module(spec, "inference").Standalone(spec, policy, rng)
    return network


def build(spec: TrialSpec) -> Algorithm:
    """Start a trial's algorithm in this process."""
    os.environ.update(ENVIRONMENT[spec.experiment.framework])
    trainer: Algorithm = _module(spec, "algorithm").build(spec)
    return trainer


def _module(spec: TrialSpec, name: str) -> Any:
    with usercode.importing_quickly():
        return importlib.import_module(f"harness.backends.{spec.experiment.framework}.{name}")
