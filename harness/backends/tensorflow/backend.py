"""TensorFlow's side of the Backend interface."""

import logging
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tensorflow as tf

from harness.algorithms.interfaces import TrialSpec
from harness.backends.tensorflow.inference import TensorFlowInferenceModel
from harness.backends.tensorflow.learner import TensorFlowLearner
from harness.backends.tensorflow.model import build_model
from harness.plan import TrialPlan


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


def build_inference_model(spec: TrialSpec, policy: str) -> TensorFlowInferenceModel:
    with tf.device("CPU"):
        return TensorFlowInferenceModel(build_model(spec, policy), spec, policy, device="CPU")


def build_policy(
    spec: TrialSpec, policy: str
) -> tuple[TensorFlowLearner, TensorFlowInferenceModel]:
    """The learner and the worker share one model, as they do in RLlib's Policy."""
    model = build_model(spec, policy)
    return TensorFlowLearner(model, spec, policy), TensorFlowInferenceModel(model, spec, policy)
