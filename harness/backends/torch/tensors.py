"""Between NumPy arrays and tensors, and how many threads work on them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from harness.runs.checkpoint import Arrays


def to_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    return {key: tensor.detach().cpu().numpy().copy() for key, tensor in tensors.items()}


def to_tensors(arrays: Arrays) -> dict[str, Tensor]:
    return {key: torch.tensor(array) for key, array in arrays.items()}


def device_name(device: torch.device) -> str:
    return f"gpu:{device.index}" if device.type == "cuda" else "cpu"


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """On the CPU it shares the array's memory, unless that is Ray's, which is read-only."""
    if isinstance(array, Tensor):
        return array
    return torch.from_numpy(array if array.flags.writeable else array.copy()).to(device)


@contextmanager
def single_threaded() -> Iterator[None]:
    """For small operations, each of which would otherwise wait for every thread to be scheduled."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
