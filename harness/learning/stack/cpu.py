"""A stack's arithmetic on the CPU, in blocks that fit its cache, with a thread for each core.

The blocks' gradients are added in a fixed order, so the threads' timing changes no result.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np

from harness.learning.interfaces import LOSS_STATS
from harness.learning.stack.batch import Steps
from harness.learning.stack.learner import Updated
from harness.learning.stack.step import (
    ADAM_STATE,
    COEFFICIENTS,
    GRADIENT,
    IS_STEPPING,
    MEANS,
    SQUARES,
    WEIGHTS,
    StackStep,
)
from harness.models.onnx_program import OnnxProgram
from harness.runs.checkpoint import Arrays
from harness.sampling.rollout import Columns

BLOCK_ROWS, BLOCK_SEQUENCES = 3200, 128
"""A recurrent layer multiplies one step of each sequence at a time, so it needs many of them."""
BLOCK_WEIGHTS = 400_000
"""Adam passes over them a dozen times, so the policies of one block have no more between them."""
_WORTH_A_THREAD = 5_000_000
"""Below this product of weights and rows, waking a thread costs more than it saves."""

Map = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]


class CpuDevice:
    name, failure = "cpu", None

    def __init__(self, step: StackStep, threads: int) -> None:
        self._step, self._threads = step, threads
        self._programs: dict[tuple[Any, ...], OnnxProgram] = {}

    def evaluate(self, weights: Arrays, columns: Columns, steps: Steps) -> list[np.ndarray]:
        def evaluate(block: Steps) -> list[np.ndarray]:
            inputs = weights | self._minibatch(columns, block.inputs(), 0)
            outputs = self._run(self._step.evaluate, inputs, steps.time_steps)
            return [each.reshape(*block.rows.shape[2:], -1) for each in outputs]

        with self._threaded() as in_parallel:
            parts = in_parallel(evaluate, self._blocks(steps, self._threads))
            return [np.concatenate(each, axis=1) for each in zip(*parts, strict=True)]

    def update(
        self, state: Arrays, columns: Columns, steps: Steps, on_step: Callable[[], None]
    ) -> Updated:
        """Threads share out the policies if there are enough, and otherwise each minibatch."""
        policies, size = len(state[WEIGHTS]), steps.rows.shape[3]
        most = min(self._block_size(steps) // size, BLOCK_WEIGHTS // self._step.parameters.size)
        groups = _slices(policies, math.ceil(policies / max(1, most)))
        with self._threaded() as in_parallel:
            is_by_policy = len(groups) >= self._threads
            within: tuple[Map, int] = (map, 1) if is_by_policy else (in_parallel, self._threads)

            def update(group: slice) -> Updated:
                own = {key: values[group] for key, values in state.items()}
                count = on_step if group is groups[0] else lambda: None
                taken = steps.part(policies=group).run(
                    lambda some: self._take(own, columns, some, count, *within)
                )
                return Updated(own[WEIGHTS], own[MEANS], own[SQUARES], *taken)

            parts = (in_parallel if is_by_policy else map)(update, groups)
            return Updated(*map(np.concatenate, zip(*parts, strict=True)))

    def _take(
        self,
        state: Arrays,
        columns: Columns,
        steps: Steps,
        on_step: Callable[[], None],
        over_blocks: Map,
        threads: int,
    ) -> np.ndarray:
        blocks = [block.inputs() for block in self._blocks(steps, threads)]
        is_stepping = steps.is_stepping()[..., None].astype(np.float32)
        sums = np.zeros((len(state[WEIGHTS]), len(LOSS_STATS)))

        def gradient(index: int, block: Columns) -> list[np.ndarray]:
            inputs = self._minibatch(columns, block, index)
            inputs |= {key: state[key] for key in (WEIGHTS, COEFFICIENTS)}
            return self._run(self._step.gradient, inputs, steps.time_steps)

        for index in np.flatnonzero(is_stepping.any(axis=(1, 2))).tolist():
            total, stats = reduce(_added, over_blocks(partial(gradient, index), blocks))
            inputs = state | {GRADIENT: total, IS_STEPPING: is_stepping[index]}
            state.update(zip(ADAM_STATE, self._run(self._step.adam, inputs), strict=True))
            sums += stats
            on_step()
        return sums

    def _minibatch(self, columns: Columns, block: Columns, index: int) -> Columns:
        chosen = {key: each[index] for key, each in block.items()}
        return self._step.minibatch(lambda values, rows: values.take(rows, 0), columns, chosen)

    def _run(self, method: Callable[..., Any], inputs: Columns, *options: int) -> list[np.ndarray]:
        key = method.__name__, options, *inputs  # A policy's first mask adds a column.
        if key not in self._programs:
            self._programs[key] = OnnxProgram(
                lambda ops, traced: method(ops, traced, *options), inputs
            )
        return self._programs[key](inputs)

    def _block_size(self, steps: Steps) -> int:
        """In sequences."""
        return max(BLOCK_SEQUENCES, BLOCK_ROWS // steps.time_steps)

    def _blocks(self, steps: Steps, threads: int) -> list[Steps]:
        size, work = steps.rows.shape[3], steps.rows[0].size * self._step.parameters.size
        threads = max(1, min(threads, work // _WORTH_A_THREAD))
        count = threads * math.ceil(size / self._block_size(steps) / threads)
        return [steps.part(sequences=each) for each in _slices(size, min(size, count))]

    @contextmanager
    def _threaded(self) -> Iterator[Map]:
        pool = ThreadPoolExecutor(self._threads)
        try:
            yield lambda work, items: (pool.map if len(items) > 1 < self._threads else map)(
                work, items
            )
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _slices(size: int, count: int) -> list[slice]:
    return [slice(a, b) for a, b in pairwise(size * index // count for index in range(count + 1))]


def _added(total: list[np.ndarray], part: list[np.ndarray]) -> list[np.ndarray]:
    return [np.add(ours, theirs, out=ours) for ours, theirs in zip(total, part, strict=True)]
