"""What some whole episodes say of a metric, alone or beside another player's on the same ones."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from harness.config import Experiment
from harness.envs.vector.episode_stats import Episode
from harness.envs.vector.info_sums import InfoSums
from harness.estimates import Estimate

BLOCKS = 20


@dataclass(frozen=True)
class EpisodeSet:
    """Its metrics have the names of a result's, and `score` is the learners' part of the return."""

    episodes: Sequence[Episode]
    policies: Sequence[str]
    learners: Collection[str]
    scored_infos: Collection[str] = ()
    stepwise_infos: Collection[str] = ()
    """Those of the episodes that these are compared with. See `InfoSums.outcomes`."""

    @classmethod
    def of(
        cls, episodes: Sequence[Episode], experiment: Experiment, policies: Collection[str]
    ) -> "EpisodeSet":
        learners = [name for name in policies if experiment.learns(name)]
        return cls(episodes, list(policies), learners, experiment.scored_infos)

    def __len__(self) -> int:
        return len(self.episodes)

    @property
    def metrics(self) -> list[str]:
        own = (f"policies/{name}/return_mean" for name in self.policies)
        infos = (f"info/{key}" for key in self.info_means)
        return ["score", "return_mean", "episode_len_mean", *own, *infos]

    @cached_property
    def info_means(self) -> dict[str, float | None]:
        return self._infos.reported_means(self._outcomes)

    @property
    def info_counts(self) -> dict[str, int]:
        return {key: count for key, (_, count) in self._infos.counted(self._outcomes).items()}

    def values(self, metric: str) -> list[float]:
        """Each episode's value of a metric that is not an info."""
        if metric == "score":
            return [each.score(self.learners) for each in self.episodes]
        if metric == "return_mean":
            return [each.total for each in self.episodes]
        if metric == "episode_len_mean":
            return [each.length for each in self.episodes]
        return [each.score([metric.split("/")[1]]) for each in self.episodes]

    def estimate(self, metric: str) -> Estimate | None:
        """None if no episode has a finite value."""
        found = self._mean_and_deviations(metric)
        return found and _estimate(*found)

    def minus(self, other: "EpisodeSet", metric: str) -> Estimate | None:
        """The paired difference, which leaves out the luck that both had in an episode."""
        ours, theirs = self._mean_and_deviations(metric), other._mean_and_deviations(metric)
        if not (ours and theirs):
            return None
        difference = ours[0] - theirs[0]
        is_rounding = abs(difference) <= 1e-9 * max(abs(ours[0]), abs(theirs[0]))
        return _estimate(
            0.0 if is_rounding else difference, ours[1] - theirs[1], min(ours[2], theirs[2])
        )

    def block_means(self, metric: str) -> list[float]:
        """The means of up to BLOCKS runs of successive episodes: a short summary to store."""
        if not (found := self._mean_and_deviations(metric)):
            return []
        blocks = np.array_split(found[0] + found[1], min(BLOCKS, len(self)))
        return [float(each.mean()) for each in blocks]

    def means(self) -> dict[str, Any]:
        """The returns, length and score, as a result has them."""
        if not (score := self.estimate("score")):
            return {"return_mean": None, "policies": {n: {} for n in self.policies}, "score": None}

        def mean(metric: str) -> float:
            return math.fsum(self.values(metric)) / len(self)

        return ({} if score.sem is None else {"score_sem": score.sem}) | {
            "return_mean": mean("return_mean"),
            "episode_len_mean": mean("episode_len_mean"),
            "policies": {n: {"return_mean": mean(f"policies/{n}")} for n in self.policies},
            "score": score.mean,
        }

    @cached_property
    def _infos(self) -> InfoSums:
        infos = InfoSums()
        for episode in self.episodes:
            infos.merge(episode.infos or InfoSums())
        return infos

    @cached_property
    def _outcomes(self) -> set[str]:
        return self._infos.outcomes(self.scored_infos, len(self), self.stepwise_infos)

    @cached_property
    def _counted(self) -> list[dict[str, tuple[float, int]]]:
        return [each.infos.counted(self._outcomes) if each.infos else {} for each in self.episodes]

    def _mean_and_deviations(self, metric: str) -> tuple[float, np.ndarray, int] | None:
        """Also how many episodes have a value.

        An info's mean is over all its values, but only whole episodes are independent. So each
        episode's deviation is weighted by its share of the values.
        """
        if metric.startswith("info/"):
            pairs = [each.get(metric.removeprefix("info/"), (0.0, 0)) for each in self._counted]
            totals, counts = np.array(pairs, float).reshape(-1, 2).T
        else:
            totals, counts = np.array(self.values(metric), float), np.ones(len(self))
        if not (counts.any() and np.isfinite(totals).all()):
            return None
        mean = math.fsum(totals) / float(counts.sum())
        deviations = (totals - mean * counts) / counts.mean()
        deviations[np.abs(deviations) <= 1e-12 * abs(mean)] = 0  # Rounding error is not noise.
        return mean, deviations, int(np.count_nonzero(counts))


def stepwise_infos(episodes: Iterable[Episode]) -> set[str]:
    return {key for each in episodes if each.infos for key in each.infos.stepwise()}


def _estimate(mean: float, deviations: np.ndarray, size: int) -> Estimate:
    error = np.std(deviations, ddof=1) / math.sqrt(len(deviations)) if size > 1 else math.inf
    return Estimate(mean, float(error), size)
