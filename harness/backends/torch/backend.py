"""PyTorch's side of the Backend interface. RLlib is imported only for a model that needs it."""

from contextlib import AbstractContextManager

import torch

from harness.backends.torch.device import TorchDevice, single_threaded
from harness.backends.torch.tensor_sampler import TensorSampler
from harness.learning.learner import Learner
from harness.models.actor import ExportedModel
from harness.plan.resources import TrialPlan
from harness.plan.trial import TrialSpec


def limit_resources(plan: TrialPlan) -> None:
    torch.set_num_threads(plan.learner_threads)
    if plan.gpu_memory:
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, plan.gpu_memory / total))


def seed(seed: int) -> None:
    torch.manual_seed(seed)


def acting() -> AbstractContextManager[None]:
    return single_threaded()


on_cpu = acting  # PyTorch leaves the CPU only when it is told to.
tensor_sampler = TensorSampler


def device(spec: TrialSpec, on_gpu: bool) -> TorchDevice:
    return TorchDevice("cuda:0" if on_gpu else "cpu")


def build_custom_model(spec: TrialSpec, policy: str, on_gpu: bool = False) -> ExportedModel:
    from harness.backends.torch.actor import ModuleModel
    from harness.backends.torch.module import build_module

    return ModuleModel(build_module(spec, policy).to("cuda:0" if on_gpu else "cpu"), spec, policy)


def build_custom_policy(spec: TrialSpec, policy: str) -> tuple[Learner, ExportedModel]:
    from harness.backends.torch.custom import learner_of
    from harness.backends.torch.module import build_module

    module = build_module(spec, policy).to("cuda:0" if spec.plan.gpus else "cpu")
    return learner_of(module, spec, policy), build_custom_model(spec, policy)
