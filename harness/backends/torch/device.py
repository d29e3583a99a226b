"""PyTorch on the CPU or on a GPU."""

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from harness.backends.torch.cuda_graph import MAX_BYTES, GraphedProgram
from harness.backends.torch.ops import ops
from harness.learning.networks import Tables
from harness.learning.step import STATS, minibatch
from harness.models.network import Lengths
from harness.models.ops import Inputs, Program
from harness.models.spec import NetworkSpec
from harness.sampling.rollout import Store

_SMALL_PASS = 1_000_000
"""Below this many multiplications, waking more threads costs more than it saves."""


class TorchDevice:
    compiler = "CUDA graphs"
    is_traced = False

    def __init__(self, device: torch.device | str) -> None:
        self._device = torch.device(device)
        self.name = f"gpu:{self._device.index}" if self._device.type == "cuda" else "cpu"
        self.graphs: dict[Hashable, GraphedProgram] = {}

    def upload(self, array: np.ndarray) -> Tensor:
        return to_device(array, self._device)

    def download(self, array: Tensor) -> np.ndarray:
        return array.detach().cpu().numpy()

    def take(self, matrix: Tensor, rows: Tensor) -> Tensor:
        return torch.embedding(matrix, rows)  # As `matrix[rows]`, and faster.

    def upload_store(self, store: Store) -> dict[str, Tensor]:
        return {key: self.upload(each) for key, each in store.items()}

    def take_stored(self, store: Inputs, rows: Tensor) -> dict[str, Tensor]:
        return {key: self.take(each, rows) for key, each in store.items()}

    @torch.no_grad()
    def run(self, program: Program, inputs: Inputs, *options: Hashable) -> dict[str, Tensor]:
        return program(ops, inputs, *options)

    @torch.no_grad()
    def loop(
        self,
        program: Program,
        state: Inputs,
        tables: Tables,
        chosen: Inputs,
        steps: range,
        lengths: Lengths,
        *,
        is_compiled: bool,
    ) -> dict[str, Tensor]:
        state = dict(state)
        for index in steps:
            inputs = state | minibatch(self, tables, {k: v[index] for k, v in chosen.items()})
            if is_compiled:
                key = lengths, *((name, each.shape) for name, each in inputs.items())
                if key not in self.graphs:
                    self.graphs[key] = GraphedProgram(lambda x: program(ops, x, lengths), inputs)
                after = self.graphs[key](inputs)
            else:
                after = program(ops, inputs, lengths)
            state |= {k: state[k] + each if k == STATS else each for k, each in after.items()}
        return state

    def can_compile(self, network: NetworkSpec, policies: int, rows: int) -> bool:
        numbers = network.activations + network.spaces.size
        return policies * rows * numbers * torch.float32.itemsize <= MAX_BYTES

    def failure_for(self, network: NetworkSpec) -> None:
        return None

    def threads_for(self, work: int) -> AbstractContextManager[None]:
        return single_threaded() if work < _SMALL_PASS else nullcontext()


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
