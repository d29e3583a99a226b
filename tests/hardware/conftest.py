"""Fakes stand in here for the GPU and its driver, which CI lacks."""

import os
from dataclasses import dataclass
from types import SimpleNamespace

import pynvml
import pytest

from harness.hardware import verify
from harness.hardware.inventory import Machine


@dataclass
class Card:
    name: str
    memory: int | None = None
    capability: tuple | None = None
    utilisation: list | None = None
    parts: tuple = ()
    uuid: str = ""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))

    def machine(files=None):
        for name, text in {"proc/meminfo": "MemAvailable: 4000 kB", **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return Machine(tmp_path)

    return machine


@pytest.fixture
def driver(monkeypatch):
    """Each card is the arguments of a Card. NVML supports no figure that is left out."""

    def driver(cards=(), error=None, kernel=None):
        cards = [Card(*card, uuid=f"GPU-{n}abc") for n, card in enumerate(cards)]

        def start():
            if isinstance(error, int):
                raise pynvml.NVMLError(error)
            if error:
                raise error

        def given(value):
            if value is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return value

        def part(card, number):
            name, memory = given(card.parts[number] if number < len(card.parts) else None)
            return Card(name, memory, uuid=f"MIG-{number}abc")

        for name, function in {
            "Init": start,
            "Shutdown": lambda: None,
            "SystemGetDriverVersion": lambda: "580.65",
            "DeviceGetCount": lambda: len(cards),
            "DeviceGetHandleByIndex": cards.__getitem__,
            "DeviceGetName": lambda card: card.name,
            "DeviceGetUUID": lambda card: card.uuid,
            "DeviceGetMemoryInfo": lambda card: SimpleNamespace(
                total=given(card.memory), free=card.memory - 1, used=card.memory // 2
            ),
            "DeviceGetCudaComputeCapability": lambda card: given(card.capability),
            "DeviceGetUtilizationRates": lambda card: SimpleNamespace(
                gpu=given(card.utilisation)[0]
            ),
            "DeviceGetMigMode": lambda card: given([1, 1] if card.parts else None),
            "DeviceGetMaxMigDeviceCount": lambda card: 7,
            "DeviceGetMigDeviceHandleByIndex": part,
        }.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", function)
        if kernel:
            monkeypatch.setattr(verify, "run_kernel", lambda *_: kernel)

    return driver
