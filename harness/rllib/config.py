"""The part of the AlgorithmConfig that is the same on both of RLlib's stacks."""

from functools import partial
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.vector.vector_multi_agent_env import VectorMultiAgentEnv

from harness import usercode
from harness.plan.trial import TrialSpec
from harness.rllib.env import TRIAL_SPEC, RLlibEnv
from harness.rllib.names import rllib_id_of
from harness.runs.files import sources


class TrialConfig(PPOConfig):
    """RLlib only samples and calls back, which it does alike for PPO and APPO."""

    @property
    def is_multi_agent(self) -> bool:
        """RLlib samples from a MultiAgentEnv, even if the only policy has its default id."""
        return True

    def validate(self) -> None:
        # PPO's own checks are about its update. They refuse, for one, a minibatch with more rows
        # than the batch has environment steps, which is usual with many agents.
        AlgorithmConfig.validate(self)


def base_config(spec: TrialSpec, runner_class: type) -> TrialConfig:
    experiment, plan = spec.experiment, spec.plan
    options, config = experiment.rllib, TrialConfig()
    config.environment(
        RLlibEnv,
        env_config=sources.arguments(experiment.env.args) | {TRIAL_SPEC: spec},
        # The action codec scales and clips, for both samplers.
        normalize_actions=False,
        clip_actions=False,
        disable_env_checking=True,
        is_atari=False,
    )
    config.env_runners(
        env_runner_cls=runner_class,
        num_env_runners=plan.env_runners,
        num_cpus_per_env_runner=plan.runner_cpus,
        num_envs_per_env_runner=plan.envs_per_runner if plan.sampler == "rllib" else 1,
        batch_mode=options.env_runners.batch_mode,
        rollout_fragment_length="auto",
        validate_env_runners_after_construction=False,
    )
    config.resources(num_cpus_for_main_process=plan.bundles()[0]["CPU"])
    config.training(train_batch_size=experiment.batch_size)
    config.multi_agent(
        policy_mapping_fn=partial(rllib_id_of, spec.layout),
        policy_map_capacity=len(spec.layout.policies),
    )
    config.fault_tolerance(restart_failed_env_runners=False)
    config.debugging(seed=spec.seed, log_level=options.debugging.log_level, log_sys_usage=False)
    if reference := options.callbacks.callbacks_class:
        config.callbacks(partial(_callbacks, reference))
    return config


def loaded_when_called(reference: str, setting: str) -> Any:
    """Stands in for a user's class or function, which a remote runner could not unpickle."""
    return partial(_call, reference, setting)


def _call(reference: str, setting: str, /, *args: Any, **kwargs: Any) -> Any:
    return usercode.load(reference, setting)(*args, **kwargs)


def _callbacks(reference: str) -> Any:
    """The user's callbacks, which are told when a live environment is made, and of no stand-in."""
    callbacks = usercode.load(reference, "rllib.callbacks.callbacks_class")()
    for name in ("on_environment_created", "on_sub_environment_created"):
        setattr(callbacks, name, partial(_unless_stand_in, getattr(callbacks, name)))
    return callbacks


def _unless_stand_in(hook: Any, **arguments: Any) -> None:
    if not any(isinstance(each, RLlibEnv | VectorMultiAgentEnv) for each in arguments.values()):
        hook(**arguments)
