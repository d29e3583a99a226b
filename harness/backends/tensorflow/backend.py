"""TensorFlow's side of the Backend interface."""

import logging
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import tensorflow as tf

from harness.backends.tensorflow.inference import TensorFlowInferenceModel
from harness.backends.tensorflow.learner import TensorFlowLearner
from harness.backends.tensorflow.model import build_model
from harness.backends.tensorflow.stack_device import TensorFlowDevice
from harness.errors import FastPathError
from harness.learning.stack.step import StackStep
from harness.plan.resources import TrialPlan
from harness.plan.trial import TrialSpec


def limit_resources(plan: TrialPlan) -> None:
    try:
        tf.config.threading.set_intra_op_parallelism_threads(plan.learner_threads)
        tf.config.threading.set_inter_op_parallelism_threads(min(2, plan.learner_threads))
        if plan.gpu_memory:
            limit = tf.config.LogicalDeviceConfiguration(memory_limit=plan.gpu_memory >> 20)
            for gpu in tf.config.list_physical_devices("GPU"):
                tf.config.set_logical_device_configuration(gpu, [limit])
    except RuntimeError:
        logging.getLogger(__name__).warning("TensorFlow has started, and keeps its limits.")


def seed(seed: int) -> None:
    tf.random.set_seed(seed)


def acting() -> AbstractContextManager[None]:
    return nullcontext()


def on_cpu() -> AbstractContextManager[Any]:
    return tf.device("CPU")


def build_inference_model(
    spec: TrialSpec, policy: str, on_gpu: bool = False
) -> TensorFlowInferenceModel:
    if on_gpu and not tf.config.list_logical_devices("GPU"):  # It would use the CPU in silence.
        raise FastPathError("TensorFlow sees no GPU in that process")
    with tf.device(device := "GPU" if on_gpu else "CPU"):
        return TensorFlowInferenceModel(build_model(spec, policy), spec, policy, device)


def for_acting(model: Any, spec: TrialSpec, policy: str) -> TensorFlowInferenceModel:
    """A worker acts with the model that it has, unless that is on the GPU or in bfloat16.

    Users' models, callbacks and RLlib's sampler may count on there being only one.
    """
    settings = spec.experiment.settings_of(policy)
    has_callbacks = spec.experiment.rllib.callbacks.callbacks_class
    is_shared = settings.model.custom or has_callbacks or spec.plan.sampler == "rllib"
    if is_shared or not (spec.plan.gpus or settings.training.precision == "bfloat16"):
        return TensorFlowInferenceModel(model, spec, policy)
    return build_inference_model(spec, policy)


def build_policy(
    spec: TrialSpec, policy: str
) -> tuple[TensorFlowLearner, TensorFlowInferenceModel]:
    model = build_model(spec, policy, for_learning=True)
    return TensorFlowLearner(model, spec, policy), for_acting(model, spec, policy)


def stack_device(spec: TrialSpec, step: StackStep) -> TensorFlowDevice:
    return TensorFlowDevice(step, may_compile=spec.paths.compiles_on_gpu)


def tensor_sampler(spec: TrialSpec, *arguments: Any) -> NoReturn:
    raise FastPathError("only PyTorch can")
