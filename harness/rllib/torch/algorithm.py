"""The Algorithm and its config on the RLModule stack."""

from dataclasses import dataclass
from typing import Any

import ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module  # noqa: F401  RLlib would import it in every trial.
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch import torch_learner
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.policy.policy import PolicySpec
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS

from harness.backends.torch.custom import learner_of
from harness.backends.torch.module import build_module
from harness.errors import TrialError, explain
from harness.learning.learner import Learner
from harness.plan.trial import TrialSpec
from harness.rllib.algorithm import TrainerAlgorithm
from harness.rllib.config import (
    TrialConfig,
    base_config,
    loaded_when_called,
)
from harness.rllib.env import TRIAL_SPEC
from harness.rllib.names import either_id, own_name, rllib_id
from harness.rllib.torch.runner import TorchRunner


class TorchAlgorithm(TrainerAlgorithm):
    def make_learner(self, spec: TrialSpec, policy: str) -> Learner:
        # The public foreach_learner would return a copy from a remote learner. Ours is local.
        learner: Learner = self.learner_group._learner.policy_learners[policy]
        return learner

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> Any:
        return super().get_module(either_id(self.config.env_config[TRIAL_SPEC].layout, module_id))

    def reduce_callback_metrics(self, logged: list[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        self.metrics.aggregate(logged, key=ENV_RUNNER_RESULTS)
        return self.metrics.peek(ENV_RUNNER_RESULTS), {}


class _Learner(torch_learner.TorchLearner):
    """Builds the modules on their device, and gives each a learner of ours as its optimiser."""

    def build(self) -> None:
        self.policy_learners: dict[str, Learner] = {}
        super().build()

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        spec = self.config.env_config[TRIAL_SPEC]
        name = own_name(spec.layout, module_id)
        self.policy_learners[name] = learner_of(self.module[module_id], spec, name)

    def compute_loss_for_module(self, **arguments: Any) -> Any:
        raise NotImplementedError("The Trainer makes every update. A callback cannot add one.")


@dataclass
class _ModuleSpec(RLModuleSpec):
    """Loads a custom class by its path in each process, as a remote runner cannot unpickle it."""

    trial_spec: TrialSpec | None = None
    policy: str = ""

    def build(self) -> Any:
        assert self.trial_spec
        return build_module(self.trial_spec, self.policy, self.observation_space)


def build(spec: TrialSpec) -> TorchAlgorithm:
    config = configure(spec)
    TorchAlgorithm.check_resources(config, spec.plan)
    try:
        return TorchAlgorithm(config)
    except (AttributeError, TypeError) as error:
        if not (spec.layout.is_single_agent and spec.experiment.rllib.connectors()):
            raise
        raise TrialError(
            f"{explain(error)}\nConnectors get flat observations by agent id, even of a single "
            "agent. Give RLlib's own multi_agent=True, and leave out FlattenObservations."
        ) from error


def configure(spec: TrialSpec) -> TrialConfig:
    options, config = spec.experiment.rllib, base_config(spec, TorchRunner)
    config.framework("torch")
    config.learners(num_learners=0, num_gpus_per_learner=spec.plan.gpus, learner_class=_Learner)
    config.learners(num_cpus_per_learner=0)  # It is in the main process, whose CPUs are planned.
    config.env_runners(create_local_env_runner=True)
    for setting, reference in options.connectors().items():
        _, method, argument = setting.split(".")
        getattr(config, method)(**{argument: loaded_when_called(reference, setting)})

    modules, policies = {}, {}
    for name, spaces in spec.layout.policies.items():
        # Given None, RLlib works out the space that comes out of the user's connectors.
        observations = None if options.env_runners.env_to_module_connector else spaces.flat_space
        key = rllib_id(spec.layout, name)
        policies[key] = PolicySpec(None, observations, spaces.actions.flat_space)
        modules[key] = _ModuleSpec(
            None, observations, spaces.actions.flat_space, trial_spec=spec, policy=name
        )
    config.multi_agent(policies=policies)
    config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=modules))
    return config
