"""Builds a trial's models, learners and trainer on its framework. This file imports none."""

import importlib
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from harness import environ, invocation, usercode
from harness.config import Experiment
from harness.config.settings import Framework
from harness.errors import ConfigError
from harness.learning.framework_learner import FrameworkLearner
from harness.learning.learner import Learner
from harness.learning.networks import BuiltInNetwork
from harness.learning.onnx_learner import Cpu, OnnxLearner
from harness.learning.trainer import Trainer
from harness.plan.trial import TrialSpec
from harness.runners.local import Runners
from harness.runners.worker import RolloutWorker, seed_everything
from harness.runs.checkpoint import Snapshot

usercode.hide_shadowing_folders()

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


class Algorithm(Protocol):
    """What a Tune trial runs: a Trainer, inside RLlib's Algorithm if it needs that."""

    def train(self) -> dict[str, Any]: ...

    def snapshot(self) -> Snapshot: ...

    def load_snapshot(self, snapshot: Snapshot) -> None: ...

    def stop(self) -> None: ...


class PlainAlgorithm:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self.stop = trainer, trainer.close
        self.snapshot, self.load_snapshot = trainer.snapshot, trainer.load_snapshot

    def train(self) -> dict[str, Any]:
        return self._trainer.step().row()


def require_for_acting(experiment: Experiment) -> None:
    """The built-in network acts without a framework."""
    if experiment.has_custom_model:
        other_way = "Or run `harness export` where it is installed: an export needs no framework."
        require(experiment.framework, f"The model.custom of {experiment.name} is for", other_way)


def require_for_training(experiment: Experiment) -> None:
    if experiment.has_custom_model:
        return require(experiment.framework, "model.custom is for")
    (other,) = MODULES.keys() - {experiment.framework}
    other_way = f"Or add --set framework={other}: the built-in network is the same in both."
    require(experiment.framework, other_way=other_way if usercode.is_installed(other) else "")


def require(framework: Framework, subject: str = "framework is", other_way: str = "") -> None:
    if missing := [module for module in MODULES[framework] if not usercode.is_installed(module)]:
        raise ConfigError(
            f"{subject} {framework}, but {missing[0]} is not installed here.\n"
            f"  Fix: {invocation.how_to_use(framework)} {other_way}".rstrip()
        )


def variables(framework: Framework) -> AbstractContextManager[Any]:
    return environ.updated(ENVIRONMENT[framework])


def preload(framework: str) -> None:
    """Import a framework now, with RLlib's models, so that later forks need not."""
    for module in ("backend", "actor", "custom"):
        _import(f"backends.{framework}.{module}")


def build(spec: TrialSpec) -> Algorithm:
    """Start a trial in this process, as an RLlib Algorithm if the user has RLlib code."""
    if spec.paths.acting_on_gpu:
        spec = replace(spec, visible_gpus=os.environ.get("CUDA_VISIBLE_DEVICES"))
    if not spec.paths.needs_rllib:
        return PlainAlgorithm(build_trainer(spec))
    _set_up_process(spec)
    backend_of(spec).limit_resources(spec.plan)
    algorithm: Algorithm = _import(f"rllib.{spec.experiment.framework}.algorithm").build(spec)
    return algorithm


def build_trainer(spec: TrialSpec) -> Trainer:
    """A trainer without callbacks or connectors. Only its remote runners need a Ray cluster."""
    if spec.plan.sampler == "rllib" or spec.experiment.rllib.callbacks.callbacks_class:
        raise ValueError("Callbacks and RLlib's sampler need `build`.")
    _set_up_process(spec)
    if backend := backend_of(spec) if spec.paths.needs_framework else None:
        backend.limit_resources(spec.plan)
    seed_everything(spec.seed, backend)  # A custom model draws its weights from the global ones.
    learners, models = [], {}
    for name in spec.in_framework:
        learner, models[name] = backend_of(spec).build_custom_policy(spec, name)
        learners.append(learner)
    learners += [_built_in_learner(spec, names) for names in spec.stacks]
    worker = RolloutWorker(spec, backend, models)
    if spec.plan.env_runners:
        from harness.runners import actor, remote  # They import Ray.

        start = partial(actor.start_runner, build_worker, spec)
        runners: Runners = remote.RemoteRunners(spec, worker, start)
    else:
        runners = Runners(spec, worker)
    return Trainer(spec, learners, runners)


def build_worker(spec: TrialSpec, index: int) -> RolloutWorker:
    """The worker of a remote runner, in that runner's process."""
    _set_up_process(spec)
    backend = backend_of(spec) if spec.paths.runners_need_framework else None
    seed_everything(spec.seed, backend)
    models = {name: backend_of(spec).build_custom_model(spec, name) for name in spec.in_framework}
    return RolloutWorker(spec, backend, models, index)


def backend_of(spec: TrialSpec) -> Any:
    """The framework's backend.py."""
    return _import(f"backends.{spec.experiment.framework}.backend")


def _set_up_process(spec: TrialSpec) -> None:
    os.environ.update(ENVIRONMENT[spec.experiment.framework])
    # A user's environment or model may use RLlib where the trial does not.
    logging.getLogger("ray.rllib").setLevel(spec.experiment.rllib.debugging.log_level)


def _built_in_learner(spec: TrialSpec, names: Sequence[str]) -> Learner:
    rngs, is_appo = list(map(spec.initial_weights_rng, names)), spec.experiment.algorithm == "APPO"
    training = spec.experiment.settings_of(names[0]).training
    network = partial(BuiltInNetwork, spec.network_of(names[0]), rngs, training, is_appo=is_appo)
    if names[0] in spec.paths.learning_in_onnx:
        return OnnxLearner(spec, names, network(cpu := Cpu()), cpu)
    device = backend_of(spec).device(spec, bool(spec.plan.gpus))
    return FrameworkLearner(spec, names, network(device), device)


def _import(module: str) -> Any:
    with usercode.importing_quickly():
        return importlib.import_module(f"harness.{module}")


def can_fork() -> bool:
    """Not once a framework is imported: the child could wait for threads that it does not have."""
    return not any(name in sys.modules for name in MODULES)
