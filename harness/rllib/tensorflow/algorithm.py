"""The Algorithm and its config on the Policy stack."""

from typing import Any

import numpy as np
from ray.rllib.policy.policy import PolicySpec

from harness.backends.tensorflow.custom import learner_of
from harness.backends.tensorflow.model import model_config
from harness.learning.learner import Learner
from harness.plan.trial import TrialSpec
from harness.rllib.algorithm import TrainerAlgorithm
from harness.rllib.config import TrialConfig, base_config
from harness.rllib.names import rllib_id
from harness.rllib.tensorflow.policy import SamplingPolicy
from harness.rllib.tensorflow.runner import TensorFlowRunner

# Users' callbacks read these from `policy.config`, as when they compute advantages again.
_POLICY_SETTINGS = (
    *("clip_param", "vf_clip_param", "vf_loss_coeff"),
    *("use_kl_loss", "kl_coeff", "kl_target"),
    *("tau", "vtrace_clip_rho_threshold", "vtrace_clip_pg_rho_threshold"),
)
_GAMMA_FOR_AUTO = 0.99


class TensorFlowAlgorithm(TrainerAlgorithm):
    def make_learner(self, spec: TrialSpec, policy: str) -> Learner:
        learner = learner_of(self.get_policy(policy).model, spec, policy)
        self.get_policy(policy).learner = learner
        return learner

    def step(self) -> dict[str, Any]:
        result = super().step()
        for name in self.trainer.spec.layout.policies:
            stats = result["policies"][name]
            for key in stats.keys() & {"kl_coeff", "entropy_coeff"}:
                getattr(self.get_policy(name), key).assign(stats[key])
        return result

    def reduce_callback_metrics(self, logged: list[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        means, custom_metrics = {}, {}
        for key in dict.fromkeys(key for episode in logged for key in episode):
            values = np.concatenate([np.ravel(each[key]) for each in logged if key in each])
            if values.dtype.kind not in "biuf":
                self.unreported_metrics[str(key)] = None
                continue
            values = values[~np.isnan(values)]  # As in RLlib.
            for name in ("mean", "min", "max"):
                reduced = getattr(np, name)(values) if len(values) else np.nan
                custom_metrics[f"{key}_{name}"] = float(reduced)
            means[key] = custom_metrics[f"{key}_mean"]
        return means, custom_metrics


def build(spec: TrialSpec) -> TensorFlowAlgorithm:
    config = configure(spec)
    TensorFlowAlgorithm.check_resources(config, spec.plan)
    return TensorFlowAlgorithm(config)


def configure(spec: TrialSpec) -> TrialConfig:
    experiment = spec.experiment
    config = base_config(spec, TensorFlowRunner)
    config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    config.framework("tf2", eager_tracing=experiment.rllib.framework.eager_tracing)
    config.eager_max_retraces = None
    config.resources(num_gpus=spec.plan.gpus)
    config.experimental(_disable_preprocessor_api=True)  # The observations are already encoded.
    if length := experiment.rllib.env_runners.rollout_fragment_length:
        config.env_runners(rollout_fragment_length=length)
    policies = {}
    for name, spaces in spec.layout.policies.items():
        settings = experiment.settings_of(name)
        overrides = {key: getattr(settings.training, key) for key in _POLICY_SETTINGS}
        discount = settings.training.longest_discount("PPO", _GAMMA_FOR_AUTO)
        overrides["gamma"], overrides["lambda_"] = discount
        overrides["model"] = model_config(settings.model)
        policies[rllib_id(spec.layout, name)] = PolicySpec(
            SamplingPolicy, spaces.flat_space, spaces.actions.flat_space, overrides
        )
    config.multi_agent(policies=policies)
    return config
