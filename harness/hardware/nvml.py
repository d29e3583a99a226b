"""Asks the NVIDIA driver what GPUs there are, and how busy one is."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from statistics import fmean
from typing import Any

import pynvml

from harness.hardware.inventory import Gpu

SECONDS_BETWEEN_READINGS = 0.1
_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


class DriverError(Exception):
    def __init__(self, text: str, *, is_absent: bool) -> None:
        super().__init__(text)
        self.is_absent = is_absent


def visible_gpus() -> tuple[list[Gpu], list[str]]:
    """The GPUs that CUDA_VISIBLE_DEVICES leaves, and a warning for each that NVML cannot read.

    Ray's own detection is not used, as it treats any driver error as "no GPU".
    """
    try:
        pynvml.nvmlInit()
        try:
            gpus, errors = [], {}
            for number, instance in _visible():
                try:
                    gpus.append(_describe(number, instance or _handle(number)))
                except pynvml.NVMLError as error:
                    errors[f"GPU {number} is left out. NVML says: {error}."] = error
            if errors and not gpus:
                raise next(iter(errors.values()))
            return gpus, list(errors)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise DriverError(f"NVML says: {error}", is_absent=error.value in _NO_DRIVER) from None
    except UnicodeDecodeError:
        raise DriverError("NVML garbles the GPU's name", is_absent=False) from None


class GpuMonitor:
    """Watches the first visible GPU. The figures are the whole GPU's, whoever else uses it."""

    def __init__(self) -> None:
        self._readings: list[dict[str, float]] = []
        self._done = threading.Event()
        self._gpu = None
        with suppress(pynvml.NVMLError, IndexError):
            pynvml.nvmlInit()
            number, instance = _visible()[0]
            self._gpu = instance or _handle(number)
            threading.Thread(target=self._watch, daemon=True).start()

    def drain(self) -> dict[str, float]:
        """Mean utilisation in percent and peak memory since the last call, if NVML reports them."""
        readings, self._readings = self._readings or [self._read()], []
        return {
            key: reduce(values)
            for key, reduce in (("utilisation", fmean), ("memory_mib", max))
            if (values := [reading[key] for reading in readings if key in reading])
        }

    def close(self) -> None:
        self._done.set()

    def _watch(self) -> None:
        while not self._done.wait(SECONDS_BETWEEN_READINGS):
            self._readings.append(self._read())

    def _read(self) -> dict[str, float]:
        reading: dict[str, float] = {}
        if self._gpu is None:
            return reading
        if rates := if_supported(pynvml.nvmlDeviceGetUtilizationRates, self._gpu):
            reading["utilisation"] = float(rates.gpu)
        if memory := if_supported(pynvml.nvmlDeviceGetMemoryInfo, self._gpu):
            reading["memory_mib"] = memory.used / 2**20
        return reading


def if_supported(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _handle(number: int) -> Any:
    return pynvml.nvmlDeviceGetHandleByIndex(number)


def _visible() -> list[tuple[int, Any]]:
    """Each GPU's number, with the handle of its instance if MIG has split it."""
    handles = [if_supported(_handle, number) for number in range(pynvml.nvmlDeviceGetCount())]
    mig_instances = [_instances(handle) if handle else [] for handle in handles]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        # CUDA gives a process one instance of a split GPU, and hides the whole GPUs from it.
        instances = [(number, each[0]) for number, each in enumerate(mig_instances) if each]
        return instances[:1] or [(number, None) for number in range(len(handles))]
    visible = []
    for entry in map(str.strip, chosen.split(",")):
        matches = []
        for number, handle in enumerate(handles):
            if entry == str(number) or (handle and _is_named(handle, entry)):
                matches.append((number, next(iter(mig_instances[number]), None)))
            matches += [(number, each) for each in mig_instances[number] if _is_named(each, entry)]
        if not matches:
            break  # CUDA too stops reading at the first entry that it does not know.
        visible.append(matches[0])
    return visible


def _is_named(handle: Any, entry: str) -> bool:
    uuid = if_supported(pynvml.nvmlDeviceGetUUID, handle) or ""
    return entry.startswith(("GPU-", "MIG-")) and uuid.startswith(entry)


def _instances(handle: Any) -> list[Any]:
    """The MIG instances of a GPU, if it is split into any."""
    if not (if_supported(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0]:
        return []
    places = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    found = (if_supported(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, n) for n in places)
    return [instance for instance in found if instance is not None]


def _describe(number: int, handle: Any) -> Gpu:
    memory = if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle)
    capability = if_supported(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    return Gpu(
        pynvml.nvmlDeviceGetName(handle),
        memory and memory.total,
        memory and memory.free,
        capability and 10 * capability[0] + capability[1],
        if_supported(pynvml.nvmlSystemGetDriverVersion),
        if_supported(pynvml.nvmlDeviceGetNumGpuCores, handle),
        number,
        if_supported(pynvml.nvmlDeviceGetUUID, handle),
    )
