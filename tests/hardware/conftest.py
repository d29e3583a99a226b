"""Fakes stand in here for the GPU and its driver, which CI lacks."""

import os
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pynvml
import pytest

from harness.hardware import verify
from harness.hardware.inventory import Machine


@dataclass
class FakeGpu:
    name: str
    memory: int | None = None
    capability: tuple | None = None
    utilisation: list | None = None
    parts: tuple = ()
    cores: int | None = None
    used: int = 1
    uuid: str = ""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "HARNESS_COMMAND", "CONFIG", "RESUME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))

    def machine(files=None):
        for name, text in {"proc/meminfo": "MemAvailable: 4000 kB", **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return Machine(tmp_path)

    return machine


@pytest.fixture
def driver(monkeypatch):
    """A fake NVML. Each GPU is a FakeGpu or its arguments, and a missing figure is unsupported.

    `kernel` is the result of the GPU test for every GPU, or a dict of results by GPU name.
    """

    def driver(gpus=(), error=None, kernel=None):
        gpus = [each if isinstance(each, FakeGpu) else FakeGpu(*each) for each in gpus]
        gpus = [replace(gpu, uuid=f"GPU-{n}abc") for n, gpu in enumerate(gpus)]

        def handle(number):
            if gpus[number].name == "lost":
                raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
            return gpus[number]

        def run_kernel(framework, kind, gpu, say):
            return kernel[gpu.name] if isinstance(kernel, dict) else kernel

        def start():
            if isinstance(error, int):
                raise pynvml.NVMLError(error)
            if error:
                raise error

        def given(value):
            if value is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return value

        def part(gpu, number):
            name, memory = given(gpu.parts[number] if number < len(gpu.parts) else None)
            return FakeGpu(name, memory, uuid=f"MIG-{number}abc")

        for name, function in {
            "Init": start,
            "Shutdown": lambda: None,
            "SystemGetDriverVersion": lambda: "580.65",
            "DeviceGetCount": lambda: len(gpus),
            "DeviceGetHandleByIndex": handle,
            "DeviceGetName": lambda gpu: gpu.name,
            "DeviceGetUUID": lambda gpu: gpu.uuid,
            "DeviceGetMemoryInfo": lambda gpu: SimpleNamespace(
                total=given(gpu.memory), free=gpu.memory - gpu.used, used=gpu.memory // 2
            ),
            "DeviceGetCudaComputeCapability": lambda gpu: given(gpu.capability),
            "DeviceGetUtilizationRates": lambda gpu: SimpleNamespace(gpu=given(gpu.utilisation)[0]),
            "DeviceGetNumGpuCores": lambda gpu: given(gpu.cores),
            "DeviceGetMigMode": lambda gpu: given([1, 1] if gpu.parts else None),
            "DeviceGetMaxMigDeviceCount": lambda gpu: 7,
            "DeviceGetMigDeviceHandleByIndex": part,
        }.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", function)
        if kernel:
            monkeypatch.setattr(verify, "run_kernel", run_kernel)

    return driver
