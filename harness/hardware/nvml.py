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
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return _visible(list(handles))
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise DriverError(f"NVML says: {error}", is_absent=error.value in _NO_DRIVER) from None
    except UnicodeDecodeError:
        raise DriverError("NVML garbles the card's name", is_absent=False) from None


def _visible(handles: list[Any]) -> list[Gpu]:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return [_describe(handle) for handle in handles]
    cards = []
    for entry in map(str.strip, chosen.split(",")):
        if entry.startswith("MIG-"):
            cards.append(Gpu(entry))
            continue
        matches = [
            handle
            for index, handle in enumerate(handles)
            if entry == str(index)
            or (entry.startswith("GPU-") and pynvml.nvmlDeviceGetUUID(handle).startswith(entry))
        ]
        if not matches:
            break  # CUDA too stops reading at the first entry that it does not know.
        cards.append(_describe(matches[0]))
    return cards


def _describe(handle: Any) -> Gpu:
    memory = _if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return Gpu(pynvml.nvmlDeviceGetName(handle), memory and memory.total, memory and memory.free)


def _if_supported(query: Callable[[Any], Any], handle: Any) -> Any:
    try:
        return query(handle)
    except pynvml.NVMLError:
        return None
