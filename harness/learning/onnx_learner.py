"""The learner in ONNX Runtime: in blocks that fit a CPU's cache, with a thread for each core.

The blocks' gradients are added in a fixed order, so the threads' timing changes no result.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from harness.learning.batch import Batch, Steps
from harness.learning.learner import Learner
from harness.learning.losses import Losses
from harness.learning.networks import WEIGHTS, BuiltInNetwork
from harness.learning.step import IS_GOING, IS_STEPPING, STATS, minibatch
from harness.models.network import Lengths, places_to_read
from harness.models.onnx.device import OnnxDevice
from harness.models.ops import Inputs, Program
from harness.plan.trial import TrialSpec
from harness.sampling.rollout import Columns, Store

BLOCK_ROWS, BLOCK_SEQUENCES = 3200, 128
"""A recurrent layer multiplies one step of each sequence at a time, so it needs many of them."""
BLOCK_WEIGHTS = 400_000
"""Adam passes over them a dozen times, so the policies of one block have no more between them."""
_PLACES_A_ROW = 8
"""The rest of a row's work takes about as long as so many places of its lists."""
_WORTH_A_THREAD = 5_000_000
"""Below this product of weights and rows, waking a thread costs more than it saves."""

Map = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]


class Cpu(OnnxDevice):
    has_many_rows = True

    def take(self, matrix: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return matrix.take(rows, axis=0)

    def upload_store(self, store: Store) -> Store:
        return store

    def take_stored(self, store: Inputs, rows: np.ndarray) -> Columns:
        return {key: self.take(each, rows) for key, each in store.items()}


class _Block(NamedTuple):
    """Some of the sequences of each step."""

    chosen: Columns
    lengths: list[Lengths]
    """For each step."""


_Group = tuple[slice, list[_Block]]
"""Policies that are run together, and their blocks."""


class OnnxLearner(Learner):
    network: BuiltInNetwork

    def __init__(
        self, spec: TrialSpec, names: Sequence[str], network: BuiltInNetwork, device: Cpu
    ) -> None:
        super().__init__(spec, names, network, device)
        self._threads = spec.plan.learner_threads

    def _evaluate(self, program: Program, batch: Batch) -> tuple[Steps, Columns]:
        steps = self._sorted(batch, batch.every_row(None))

        def evaluate(group: slice, blocks: list[_Block], over_blocks: Map) -> Columns:
            state = {key: each[group] for key, each in self.network.state.items()}
            run = partial(self._run, program, batch, state, 0)
            parts, shape = list(over_blocks(run, blocks)), (group.stop - group.start, time_steps)
            return {
                key: np.concatenate([p[key].reshape(*shape, -1, each.shape[-1]) for p in parts], 2)
                for key, each in parts[0].items()
            }

        time_steps = steps.time_steps
        return steps, self._for_groups(evaluate, self._groups(batch, steps))

    def _stepper(self, batch: Batch, steps: Steps) -> Callable[[range, Columns], np.ndarray]:
        groups, state = self._groups(batch, self._sorted(batch, steps)), self.network.state
        is_stepping = steps.is_stepping()[..., None].astype(np.float32)

        def take_for_group(
            some: range, given: Columns, group: slice, blocks: list[_Block], over_blocks: Map
        ) -> Columns:
            own = {key: each[group] for key, each in (state | given).items()}
            sums = np.zeros((len(own[WEIGHTS]), len(Losses._fields)))
            is_due = (is_stepping[:, group] * own[IS_GOING]).max(axis=(1, 2)).tolist()
            for index in filter(is_due.__getitem__, some):
                if len(blocks) == 1:
                    own |= self._run(self._programs.step, batch, own, index, blocks[0])
                    sums += own.pop(STATS)
                else:
                    run = partial(self._run, self._programs.gradient, batch, own, index)
                    total = reduce(_added, over_blocks(run, blocks))
                    sums += total.pop(STATS)
                    total[IS_STEPPING] = is_stepping[index, group]
                    own |= self.device.run(self._programs.adam, own | total)
                self.progress = index + 1, len(steps)
            return {key: own[key] for key in state} | {STATS: sums}

        def take(some: range, given: Columns) -> np.ndarray:
            after = self._for_groups(partial(take_for_group, some, given), groups)
            stats = after.pop(STATS)
            state.update(after)
            return stats

        return take

    def _run(
        self, program: Program, batch: Batch, state: Columns, index: int, block: _Block
    ) -> Columns:
        chosen = {key: each[index] for key, each in block.chosen.items()}
        inputs = state | minibatch(self.device, batch.tables, chosen)
        return self.device.run(program, inputs, block.lengths[index])

    def _sorted(self, batch: Batch, steps: Steps) -> Steps:
        """Longest lists first, so that later blocks read fewer empty places."""
        if batch.longest_lists is None:
            return steps
        places = batch.longest_lists.sum(axis=1).clip(max=2**15 - 1)
        return steps.sorted_by(-places.astype(np.int16))  # NumPy sorts 16 bits fastest.

    def _groups(self, batch: Batch, steps: Steps) -> list[_Group]:
        items = 0 if batch.longest_lists is None else int(batch.longest_lists.sum(axis=1).mean())
        size = max(BLOCK_SEQUENCES, BLOCK_ROWS // steps.time_steps) // (1 + items) or 1
        most = min(size // steps.width, BLOCK_WEIGHTS // self._size)
        groups = _slices(len(self.names), math.ceil(len(self.names) / max(1, most)))
        # Threads share out the groups if there are enough, and otherwise each group's blocks.
        threads, found = self._threads if len(groups) < self._threads else 1, []
        for group in groups:
            own = steps.part(policies=group)
            busy = max(1, min(threads, own.rows[0].size * self._size // _WORTH_A_THREAD))
            count = min(own.width, busy * math.ceil(own.width / size / busy))
            parts = (own.part(sequences=each) for each in _of_equal_work(batch, own, count))
            found.append((group, [self._block(batch, each) for each in parts]))
        return found

    def _block(self, batch: Batch, steps: Steps) -> _Block:
        spec, lists = self.network.spec, [tuple[int, ...]()] * len(steps)
        if batch.longest_lists is not None:
            by_step = batch.longest_lists[steps.sequences.reshape(len(steps), -1)]
            lists = [places_to_read(spec, each) for each in by_step]
        lengths = [Lengths(steps.time_steps, each) for each in lists]
        return _Block(steps.inputs(has_state=bool(spec.state_size)), lengths)

    def _for_groups(
        self, work: Callable[[slice, list[_Block], Map], Columns], groups: Sequence[_Group]
    ) -> Columns:
        """Joins the groups' results, each of which has a row for each of its policies."""
        pool = ThreadPoolExecutor(max(1, self._threads - 1))
        in_parallel = partial(_shared_out, pool, self._threads) if self._threads > 1 else map
        outer, inner = (map, in_parallel) if len(groups) < self._threads else (in_parallel, map)
        try:
            parts = list(outer(lambda group: work(group[0], group[1], inner), groups))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return {key: np.concatenate([each[key] for each in parts]) for key in parts[0]}


def _shared_out(
    pool: ThreadPoolExecutor, threads: int, work: Callable[[Any], Any], items: Sequence[Any]
) -> list[Any]:
    """This thread works too, so it never waits for another that has yet to get a core."""
    results, left = [None] * len(items), iter(range(len(items)))

    def take_turns() -> None:
        try:
            for index in left:
                results[index] = work(items[index])
        finally:
            list(left)  # After an error, the other threads take no more.

    helpers = [pool.submit(take_turns) for _ in range(min(threads, len(items)) - 1)]
    take_turns()
    for each in helpers:
        if not each.cancel():
            each.result()
    return results


def _added(total: Columns, part: Columns) -> Columns:
    return {key: np.add(each, part[key], out=each) for key, each in total.items()}


def _of_equal_work(batch: Batch, steps: Steps, count: int) -> list[slice]:
    """About so many parts of each step's sequences. Those with longer lists have fewer."""
    if batch.longest_lists is None:
        return _slices(steps.width, count)
    places = batch.longest_lists[steps.sequences[0, :, 0]].sum(axis=2).max(axis=0)
    work = np.cumsum(_PLACES_A_ROW + places, dtype=np.float64)
    ends = work.searchsorted(np.linspace(0, work[-1], count + 1), "right")
    return [slice(a, b) for a, b in pairwise(ends.tolist()) if a < b]


def _slices(size: int, count: int) -> list[slice]:
    return [slice(a, b) for a, b in pairwise(size * index // count for index in range(count + 1))]
