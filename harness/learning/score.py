"""Makes the metric that the `score` setting names a trial's score."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from harness.config.score import ScoreSetting, episode_metric
from harness.learning.metrics import Measured
from harness.runs.result import Result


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

    def __init__(self, settings: ScoreSetting | None) -> None:
        self._settings = settings
        self._latest: _Measurement | None = None

    def forget(self) -> None:
        self._latest = None

    def update(self, result: Result, training: Measured, evaluation: Measured | None) -> None:
        """Put the score into a result. It may be called again, once callbacks have added theirs."""
        if not (settings := self._settings):
            return
        if not result.score_metric:
            result.default_score, result.default_score_sem = result.score, result.score_sem
        name = "default_score" if settings.metric == "score" else settings.metric
        measured = evaluation if settings.is_evaluated else training
        if (value := result.value(name)) is not None and measured:
            count = measured.info_counts.get(settings.info_key or "")
            is_of_returns = episode_metric(name) and not settings.info_key and not result.self_play
            iteration = result.iterations - (measured.age if is_of_returns else 0)
            self._latest = _Measurement(value, iteration, _sem(result, name, measured), count)
        latest = self._latest
        result.score_metric, result.score_mode = settings.metric, settings.mode
        result.score, result.score_sem = (latest.value, latest.sem) if latest else (None, None)
        result.score_count = latest.count if latest else None
        result.score_age = (result.iterations - latest.iteration or None) if latest else None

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


def _sem(result: Result, name: str, measured: Measured) -> float | None:
    match name.split("/"):
        case ["self_play", "rating"] | ["default_score"]:
            return result.default_score_sem
        case ["self_play", "opponents", *_, "win_rate" | "draw_rate" | "loss_rate"]:
            rate = result.value(name) or 0.0
            games = result.value(f"{name.rpartition('/')[0]}/games")
            return math.sqrt(rate * (1 - rate) / games) if games else None
    estimate = (metric := episode_metric(name)) and measured.episodes.estimate(metric)
    return estimate.sem if estimate else None
