"""Scores a checkpoint by the training episodes that its own weights had a part in.

Those end after it was saved. The score in its own iteration is from older weights, by as much as
an episode is long.
"""

import math
from bisect import bisect_right
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from harness.config.score import episode_metric
from harness.runs.result import Result
from harness.runs.score import Score


class _Entry(NamedTuple):
    last: int
    first: int
    """The iterations in which its episodes were played."""
    score: Score


class ScoreTrack:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._longest_span = 1
        self._config: object = None
        self._replaced: list[int] = []
        """The iterations after which PBT gave the trial another's weights."""

    def note_replacement(self, iteration: int) -> None:
        self._replaced.append(iteration)

    def add(self, result: Result, task: int) -> None:
        if self._config not in (None, result.config):  # On a resume, that is all that shows one.
            self.note_replacement(result.iterations - 1)
        self._config, metric = result.config, result.score_metric or "score"
        is_from_training = episode_metric(metric) == metric and result.self_play is None
        if is_from_training and result.has_new_score:
            first = result.iterations + 1 - result.score_span
            score = Score(result.score, result.score_mode, task, -result.curriculum_stage)
            self._entries.append(_Entry(result.iterations, first, score))
            self._longest_span = max(self._longest_span, result.score_span)

    def rescored(self, iteration: int, own: Score) -> Score:
        """The score of that iteration's checkpoint, or `own` until one of its episodes ends."""
        start = bisect_right(self._entries, iteration, key=lambda each: each.last)
        end = min((each for each in self._replaced if each >= iteration), default=math.inf)
        values = [
            each.score.value or 0.0
            for each in self._entries[start : start + self._longest_span]
            if each.first <= iteration + 1
            and each.last <= end
            and each.score.difficulty == own.difficulty
        ]
        return replace(own, value=fmean(values)) if values else own

    def is_awaited(self, iteration: int) -> bool:
        """Whether the trial has scores, and none yet from after that iteration."""
        return bool(self._entries) and self._entries[-1].last <= iteration
