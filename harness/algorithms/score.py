"""Makes the metric that the `score` setting names a trial's score."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from harness.config.score import Score
from harness.envs.vector.episode_stats import Episode
from harness.runs.metric_names import finite_value


@dataclass(frozen=True)
class _Measurement:
    """The field names are stored in checkpoints."""

    value: float
    iteration: int
    sem: float | None
    count: int | None
    """For an info, how many values it is the mean of."""


class ScoreKeeper:
    """Holds the metric's latest value, as not every iteration measures it.

    Without the setting, it leaves results and checkpoints as they are.
    """

    def __init__(self, settings: Score | None) -> None:
        self._settings = settings
        self._latest: _Measurement | None = None
        self._episodes: Sequence[Episode] = ()
        self._info_counts: Mapping[Any, int] = {}

    def forget(self) -> None:
        self._latest = None

    def observe(
        self, episodes: Sequence[Episode], info_counts: Mapping[Any, int], *, is_evaluation: bool
    ) -> None:
        """Take note of what the iteration's means are over, which says how sure the score is."""
        if self._settings and self._settings.is_evaluated == is_evaluation:
            self._episodes, self._info_counts = episodes, info_counts

    def update(self, result: dict[str, Any], iteration: int) -> None:
        """Put the score into a result. It may be called again, once callbacks have added theirs."""
        if not (settings := self._settings):
            return
        if "score_metric" not in result:
            result["default_score"] = result["score"]
            if "score_sem" in result:
                result["default_score_sem"] = result["score_sem"]
        name = "default_score" if settings.metric == "score" else settings.metric
        if (value := finite_value(result, name)) is not None:
            self._latest = _Measurement(
                value, iteration, self._sem(result, name), self._count(name)
            )
        for key in ("score_sem", "score_count", "score_age"):
            result.pop(key, None)
        result |= {"score": None, "score_metric": settings.metric, "score_mode": settings.mode}
        if latest := self._latest:
            age = iteration - latest.iteration or None
            known = {"score_sem": latest.sem, "score_count": latest.count, "score_age": age}
            result["score"] = latest.value
            result |= {key: value for key, value in known.items() if value is not None}

    def metadata(self, iteration: int) -> dict[str, Any]:
        """For a checkpoint. An earlier evaluation says nothing about its weights."""
        if not (settings := self._settings):
            return {}
        latest = self._latest
        is_outdated = latest and settings.is_evaluated and latest.iteration != iteration
        return {
            "score": latest.value if latest and not is_outdated else None,
            "score_metric": settings.metric,
            "score_mode": settings.mode,
            "latest_score": latest and asdict(latest),
        }

    def load(self, metadata: dict[str, Any]) -> None:
        is_same = self._settings and metadata.get("score_metric") == self._settings.metric
        stored = metadata.get("latest_score")
        self._latest = _Measurement(**stored) if is_same and stored else None

    def _sem(self, result: dict[str, Any], name: str) -> float | None:
        match name.removeprefix("evaluation/").split("/"):
            case ["return_mean"]:
                values = [each.total for each in self._episodes]
            case ["episode_len_mean"]:
                values = [each.length for each in self._episodes]
            case ["policies", policy, "return_mean"]:
                values = [each.returns.get(policy, 0.0) for each in self._episodes]
            case ["self_play", "rating"]:
                return finite_value(result, "default_score_sem")
            case ["self_play", "opponents", *_, "win_rate" | "draw_rate" | "loss_rate"]:
                rate = finite_value(result, name) or 0.0
                games = finite_value(result, f"{name.rpartition('/')[0]}/games")
                return math.sqrt(rate * (1 - rate) / games) if games else None
            case ["score" | "default_score"]:
                return finite_value(result, f"{name}_sem")
            case _:
                return None
        return float(np.std(values, ddof=1) / len(values) ** 0.5) if values[1:] else None

    def _count(self, name: str) -> int | None:
        kind, _, key = name.removeprefix("evaluation/").partition("/")
        counts = {str(each): count for each, count in self._info_counts.items()}
        return counts.get(key) if kind == "info" else None
