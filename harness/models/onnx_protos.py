"""ONNX's protobuf messages, without the rest of its package, which takes a second to import."""

from importlib import util
from pathlib import Path
from typing import Any

import numpy as np


def _load() -> Any:
    package = util.find_spec("onnx")
    assert package and package.origin
    spec = util.spec_from_file_location(
        "onnx.onnx_ml_pb2", Path(package.origin).with_name("onnx_ml_pb2.py")
    )
    assert spec and spec.loader
    spec.loader.exec_module(module := util.module_from_spec(spec))
    return module


_messages = _load()
FLOAT = _messages.TensorProto.FLOAT
CONTRIB = "com.microsoft"
"""The domain of ONNX Runtime's own operators."""
_OPSETS, _IR_VERSION = {"": 17, CONTRIB: 1}, 8
Message = dict[str, Any]
"""The fields of a message, from which protobuf makes one."""


def tensor(array: np.ndarray, name: str = "") -> Message:
    kind = FLOAT if array.dtype == np.float32 else _messages.TensorProto.INT64
    return {"name": name, "dims": array.shape, "data_type": kind, "raw_data": array.tobytes()}


def attribute(name: str, value: int | np.ndarray) -> Message:
    if isinstance(value, np.ndarray):
        return {"name": name, "type": "TENSOR", "t": tensor(value)}
    return {"name": name, "type": "INT", "i": value}


def floats(name: str) -> Message:
    """An input or output of any shape."""
    return {"name": name, "type": {"tensor_type": {"elem_type": FLOAT}}}


def serialized(graph: Message) -> bytes:
    opsets = [{"domain": domain, "version": version} for domain, version in _OPSETS.items()]
    model = _messages.ModelProto(graph=graph, opset_import=opsets, ir_version=_IR_VERSION)
    return bytes(model.SerializeToString())
