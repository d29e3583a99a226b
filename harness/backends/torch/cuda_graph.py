"""Replays a gradient step as a CUDA graph.

A step is hundreds of small kernels, which a GPU runs much faster than Python can launch them. A
graph launches them all in one call. It holds its inputs' addresses, so each minibatch, the weights
and the learning rate are copied there, and one graph serves every iteration of that size.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from harness.models.ops import Inputs

MAX_BYTES = 512 << 20
"""A graph needs memory of its own for a minibatch and its activations. Above this size, the
kernels take longer than their launches."""

Work = Callable[[], dict[str, Tensor]]


class Capturer:
    """The stream and the memory pool that a process's graphs share, as they never overlap."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        """Deleting a graph can free the stream's cuBLAS workspace, which the others use."""

    def capture(self, work: Work) -> Work:
        """A function that repeats the work, and puts its results in the same tensors each time."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()  # cuBLAS and cuDNN cannot set up during a capture.
            self._graphs.append(graph := torch.cuda.CUDAGraph())
            # After a capture that CUDA refuses, this would not switch back to the first stream.
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                results = work()

        def replay() -> dict[str, Tensor]:
            graph.replay()
            return results

        return replay


@cache
def shared_capturer() -> Capturer:
    return Capturer()


class GraphedProgram:
    def __init__(self, program: Callable[[Inputs], dict[str, Tensor]], example: Inputs) -> None:
        self._inputs = {key: each.clone() for key, each in example.items()}
        self._replay = shared_capturer().capture(partial(program, self._inputs))

    def __call__(self, inputs: Inputs) -> dict[str, Tensor]:
        for key, each in self._inputs.items():
            each.copy_(inputs[key])
        # The next replay, of this graph or of another in the pool, may overwrite the results.
        return {key: each.clone() for key, each in self._replay().items()}
