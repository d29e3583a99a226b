"""PPO and APPO on the RLModule stack."""

from functools import partial
from typing import Any

import torch
from ray.rllib.algorithms.appo import APPO
from ray.rllib.algorithms.appo.torch.appo_torch_learner import APPOTorchLearner
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.policy.policy import PolicySpec

from harness import usercode
from harness.algorithms.interfaces import Algorithm, TrialSpec
from harness.backends.rllib.algorithm import Loop
from harness.backends.rllib.config import base_config, check_request
from harness.backends.torch.learner import Learner
from harness.backends.torch.module import AnyModule, module_arguments
from harness.backends.torch.runner import TorchRunner


class _LossOnly:
    """RLlib's learner builds the modules on their device and holds the loss. Learner steps them."""

    def configure_optimizers(self) -> None:
        pass


class _PPOLoss(_LossOnly, PPOTorchLearner):
    pass


class _APPOLoss(_LossOnly, APPOTorchLearner):
    pass


class _TorchLoop(Loop):
    learner_group: Any
    metrics: Any

    def make_learner(self, policy: str) -> Learner:
        return Learner(self.learner_group._learner, self.spec, policy)

    def callback_metrics(self, logged: list[Any]) -> dict[str, Any]:
        self.metrics.aggregate(logged, key="runners")
        reduced = self.metrics.compile()["runners"]
        rllibs_own = ("num_", "episode_", "agent_", "module_", "env_", "rlmodule_", "weights_")
        timers = ("sample", "time_between_sampling", "timers", "connector_pipeline_timer")
        return {
            k: v for k, v in reduced.items() if not k.startswith(rllibs_own) and k not in timers
        }


class TorchPPO(_TorchLoop, PPO):
    pass


class TorchAPPO(_TorchLoop, APPO):
    pass


def build(spec: TrialSpec) -> Algorithm:
    torch.set_num_threads(spec.plan.learner_threads)
    if spec.plan.gpu_memory:
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, spec.plan.gpu_memory / total))
    algorithm = TorchAPPO if spec.experiment.algorithm == "APPO" else TorchPPO
    config = configure(spec)
    check_request(algorithm, config, spec.plan)
    return algorithm(config)


def configure(spec: TrialSpec) -> Any:
    experiment = spec.experiment
    config = base_config(spec, TorchRunner).framework("torch")
    config.resources(num_cpus_for_main_process=spec.plan.learner_cpus)
    config.learners(
        num_learners=0,
        num_gpus_per_learner=spec.plan.gpus,
        learner_class=_APPOLoss if experiment.algorithm == "APPO" else _PPOLoss,
    )
    config.env_runners(create_local_env_runner=True)
    if experiment.algorithm == "APPO":
        config.training(num_gpu_loader_threads=0)
    for path, reference in experiment.rllib.connectors().items():
        _, method, argument = path.split(".")
        getattr(config, method)(**{argument: partial(_connectors, reference, path)})

    specs, policies = {}, {}
    for name in spec.layout.policies:
        arguments = module_arguments(spec, name)
        if experiment.rllib.env_runners.env_to_module_connector:
            # RLlib works out the space that comes out of the user's connectors.
            arguments["observation_space"] = None
        policies[name] = PolicySpec(None, arguments["observation_space"], arguments["action_space"])
        specs[name] = RLModuleSpec(AnyModule, **arguments)
    config.multi_agent(policies=policies)
    return config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs))


def _connectors(reference: str, path: str, *args: Any, **kwargs: Any) -> Any:
    return usercode.load(reference, path)(*args, **kwargs)
