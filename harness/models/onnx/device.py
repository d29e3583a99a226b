"""Runs a program on the CPU as one call into ONNX Runtime, or writes it as a file.

A small network's operations are so short that a framework's overhead for each would dominate. A
program takes milliseconds to build, and other threads can run while it does its work.
"""

import os
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from harness.models.onnx.graph import Graph
from harness.models.onnx.nodes import Value
from harness.models.onnx.protos import described, serialized
from harness.models.ops import Inputs, Program

# It reads this as it is imported, and would otherwise report its use to its makers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

onnxruntime.disable_telemetry_events()
_ERRORS_ONLY = 3
_MOST_PLANS = 64
"""A plan of a run's memory spares each node an allocation, under a lock that all threads share. A
session keeps one for each shape that it has seen, so after this many shapes it does without."""
# There is a session for each length of sequence or list, and each would keep its own peak memory.
onnxruntime.create_and_register_allocator(
    onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    ),
    onnxruntime.OrtArenaCfg({}),
)


class OnnxDevice:
    name = "cpu"
    has_many_rows = False
    """Whether its programs are laid out for minibatches: see `Nodes`."""

    def __init__(self, constants: Inputs | None = None) -> None:
        """Its programs get the `constants` among their inputs, and are optimised for those."""
        self._constants = constants or {}
        self._sessions: dict[Hashable, _Session] = {}

    def upload(self, array: np.ndarray) -> np.ndarray:
        return array

    download = upload

    def run(self, program: Program, inputs: Inputs, *options: Hashable) -> dict[str, np.ndarray]:
        # The key has the inputs' names, as a mask can first appear in mid-run.
        key = program, options, len(next(iter(inputs.values()))), *inputs
        if (session := self._sessions.get(key)) is None:
            graph = Graph(has_many_rows=self.has_many_rows)
            session = _Session(graph, program, inputs, self._constants, options)
            self._sessions[key] = session
        return session.run(inputs)


class _Session:
    def __init__(
        self,
        graph: Graph,
        program: Program,
        example: Inputs,
        constants: Inputs,
        options: tuple[Hashable, ...],
    ) -> None:
        inputs = {}
        for name, array in example.items():
            shape = len(array), *[None] * (array.ndim - 2), array.shape[-1]
            inputs[name] = Value(graph, name, shape, array.dtype == np.float32)
        fixed = {key: graph.constant(each) for key, each in constants.items()}
        outputs = program(graph, inputs | fixed, *options)
        self._keys, self._outputs = list(outputs), [each.name for each in outputs.values()]
        model, self._inputs = graph.model(self._outputs, inputs)
        model["input"] = [described(name, example[name].dtype) for name in self._inputs]
        model["output"] = list(map(described, dict.fromkeys(self._outputs)))
        self._model, self._is_optimised = serialized(model), bool(constants)
        self._with_rows = next((n for n in self._inputs if example[n].ndim > 2), None)
        self._planned: set[tuple[int, ...]] = set()
        self._session = self._started(has_plans=True)

    def run(self, inputs: Inputs) -> dict[str, np.ndarray]:
        if name := self._with_rows:
            self._planned.add(inputs[name].shape)
            if len(self._planned) > _MOST_PLANS:
                self._with_rows, self._session = None, self._started(has_plans=False)
        outputs = self._session.run(self._outputs, {name: inputs[name] for name in self._inputs})
        return dict(zip(self._keys, outputs, strict=True))

    def _started(self, *, has_plans: bool) -> Any:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, _ERRORS_ONLY
        if not self._is_optimised:
            settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.enable_mem_pattern = has_plans
        # This keeps the nodes' order. Its own order leaves results until they are out of the cache.
        settings.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        settings.add_session_config_entry("session.use_env_allocators", "1")
        return onnxruntime.InferenceSession(
            self._model, settings, providers=["CPUExecutionProvider"]
        )


def export(program: Program, widths: Mapping[str, int], weights: Mapping[str, np.ndarray]) -> bytes:
    """A file of standard operators, whose inputs and outputs have a row for each agent."""
    graph = Graph()
    inputs = {name: Value(graph, name, (None, width)) for name, width in widths.items()}
    outputs = program(graph, inputs | {key: graph.constant(each) for key, each in weights.items()})
    for name, value in outputs.items():
        graph.name(value, name)
    model, _ = graph.model(list(outputs), inputs)
    for side, values in (("input", inputs), ("output", outputs)):
        model[side] = [described(name, width=each.shape[-1]) for name, each in values.items()]
    return serialized(model)
