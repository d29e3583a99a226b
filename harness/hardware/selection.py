"""Chooses among the GPUs that work."""

from collections.abc import Sequence

from harness.hardware.inventory import Gpu

GIB = 1 << 30
GPU_MEMORY_PER_TRIAL = 2 * GIB
LARGEST_DISPLAY_GPU = 4 * GIB


def select(gpus: Sequence[Gpu]) -> tuple[list[Gpu], list[str]]:
    """The GPUs to train on, strongest first, and why each other one is left out.

    Ray treats all GPUs alike, so a sweep's trials would all be held to the smallest one's memory.
    """
    kept, reasons = list(gpus), []
    for reason_against in (_too_full, _too_small, _too_slow):
        verdicts = [(gpu, reason_against(gpu, kept)) for gpu in kept]
        kept = [gpu for gpu, reason in verdicts if not reason]
        reasons += [
            f"{gpu.label} is left out: {reason}. CUDA_VISIBLE_DEVICES={gpu.number} trains on it."
            for gpu, reason in verdicts
            if reason
        ]
    # WSL2 may withhold memory or cores, and that sort is then skipped. The last sort counts most.
    if all(gpu.memory for gpu in kept):
        kept.sort(key=lambda gpu: gpu.memory or 0, reverse=True)
    if all(gpu.cores for gpu in kept):
        kept.sort(key=_speed, reverse=True)
    kept.sort(key=_is_busy)
    return kept, reasons


def _speed(gpu: Gpu) -> int:
    """CUDA cores, doubled for the A100, which counts half as many per SM as its contemporaries."""
    return (gpu.cores or 0) * (2 if gpu.capability == 80 else 1)


def _is_busy(gpu: Gpu) -> bool:
    return gpu.free_memory is not None and gpu.free_memory < (gpu.memory or 0) / 2


def _too_full(gpu: Gpu, gpus: Sequence[Gpu]) -> str | None:
    most_free = max(each.free_memory or 0 for each in gpus)
    if gpu.free_memory is None or not gpu.free_memory < GPU_MEMORY_PER_TRIAL <= most_free:
        return None
    return f"it has {gpu.free_memory / GIB:.1f} GiB free, and another has {most_free / GIB:.1f}"


def _too_small(gpu: Gpu, gpus: Sequence[Gpu]) -> str | None:
    largest = max(each.memory or 0 for each in gpus)
    # GPUs report a little less than their nominal memory, so "twice as much" is tested as 1.9.
    if not gpu.memory or gpu.memory > min(LARGEST_DISPLAY_GPU, largest / 1.9):
        return None
    return f"it has {gpu.memory / GIB:.1f} GiB of memory, and another has {largest / GIB:.1f}"


def _too_slow(gpu: Gpu, gpus: Sequence[Gpu]) -> str | None:
    fastest = max(gpus, key=_speed)
    if not gpu.cores or _speed(gpu) >= _speed(fastest) / 8:
        return None
    return f"it has {gpu.cores:,} CUDA cores, and another has {fastest.cores:,}"
