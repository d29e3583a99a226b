"""Limits how many names a trial's own metrics may have over its life.

Every name is a column, a plot and a series in each tracker. Names that hold an id never end.
"""

from collections import defaultdict
from typing import Any

from harness.config import Experiment
from harness.envs.vector.info_sums import MAX_INFO_KEYS
from harness.runs.result import Result

_FOR_RECURRING = 100
"""More names, for those that come in two results running. Ids that come once leave these free."""


class MetricLimit:
    def __init__(self, experiment: Experiment) -> None:
        named = (each.metric for each in (experiment.score, experiment.curriculum) if each)
        self._named = {name.removeprefix("evaluation/") for name in named}
        self._admitted: dict[tuple[str, bool], set[str]] = defaultdict(set)
        """By their section, and by whether they are nested."""
        self._refused: dict[str, set[str]] = defaultdict(set)
        """In each section's last result."""
        self._warning: str | None = None

    def apply(self, result: Result) -> None:
        """Take the names beyond the limit out of the result. One that a setting names stays."""
        result.info = self._within_limit("info", result.info)
        evaluation: Any = result.evaluation
        if evaluation and "info" in evaluation:
            evaluation["info"] = self._within_limit("evaluation/info", evaluation["info"])
        if added := result.model_extra:  # By callbacks, which may write anywhere in a result.
            kept = self._nested_within_limit(added, "")
            added.clear()
            added.update(kept)
        if self._warning:
            result.warnings = [*result.warnings, self._warning]

    def _nested_within_limit(self, values: dict[str, Any], at: str) -> dict[str, Any]:
        return {
            key: self._nested_within_limit(value, f"{at}/{key}")
            if isinstance(value, dict)
            else value
            for key, value in self._within_limit(at.lstrip("/"), values).items()
        }

    def _within_limit(self, section: str, values: dict[str, Any]) -> dict[str, Any]:
        refused, kind = [], section.removeprefix("evaluation/")
        for key in values:
            admitted = self._admitted[section, "/" in str(key)]
            limit = MAX_INFO_KEYS + (_FOR_RECURRING if key in self._refused[section] else 0)
            if key in admitted or len(admitted) < limit or self._is_named(f"{kind}/{key}"):
                admitted.add(key)
            else:
                refused.append(key)
        self._refused[section] = left_out = set(refused)
        if refused and not self._warning:
            example = f"{section}/{refused[0]}".lstrip("/")
            self._warning = (
                f"There are more than {MAX_INFO_KEYS} keys, so further ones such as "
                f"{example:.100} are not reported. Put an id in a value, not a key."
            )
        return {key: value for key, value in values.items() if key not in left_out}

    def _is_named(self, path: str) -> bool:
        return any(f"{name}/".startswith(f"{path.lstrip('/')}/") for name in self._named)
