"""Asks the NVIDIA driver what cards there are."""

import os
from collections.abc import Callable
from typing import Any

import pynvml

from harness.hardware.inventory import Gpu

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


class DriverError(Exception):
    def __init__(self, text: str, *, is_absent: bool) -> None:
        super().__init__(text)
        self.is_absent = is_absent


def visible_cards() -> list[Gpu]:
    """The cards that CUDA_VISIBLE_DEVICES leaves. Ray would take any error here for "no GPU"."""
    try:
        pynvml.nvmlInit()
        try:
            return [_describe(handle) for handle in visible_handles()]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise DriverError(f"NVML says: {error}", is_absent=error.value in _NO_DRIVER) from None
    except UnicodeDecodeError:
        raise DriverError("NVML garbles the card's name", is_absent=False) from None


def visible_handles() -> list[Any]:
    cards = [pynvml.nvmlDeviceGetHandleByIndex(n) for n in range(pynvml.nvmlDeviceGetCount())]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        # CUDA gives a process one instance of a split card, and hides the whole cards from it.
        instances = [instance for card in cards for instance in _instances(card)]
        return instances[:1] or cards
    handles = []
    for entry in map(str.strip, chosen.split(",")):
        matches = []
        for index, card in enumerate(cards):
            instances = _instances(card)
            if entry == str(index) or _is_named(card, entry):
                matches.append(instances[0] if instances else card)
            matches += [instance for instance in instances if _is_named(instance, entry)]
        if not matches:
            break  # CUDA too stops reading at the first entry that it does not know.
        handles.append(matches[0])
    return handles


def if_supported(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _is_named(handle: Any, entry: str) -> bool:
    return entry.startswith(("GPU-", "MIG-")) and pynvml.nvmlDeviceGetUUID(handle).startswith(entry)


def _instances(card: Any) -> list[Any]:
    """The parts of a card that MIG has split."""
    if not (if_supported(pynvml.nvmlDeviceGetMigMode, card) or [0])[0]:
        return []
    places = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card))
    found = (if_supported(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, n) for n in places)
    return [instance for instance in found if instance is not None]


def _describe(handle: Any) -> Gpu:
    memory = if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle)
    capability = if_supported(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    return Gpu(
        pynvml.nvmlDeviceGetName(handle),
        memory and memory.total,
        memory and memory.free,
        capability and 10 * capability[0] + capability[1],
        if_supported(pynvml.nvmlSystemGetDriverVersion),
    )
