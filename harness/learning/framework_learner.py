"""The learner in PyTorch or TensorFlow. On a GPU, its gradient step is compiled once."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from harness.errors import FastPathError
from harness.learning.batch import Batch, Steps
from harness.learning.custom import CustomNetwork
from harness.learning.learner import Learner
from harness.learning.losses import Losses
from harness.learning.networks import Framework, Network
from harness.learning.step import MEANS, STATS, minibatch
from harness.models.network import Lengths, places_to_read
from harness.models.ops import Array, Inputs, Program
from harness.plan.trial import TrialSpec
from harness.runners.gpu_acting import is_close
from harness.sampling.rollout import Columns, Rollout

_MINIBATCHES_PER_PASS = 4
"""A forward pass keeps no activations, so it has room for several minibatches at once."""
_IMAGES_PER_PASS = 512
"""As floats, with their temporaries, they take ten times their size."""
_FIRST_ROOM, _LATER_ROOM = 1.125, 1.5
"""A compiled step has room for more sequences than it first gets, as agents come and go."""
_LATER_TIME_STEPS, _MOST_TIME_STEPS = 1.25, 1.5
"""As multiples of the longest sequence: what a later program is built for, and what one may pad."""
_STEPS_PER_CALL = 64
"""Progress is seen between calls."""


class FrameworkLearner(Learner):
    device: Framework

    def __init__(
        self, spec: TrialSpec, names: Sequence[str], network: Network, device: Framework
    ) -> None:
        super().__init__(spec, names, network, device)
        # A custom model's Python may do something else at each step, which a graph would miss.
        self._compiles = spec.paths.compiles_on_gpu and not isinstance(network, CustomNetwork)
        self._has_whole_lists = bool(spec.plan.gpus or self._compiles)
        self.failure = device.failure_for(network.spec) if network.spec else None
        self._max_seq_len = spec.experiment.settings_of(names[0]).model.max_seq_len
        self._built: defaultdict[str, list[Lengths]] = defaultdict(list)
        """What each program has been run with, in order."""
        self._widths: dict[Lengths, int] = {}
        """Of the compiled steps."""
        self._proven: set[Hashable] = set()
        self._no_stats = device.upload(np.zeros((len(names), len(Losses._fields)), np.float32))

    def load(self, rollouts: Mapping[str, Rollout]) -> Batch:
        batch = super().load(rollouts)
        if isinstance(network := self.network, CustomNetwork):
            network.row_shapes = batch.tables.shapes
            # A final row can make a sequence longer than a custom model takes.
            if len(too_long := np.flatnonzero(batch.lengths > network.max_seq_len)):
                steps = batch.without_final_rows(too_long)
                _, states = self._forward(network.states_after, batch, steps)
                batch.split_off_final_rows(too_long, states)
        return batch

    def _evaluate(self, program: Program, batch: Batch) -> tuple[Steps, Columns]:
        training, rows = self.training, int(batch.lengths.sum()) // len(self.names)
        size = math.ceil(rows / training.minibatch_count(max(1, rows)))
        size = min(size, _IMAGES_PER_PASS) if batch.has_images else size * _MINIBATCHES_PER_PASS
        return self._forward(program, batch, batch.every_row(size))

    def _forward(self, program: Program, batch: Batch, steps: Steps) -> tuple[Steps, Columns]:
        device, lengths = self.device, self._lengths_for(program, batch, steps)
        steps = steps.padded(lengths.time_steps, steps.width)
        chosen, outputs = self._upload(steps), []
        with self.network.learning(), device.threads_for(self._size * steps.rows[0].size):
            for index in range(len(steps)):
                own = minibatch(device, batch.tables, {k: v[index] for k, v in chosen.items()})
                outputs.append(device.run(program, self.network.state | own, lengths))
        return steps, {k: np.stack([device.download(o[k]) for o in outputs]) for k in outputs[0]}

    def _stepper(
        self, batch: Batch, steps: Steps
    ) -> Callable[[range, dict[str, Array]], np.ndarray]:
        device, state, program = self.device, self.network.state, self._programs.step
        is_compiled = self._is_worth_compiling(steps)
        lengths, width = self._lengths_for(program, batch, steps, is_compiled), steps.width
        if is_compiled:
            if width > (before := self._widths.get(lengths, 0)):
                self._widths[lengths] = math.ceil(width * (_LATER_ROOM if before else _FIRST_ROOM))
            width = self._widths[lengths]
        chosen = self._upload(steps.padded(lengths.time_steps, width))

        def loop(some: range, inputs: Inputs, *, is_compiled: bool) -> dict[str, Array]:
            arguments = program, inputs, batch.tables, chosen, some, lengths
            return device.loop(*arguments, is_compiled=is_compiled)

        def take(some: range, given: dict[str, Array]) -> np.ndarray:
            inputs = state | given | {STATS: self._no_stats}
            with self.network.learning(), device.threads_for(self._size * steps.rows[0].size):
                if is_compiled and not self.failure:
                    self._prove((lengths, width, *batch.tables.columns), loop, inputs)
                for start in some[::_STEPS_PER_CALL]:
                    stop = min(some.stop, start + _STEPS_PER_CALL)
                    is_fast = is_compiled and not self.failure
                    inputs = loop(range(start, stop), inputs, is_compiled=is_fast)
                    self.progress = stop, len(steps)
            state.update((key, inputs[key]) for key in list(state))
            return device.download(inputs[STATS])

        return take

    def _after_update(self, batch: Batch, steps: Steps) -> None:
        if isinstance(network := self.network, CustomNetwork) and network.has_statistics:
            lengths = self._lengths_for(self._programs.step, batch, steps)
            chosen = self._upload(steps.padded(lengths.time_steps, steps.width))
            program, every = network.update_statistics, range(len(steps))
            with self.device.threads_for(self._size * steps.rows[0].size):
                self.device.loop(
                    program, {}, batch.tables, chosen, every, lengths, is_compiled=False
                )

    def _is_worth_compiling(self, steps: Steps) -> bool:
        network, rows = self.network.spec, steps.time_steps * steps.width
        if not (self._compiles and network) or self.failure:
            return False
        return self.device.can_compile(network, len(self.names), rows)

    def _prove(self, key: Hashable, loop: Callable[..., dict[str, Array]], inputs: Inputs) -> None:
        """Compare a newly compiled step with a plain one. Neither changes the state."""
        if key in self._proven:
            return
        self._proven.add(key)

        def changes(*, is_compiled: bool) -> list[np.ndarray]:
            # Adam's step ignores the scale of a gradient, but its moments do not.
            after = loop(range(1), inputs, is_compiled=is_compiled)
            return [self.device.download(after[key] - inputs[key]) for key in (MEANS, STATS)]

        expected = changes(is_compiled=False)
        try:
            if not all(map(is_close, changes(is_compiled=True), expected)):
                raise FastPathError("its result differs from a plain step's")
        except Exception as error:  # The compilers' errors have no common base.
            self.failure = f"{self.device.compiler}, as {FastPathError.of(error)}"

    def _lengths_for(
        self, program: Program, batch: Batch, steps: Steps, is_compiled: bool = False
    ) -> Lengths:
        """They have room to spare, so that a program is seldom built again."""
        built, time_steps = self._built[program.__name__], steps.time_steps
        if built and (is_compiled or self.device.is_traced):
            fitting = [n for n, _ in built if time_steps <= n <= time_steps * _MOST_TIME_STEPS]
            roomy = min(int(time_steps * _LATER_TIME_STEPS), max(time_steps, self._max_seq_len))
            time_steps = min(fitting, default=roomy)
        lists: tuple[int, ...] = ()
        if self.network.spec and batch.longest_lists is not None and not self._has_whole_lists:
            lists = places_to_read(self.network.spec, batch.longest_lists)
            lists = tuple(map(max, lists, built[-1].lists)) if built else lists
        if (lengths := Lengths(time_steps, lists)) not in built:
            built.append(lengths)
        return lengths

    def _upload(self, steps: Steps) -> dict[str, Array]:
        inputs = steps.inputs(has_state=bool(self.network.state_keys))
        return {key: self.device.upload(each) for key, each in inputs.items()}
