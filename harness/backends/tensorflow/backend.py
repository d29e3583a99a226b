"""TensorFlow's side of the Backend interface. RLlib is imported only for a model that needs it."""

import logging
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import tensorflow as tf

from harness.backends.tensorflow.device import TensorFlowDevice
from harness.errors import FastPathError
from harness.learning.learner import Learner
from harness.models.actor import ExportedModel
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


def device(spec: TrialSpec, on_gpu: bool) -> TensorFlowDevice:
    """TensorFlow takes a GPU if it sees one. The caller checks the device's name."""
    return TensorFlowDevice(is_traced=spec.experiment.rllib.framework.eager_tracing)


def build_custom_model(spec: TrialSpec, policy: str, on_gpu: bool = False) -> ExportedModel:
    from harness.backends.tensorflow.actor import KerasModel
    from harness.backends.tensorflow.model import build_model

    with tf.device(place := "GPU" if on_gpu else "CPU"):
        return KerasModel(build_model(spec, policy), spec, policy, place)


def build_custom_policy(spec: TrialSpec, policy: str) -> tuple[Learner, ExportedModel]:
    """A worker acts with the learner's model, as the user's code may count on there being one."""
    from harness.backends.tensorflow.actor import KerasModel
    from harness.backends.tensorflow.custom import learner_of
    from harness.backends.tensorflow.model import build_model

    model = build_model(spec, policy)
    return learner_of(model, spec, policy), KerasModel(model, spec, policy)


def tensor_sampler(spec: TrialSpec, *arguments: Any) -> NoReturn:
    raise FastPathError("only PyTorch can")
