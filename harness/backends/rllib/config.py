"""The part of the AlgorithmConfig that is the same on both of RLlib's stacks."""

from typing import Any

from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.ppo import PPOConfig

from harness import usercode
from harness.algorithms.interfaces import TrialSpec
from harness.backends.rllib.env import RLlibEnv, policy_of
from harness.config import Training
from harness.errors import TrialError
from harness.plan import TrialPlan

_LOSS_SETTINGS = ("gamma", "clip_param", "vf_loss_coeff", "use_kl_loss")
_OWN_LOSS_SETTINGS = {
    "PPO": ("lambda_", "vf_clip_param"),
    "APPO": ("vtrace_clip_rho_threshold", "vtrace_clip_pg_rho_threshold"),
}


def loss_settings(algorithm: str, training: Training) -> dict[str, Any]:
    """What RLlib's losses read from a policy's config. The Loop applies all the rest."""
    return {key: getattr(training, key) for key in _LOSS_SETTINGS + _OWN_LOSS_SETTINGS[algorithm]}


def base_config(spec: TrialSpec, runner_class: type) -> Any:
    experiment, plan = spec.experiment, spec.plan
    options = experiment.rllib
    config: Any = APPOConfig() if experiment.algorithm == "APPO" else PPOConfig()
    config.environment(
        RLlibEnv,
        env_config={"job": spec},
        # The action codec scales and clips, for both samplers.
        normalize_actions=False,
        clip_actions=False,
        disable_env_checking=True,
        is_atari=False,
    )
    config.env_runners(
        env_runner_cls=runner_class,
        num_env_runners=plan.env_runners,
        num_envs_per_env_runner=plan.envs_per_runner if plan.sampler == "rllib" else 1,
        batch_mode=options.env_runners.batch_mode,
        rollout_fragment_length="auto",
        validate_env_runners_after_construction=False,
    )
    # The Loop draws the minibatches. RLlib would refuse one of more rows than the batch has steps.
    config.training(train_batch_size=experiment.batch_size)
    config.minibatch_size = 1 if experiment.algorithm == "PPO" else None
    config.multi_agent(policy_mapping_fn=policy_of, policy_map_capacity=len(spec.layout.policies))
    config.fault_tolerance(restart_failed_env_runners=False)
    config.debugging(seed=spec.seed, log_level=options.debugging.log_level, log_sys_usage=False)
    if reference := options.callbacks.callbacks_class:
        config.callbacks(UserCallbacks.of(reference))
    return config


def check_request(algorithm: Any, config: Any, plan: TrialPlan) -> None:
    """RLlib would wait for ever on an actor that the plan has reserved no room for."""
    asked = algorithm.default_resource_request(config).bundles
    if asked != plan.bundles():
        raise TrialError(f"RLlib asks for {asked}, but the plan reserved {plan.bundles()}.")


class UserCallbacks:
    """Stands for the user's class by its path, since a remote runner cannot unpickle the class."""

    reference: str

    def __new__(cls) -> Any:
        return usercode.load(cls.reference, "rllib.callbacks.callbacks_class")()

    @classmethod
    def of(cls, reference: str) -> type:
        return type(cls.__name__, (cls,), {"reference": reference})
