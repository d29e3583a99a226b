"""Variables as a checkpoint's arrays, which are keyed by position: Keras's names are not stable."""

from collections.abc import Sequence
from typing import Any

from harness.runs.checkpoint import Arrays


def to_arrays(variables: Sequence[Any]) -> Arrays:
    return {f"{index:04d}": variable.numpy() for index, variable in enumerate(variables)}


def assign(variables: Sequence[Any], arrays: Arrays) -> None:
    for variable, key in zip(variables, sorted(arrays), strict=True):
        variable.assign(arrays[key])
