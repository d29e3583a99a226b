"""PyTorch's side of the Backend interface."""

from contextlib import AbstractContextManager

import torch

from harness.backends.torch.inference import TorchInferenceModel
from harness.backends.torch.learner import TorchLearner
from harness.backends.torch.module import build_module
from harness.backends.torch.stack_device import TorchDevice
from harness.backends.torch.tensor_sampler import TensorSampler
from harness.backends.torch.tensors import single_threaded
from harness.learning.stack.step import StackStep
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


def on_cpu() -> AbstractContextManager[None]:
    return single_threaded()  # PyTorch leaves the CPU only when it is told to.


def build_inference_model(
    spec: TrialSpec, policy: str, on_gpu: bool = False
) -> TorchInferenceModel:
    module = build_module(spec, policy)
    return TorchInferenceModel(module.to("cuda:0") if on_gpu else module, spec, policy)


def stack_device(spec: TrialSpec, step: StackStep) -> TorchDevice:
    return TorchDevice(step, torch.device("cuda:0"), has_graphs=spec.paths.compiles_on_gpu)


tensor_sampler = TensorSampler


def build_policy(spec: TrialSpec, policy: str) -> tuple[TorchLearner, TorchInferenceModel]:
    module = build_module(spec, policy).to("cuda:0" if spec.plan.gpus else "cpu")
    return TorchLearner(module, spec, policy), build_inference_model(spec, policy)
