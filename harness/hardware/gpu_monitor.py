"""Reads a GPU's utilisation and memory while a trial trains."""

import threading
from contextlib import suppress
from statistics import fmean

import pynvml

from harness.hardware import nvml

SECONDS_BETWEEN_READINGS = 0.1


class GpuMonitor:
    """Watches the first visible GPU. The figures are the whole GPU's, whoever else uses it."""

    def __init__(self) -> None:
        self._readings: list[dict[str, float]] = []
        self._done = threading.Event()
        self._gpu = None
        with suppress(pynvml.NVMLError, IndexError):
            pynvml.nvmlInit()
            self._gpu = nvml.first_visible_handle()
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
        if rates := nvml.if_supported(pynvml.nvmlDeviceGetUtilizationRates, self._gpu):
            reading["utilisation"] = float(rates.gpu)
        if memory := nvml.if_supported(pynvml.nvmlDeviceGetMemoryInfo, self._gpu):
            reading["memory_mib"] = memory.used / 2**20
        return reading
