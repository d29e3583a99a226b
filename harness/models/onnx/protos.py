"""ONNX's protobuf messages. The rest of its package would add 0.4 s to every start."""

from importlib import util
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike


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
_TYPES = {"float32": "FLOAT", "float64": "DOUBLE"}
Message = dict[str, Any]
"""The fields of a message, from which protobuf makes one."""


def _type(dtype: DTypeLike) -> int:
    name = np.dtype(dtype).name
    return getattr(_messages.TensorProto, _TYPES.get(name, name.upper()))


def tensor(array: np.ndarray, name: str) -> Message:
    kind = _type(array.dtype)
    return {"name": name, "dims": array.shape, "data_type": kind, "raw_data": array.tobytes()}


def attribute(name: str, value: int | list[int] | np.ndarray) -> Message:
    if isinstance(value, np.ndarray):
        return {"name": name, "type": "TENSOR", "t": tensor(value, "")}
    if isinstance(value, list):
        return {"name": name, "type": "INTS", "ints": value}
    return {"name": name, "type": "INT", "i": value}


def described(name: str, dtype: DTypeLike = np.float32, width: int | None = None) -> Message:
    """An input or output: of any shape, or with a row of that width for each agent."""
    kind: Message = {"elem_type": _type(dtype)}
    if width is not None:
        kind["shape"] = {"dim": [{"dim_param": "agents"}, {"dim_value": width}]}
    return {"name": name, "type": {"tensor_type": kind}}


def serialized(graph: Message) -> bytes:
    domains = sorted({node["domain"] for node in graph["node"]})
    opsets = [{"domain": domain, "version": _OPSETS[domain]} for domain in domains]
    model = _messages.ModelProto(graph=graph, opset_import=opsets, ir_version=_IR_VERSION)
    return bytes(model.SerializeToString())
