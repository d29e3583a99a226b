"""Builds a trial's models, learners and trainer on its framework. This file imports none."""

import importlib
import os
import sys
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, cast

from harness import environ, invocation, usercode
from harness.backends.without_rllib import NoFramework, PlainAlgorithm
from harness.config.settings import Framework
from harness.errors import ConfigError
from harness.learning.interfaces import Algorithm, Backend, InferenceModel, Learner
from harness.learning.stack.cpu import CpuDevice
from harness.learning.stack.learner import Stack
from harness.learning.stack.step import StackStep
from harness.learning.trainer import Trainer
from harness.plan.trial import TrialSpec
from harness.runners.local import Runners
from harness.runners.worker import RolloutWorker, seed_everything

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


def preload(framework: str) -> None:
    """Import a framework now, so that processes which are forked later need not."""
    _import(f"backends.{framework}.backend")


def build(spec: TrialSpec) -> Algorithm:
    """Start a trial in this process, as an RLlib Algorithm if the user has RLlib code."""
    if spec.paths.acting_on_gpu:
        spec = replace(spec, visible_gpus=os.environ.get("CUDA_VISIBLE_DEVICES"))
    if not spec.paths.needs_rllib:
        return PlainAlgorithm(build_trainer(spec))
    os.environ.update(ENVIRONMENT[spec.experiment.framework])
    _backend(spec).limit_resources(spec.plan)
    algorithm: Algorithm = _import(f"rllib.{spec.experiment.framework}.algorithm").build(spec)
    return algorithm


def build_trainer(spec: TrialSpec) -> Trainer:
    """A trainer without callbacks or connectors. Only its remote runners need a Ray cluster."""
    if spec.plan.sampler == "rllib" or spec.experiment.rllib.callbacks.callbacks_class:
        raise ValueError("Callbacks and RLlib's sampler need `build`.")
    os.environ.update(ENVIRONMENT[spec.experiment.framework])
    backend = _backend(spec) if spec.paths.needs_framework else cast(Backend, NoFramework())
    learners, models = {}, {}
    backend.limit_resources(spec.plan)
    seed_everything(spec.seed, backend)  # A custom model draws its weights from the global ones.
    for name in spec.in_framework:
        learners[name], models[name] = backend.build_policy(spec, name)
    worker = RolloutWorker(spec, backend, models)
    if spec.plan.env_runners:
        from harness.runners import remote  # It imports Ray.

        start = partial(remote.start_runner, build_worker, spec)
        runners: Runners = remote.RemoteRunners(spec, worker, start)
    else:
        runners = Runners(spec, worker)
    return Trainer(spec, with_stacked_learners(spec, learners), runners)


def build_worker(spec: TrialSpec, index: int) -> RolloutWorker:
    """The worker of a remote runner, in that runner's process."""
    os.environ.update(ENVIRONMENT[spec.experiment.framework])
    backend = _backend(spec) if spec.paths.runners_need_framework else cast(Backend, NoFramework())
    seed_everything(spec.seed, backend)
    models = {name: backend.build_inference_model(spec, name) for name in spec.in_framework}
    return RolloutWorker(spec, backend, models, index)


def with_stacked_learners(spec: TrialSpec, others: dict[str, Learner]) -> dict[str, Learner]:
    def make_device(step: StackStep) -> Any:
        if spec.plan.gpus:
            return _backend(spec).stack_device(spec, step)
        return CpuDevice(step, spec.plan.learner_threads)

    learners = dict(others)
    for names in spec.paths.stacks:
        learners |= Stack(spec, names, make_device).learners()
    return {name: learners[name] for name in spec.layout.policies}


def build_inference_model(spec: TrialSpec, policy: str) -> InferenceModel:
    return _backend(spec).build_inference_model(spec, policy)


def build_on_cpu(spec: TrialSpec, policy: str) -> tuple[Learner, InferenceModel]:
    """A policy to try out, for a spec whose plan has no GPU."""
    return _backend(spec).build_policy(spec, policy)


def on_cpu(spec: TrialSpec) -> AbstractContextManager[Any]:
    return _backend(spec).on_cpu()


def _backend(spec: TrialSpec) -> Backend:
    backend: Backend = _import(f"backends.{spec.experiment.framework}.backend")
    return backend


def _import(module: str) -> Any:
    with usercode.importing_quickly():
        return importlib.import_module(f"harness.{module}")


def can_fork() -> bool:
    """Not once a framework is imported: the child could wait for threads that it does not have."""
    return not any(name in sys.modules for name in MODULES)
