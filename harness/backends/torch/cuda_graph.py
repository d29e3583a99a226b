"""Replays a gradient step as a CUDA graph.

A step is hundreds of small kernels, which a GPU runs much faster than Python can launch them. A
graph launches them all in one call. It holds the batch's addresses, the shapes and the learning
rate as constants, so each update captures its own.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

MIN_STEPS = 4
"""An update with fewer would not win back the time of the capture."""
MAX_BYTES = 512 << 20
"""A graph needs memory of its own for a minibatch and its activations. Above this size, the
kernels take longer than their launches."""
TOLERANCE = 0.01
"""For the distance between a replayed step and a plain one, as a share of the plain one."""

Step = Callable[[Tensor, Tensor], Tensor]
"""Takes a gradient step on a minibatch's indices and weights, and returns the losses."""
Work = Callable[[], Tensor]


class Capturer:
    """The stream and the memory pool that a process's graphs share, as they never overlap."""

    def __init__(self) -> None:
        self._stream, self._largest = torch.cuda.Stream(), 0
        self._last: torch.cuda.CUDAGraph | None = None
        """The pool lasts only as long as a graph that uses it."""
        self._before_last: torch.cuda.CUDAGraph | None = None
        """Deleting a graph can free the stream's cuBLAS workspace, which the last one uses."""

    def warm_up(self, work: Work) -> Tensor:
        """Run on the capture's stream, as cuBLAS and cuDNN cannot set up during a capture."""
        self._before_last = None
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = work()
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def capture(self, work: Work, size: int) -> Work:
        """A function that repeats the work, which is not run now."""
        if size > self._largest:  # The pool would keep its smaller blocks beside the new ones.
            self._largest, self._last = size, None
            torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        # The context manager torch.cuda.graph would empty the cache at every update.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._last and self._last.pool(), "thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
        self._before_last, self._last = self._last, graph

        def replay() -> Tensor:
            graph.replay()
            return result.clone()

        return replay


@cache
def shared_capturer() -> Capturer:
    return Capturer()


class GraphedSteps:
    """One policy's gradient steps. The first replay is checked against a plain step."""

    def __init__(self, parameters: Sequence[Tensor], bytes_per_row: int) -> None:
        self._parameters, self._bytes_per_row = parameters, bytes_per_row
        self.replays = 0
        self.failure: str | None = None
        """Why it has gone back to plain steps, for good."""

    def run(
        self, step: Step, indices: Tensor, weights: Tensor, optimizer_state: Sequence[Tensor]
    ) -> Iterator[Tensor]:
        """Take a step each time that the caller asks for its losses."""
        size = weights[0].numel() * self._bytes_per_row
        if self.failure or len(indices) < MIN_STEPS or size > MAX_BYTES:
            yield from map(step, indices, weights)
            return
        chosen, row_weights = indices[0].clone(), weights[0].clone()

        def plain() -> Tensor:
            return step(chosen, row_weights)

        yield shared_capturer().warm_up(plain)
        replay = self._capture(plain, size)
        for own_indices, own_weights in zip(indices[1:], weights[1:], strict=True):
            chosen.copy_(own_indices)
            row_weights.copy_(own_weights)
            if self.failure:
                yield plain()
            elif self.replays:
                self.replays += 1
                yield replay()
            else:
                yield self._checked(replay, plain, optimizer_state)

    def _capture(self, plain: Work, size: int) -> Work:
        try:
            return shared_capturer().capture(plain, size)
        except RuntimeError as error:
            self.failure = str(error).partition("\n")[0][:200].rstrip(".")
            for parameter in self._parameters:
                parameter.grad = None  # No kernel has filled these.
            return plain

    def _checked(self, replay: Work, plain: Work, optimizer_state: Sequence[Tensor]) -> Tensor:
        """Take the step both ways from the same state, and keep the plain result."""
        # Adam's step ignores the scale of a gradient, but its moments do not.
        moments = [each for each in optimizer_state if each.ndim]
        tensors = [each.detach() for each in (*self._parameters, *optimizer_state)]
        saved, start = [each.clone() for each in tensors], (_flat(self._parameters), _flat(moments))

        def changes(work: Work) -> tuple[Tensor, Tensor, Tensor]:
            for tensor, value in zip(tensors, saved, strict=True):
                tensor.copy_(value)
            return work(), _flat(self._parameters) - start[0], _flat(moments) - start[1]

        found, expected = changes(replay), changes(plain)
        pairs = zip(found, expected, strict=True)
        if all((ours - theirs).norm() <= TOLERANCE * theirs.norm() for ours, theirs in pairs):
            self.replays += 1
        else:
            self.failure = "its result differs from a plain step's"
        return expected[0]


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.detach().flatten() for each in tensors])
