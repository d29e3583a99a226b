"""Finds the numbers in an iteration's result by their names, which have `/` between levels."""

import math
from collections.abc import Iterator
from typing import Any


def metric_value(result: Any, name: str) -> float | None:
    """A key may hold slashes of its own, as that of a nested info does."""
    if not isinstance(result, dict):
        return None
    if name not in result:
        first, _, rest = name.partition("/")
        return metric_value(result.get(first), rest)
    try:
        return float(result[name])
    except (TypeError, ValueError):
        return None


def finite_value(result: dict[str, Any], name: str) -> float | None:
    value = metric_value(result, name)
    return value if value is not None and math.isfinite(value) else None


def metric_names(result: dict[str, Any], prefix: str = "") -> Iterator[str]:
    """The names of the finite numbers."""
    for key, value in result.items():
        if isinstance(value, dict):
            yield from metric_names(value, f"{prefix}{key}/")
        elif not isinstance(value, str) and finite_value(result, key) is not None:
            yield f"{prefix}{key}"


def default_score_key(result: dict[str, Any]) -> str:
    """Where a result has the trainable policies' return, or with self-play the rating."""
    return "default_score" if result.get("score_metric") else "score"


def has_new_score(result: dict[str, Any]) -> bool:
    """Whether the score was measured in this iteration, and not carried over."""
    return result.get("score") is not None and "score_age" not in result
