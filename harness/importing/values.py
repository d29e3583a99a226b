"""RLlib's values in our spelling: its ways to say "unset", "no limit" and "none"."""

import ast
import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

PLACEHOLDER = "FILE.py:CLASS"
_DEPRECATED = -1
_NO_LIMIT = 1e30
"""For a limit that cannot be switched off. It fits float32."""
_UNLIMITED = {
    "vf_clip_param": None,
    "grad_clip": None,
    "clip_rewards": None,
    "clip_param": _NO_LIMIT,
    "vtrace_clip_rho_threshold": _NO_LIMIT,
    "vtrace_clip_pg_rho_threshold": _NO_LIMIT,
}
"""What null and infinity become. Here and below, the keys are our settings' names."""
_ACTIVATIONS = ("fcnet_activation", "conv_activation")
_NULL_COUNTS = {*_UNLIMITED.keys() - {"clip_rewards"}, *_ACTIVATIONS, "minibatch_size"}


def is_unset(value: Any, setting: str = "") -> bool:
    """Whether RLlib stores it for a key that is deprecated, or that is left at its default."""
    name = setting.rpartition(".")[2]
    if value is None:
        return name not in _NULL_COUNTS
    if value == []:
        return name != "fcnet_hiddens"
    is_never = value == 0 and setting in ("evaluation.every", "rllib.environment.clip_rewards")
    return is_never or value in (_DEPRECATED, "auto", {})


def converted(value: Any, setting: str) -> Any:
    return each_of(value, lambda each: _converted(each, setting.rpartition(".")[2]))


def _converted(value: Any, name: str) -> Any:
    if name in _UNLIMITED and (value is None or is_infinite(value)):
        return _UNLIMITED[name]
    if name in _ACTIVATIONS and value in (None, "silu"):
        return "swish" if value else "linear"
    if name == "clip_rewards" and isinstance(value, bool):
        return 1 if value else None
    if name == "conv_filters" and isinstance(value, list):
        return list(map(_square, value))
    is_schedule = name in ("lr", "entropy_coeff") and isinstance(value, list)
    if is_schedule and len(value) == 1 and isinstance(value[0], list) and len(value[0]) == 2:
        return value[0][1]
    return value


def is_infinite(value: Any) -> bool:
    """JSON's `Infinity` is read as text."""
    return value in (math.inf, "inf", "Infinity")


def grid(value: Any) -> Any:
    return value.get("grid_search") if isinstance(value, dict) else None


def each_of(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert a value, or each one of a grid."""
    if isinstance(options := grid(value), list):
        return {"grid_search": list(map(convert, options))}
    return convert(value)


def model_fields(value: Any) -> Any:
    """A params.json has a DefaultModelConfig as the text of its repr."""
    if isinstance(value, str) and value.startswith("DefaultModelConfig("):
        with suppress(SyntaxError, ValueError, RecursionError):
            call = ast.parse(value, mode="eval").body
            if isinstance(call, ast.Call):
                return {each.arg: ast.literal_eval(each.value) for each in call.keywords}
    return value


def _square(layer: Any) -> Any:
    """RLlib gives a kernel as [height, width]."""
    if not isinstance(layer, list):
        return layer
    return [
        part[0] if isinstance(part, list) and part and part == part[:1] * len(part) else part
        for part in layer
    ]


def code_reference(name: str, folder: Path) -> str:
    """`module.Class` as `module:Class`, or as a file if it lies in `folder`. Others are kept."""
    name = re.sub(r"^<class '(.*)'>$", r"\1", name)
    module, _, last = name.rpartition(".")
    if not (module and all(part.isidentifier() for part in name.split("."))):
        return name
    file = folder.joinpath(*module.split(".")).with_suffix(".py")
    # The translation may be saved anywhere, and the working directory is searched anyway.
    if file.is_file() and folder.resolve() != Path.cwd():
        return f"{file.resolve()}:{last}"
    return f"{module}:{last}"
