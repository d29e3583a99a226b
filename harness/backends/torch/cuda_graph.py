"""Replays a gradient step as a CUDA graph.

A step is hundreds of small kernels, which a GPU runs much faster than Python can launch them. A
graph launches them all in one call. It holds the batch's addresses, the shapes and the learning
rate as constants, so each update captures its own.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor

from harness.errors import FastPathError

MIN_STEPS = 8
"""An update with fewer would not win back the time of the capture and the check."""
MAX_BYTES = 512 << 20
"""A graph needs memory of its own for a minibatch and its activations. Above this size, the
kernels take longer than their launches."""
TOLERANCE = 0.01
"""For the distance between a replayed step and a plain one, as a share of the plain one."""

Step = Callable[..., Tensor]
"""Takes a gradient step on a minibatch's indices and weights, and returns the losses."""
Work = Callable[[], Tensor]
T = TypeVar("T")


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
    """A learner's gradient steps. Every graph's first replay is checked against a plain step."""

    def __init__(self, bytes_per_row: int) -> None:
        self._bytes_per_row = bytes_per_row
        self.replays = 0
        self.failure: str | None = None
        """Why it has gone back to plain steps, for good."""

    def run(
        self,
        update: Callable[[Step], T],
        step: Step,
        minibatches: Sequence[Tensor],
        state: Sequence[Sequence[Tensor]],
    ) -> T:
        """`update(step)`, with a replay in place of `step` where that is worth it.

        Each of `minibatches` has an argument of `step` for every step, and the last has a weight
        for each row. `state` is all that a step changes, by kind: weights, moments and so on.
        """
        size = minibatches[-1][0].numel() * self._bytes_per_row
        if self.failure or len(minibatches[0]) < MIN_STEPS or size > MAX_BYTES:
            return update(step)
        arguments, tensors = [each[0].clone() for each in minibatches], list(chain(*state))
        saved, start = [each.detach().clone() for each in tensors], list(map(_flat, state))

        def restore() -> None:
            for tensor, value in zip(tensors, saved, strict=True):
                tensor.detach().copy_(value)
                tensor.grad = None  # A capture that fails leaves some that no kernel has filled.

        def changes(work: Work) -> list[Tensor]:
            found = [work(), *(_flat(kind) - old for kind, old in zip(state, start, strict=True))]
            restore()
            return found

        def replaying(*own: Tensor) -> Tensor:
            for argument, value in zip(arguments, own, strict=True):
                argument.copy_(value)
            self.replays += 1
            return replay()

        plain = partial(step, *arguments)
        expected = changes(partial(shared_capturer().warm_up, plain))
        try:
            replay = shared_capturer().capture(plain, size)
            agrees = _agree(changes(replay), expected)
            result = update(replaying)
            if agrees:  # Asking waits for the GPU, so it is left until the steps are done.
                return result
            raise FastPathError("its result differs from a plain step's")
        except (RuntimeError, FastPathError) as error:
            self.failure = f"CUDA graphs, as {FastPathError.of(error)}"
        restore()
        return update(step)


def _agree(found: Sequence[Tensor], expected: Sequence[Tensor]) -> Tensor:
    pairs = zip(found, expected, strict=True)
    return torch.stack([(a - b).norm() <= TOLERANCE * b.norm() for a, b in pairs]).all()


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.detach().flatten() for each in tensors])
