"""Runs a function of arrays on the CPU as one call into ONNX Runtime.

A small network's operations are so short that a framework's overhead for each would dominate. This
takes milliseconds to compile, and other threads can run while it does its work.
"""

import os
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from harness.models.onnx_graph import Graph, Value
from harness.models.onnx_protos import floats, serialized
from harness.models.ops import Array, Ops

# It reads this as it is imported, and would otherwise report its use to its makers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

onnxruntime.disable_telemetry_events()

Function = Callable[[Ops, Mapping[str, Array]], Sequence[Array]]
_ERRORS_ONLY = 3


class OnnxProgram:
    def __init__(self, function: Function, example: Mapping[str, np.ndarray]) -> None:
        """Later inputs may differ from the example in any size but the last. All are float32."""
        graph = Graph()
        inputs = {
            name: Value(graph, name, (*[None] * (array.ndim - 1), array.shape[-1]))
            for name, array in example.items()
        }
        outputs = function(graph, inputs)
        self._outputs = [each.name for each in outputs]
        model = {
            "name": "program",
            "node": graph.nodes_for(outputs),
            "input": map(floats, inputs),
            "output": map(floats, dict.fromkeys(self._outputs)),
            "initializer": graph.constants.values(),
        }
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, _ERRORS_ONLY
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # It would keep a plan for each shape that it has seen, and reuse cached memory less.
        options.enable_mem_pattern = False
        self._session = onnxruntime.InferenceSession(
            serialized(model), options, providers=["CPUExecutionProvider"]
        )

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        results: list[np.ndarray] = self._session.run(self._outputs, inputs)
        return results
