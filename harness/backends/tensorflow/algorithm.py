"""PPO and APPO on the Policy stack."""

import logging
from statistics import fmean
from typing import Any

import tensorflow as tf
from ray.rllib.algorithms.appo import APPO
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.policy.policy import PolicySpec

from harness.algorithms.interfaces import Algorithm, TrialSpec
from harness.backends.rllib.algorithm import Loop
from harness.backends.rllib.config import base_config, check_request, loss_settings
from harness.backends.tensorflow.learner import Learner
from harness.backends.tensorflow.model import model_config
from harness.backends.tensorflow.policy import APPOPolicy, PPOPolicy
from harness.backends.tensorflow.runner import TensorFlowRunner


class _TensorFlowLoop(Loop):
    def make_learner(self, policy: str) -> Learner:
        training = self.spec.experiment.settings_of(policy).training
        return Learner(self.env_runner.get_policy(policy), training)

    def callback_metrics(self, logged: list[Any]) -> dict[str, Any]:
        keys = {key for episode in logged for key in episode}
        return {key: fmean(each[key] for each in logged if key in each) for key in keys}


class TensorFlowPPO(_TensorFlowLoop, PPO):
    pass


class TensorFlowAPPO(_TensorFlowLoop, APPO):
    pass


def build(spec: TrialSpec) -> Algorithm:
    _claim_hardware(spec)
    algorithm = TensorFlowAPPO if spec.experiment.algorithm == "APPO" else TensorFlowPPO
    config = configure(spec)
    check_request(algorithm, config, spec.plan)
    return algorithm(config)


def configure(spec: TrialSpec) -> Any:
    experiment = spec.experiment
    config = base_config(spec, TensorFlowRunner)
    config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    config.framework("tf2", eager_tracing=experiment.rllib.framework.eager_tracing)
    config.eager_max_retraces = None
    config.resources(num_gpus=spec.plan.gpus, num_cpus_for_main_process=spec.plan.learner_cpus)
    config.experimental(_disable_preprocessor_api=True)
    if length := experiment.rllib.env_runners.rollout_fragment_length:
        config.env_runners(rollout_fragment_length=length).experimental(_validate_config=False)
    policies = {}
    for name, layout in spec.layout.policies.items():
        settings = experiment.settings_of(name)
        policies[name] = PolicySpec(
            APPOPolicy if experiment.algorithm == "APPO" else PPOPolicy,
            layout.flat_space,
            layout.actions.flat_space,
            loss_settings(experiment.algorithm, settings.training)
            | {"model": model_config(settings.model)},
        )
    return config.multi_agent(policies=policies)


def _claim_hardware(spec: TrialSpec) -> None:
    try:
        tf.config.threading.set_intra_op_parallelism_threads(spec.plan.learner_threads)
        tf.config.threading.set_inter_op_parallelism_threads(min(2, spec.plan.learner_threads))
        if spec.plan.gpu_memory:
            limit = tf.config.LogicalDeviceConfiguration(memory_limit=spec.plan.gpu_memory >> 20)
            for card in tf.config.list_physical_devices("GPU"):
                tf.config.set_logical_device_configuration(card, [limit])
    except RuntimeError:
        logging.getLogger(__name__).warning("TensorFlow has started, and keeps its limits.")
