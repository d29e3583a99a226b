"""A rollout worker's source of experience."""

from abc import ABC, abstractmethod
from typing import Any

from harness.sampling.collector import Collector
from harness.sampling.rollout import Rollout


class Sampler(ABC):
    """The columnar sampler is here, external clients' in serving/, and RLlib's in backends/."""

    @abstractmethod
    def sample(self, steps: int, *, whole_episodes: bool) -> dict[str, Rollout]:
        """Take at least so many environment steps, and count them in the episode statistics."""

    def finish_episodes(self, max_steps: int) -> tuple[dict[str, Rollout], bool]:
        """Play on before the environments are closed. Also returns whether an episode is cut."""
        return {}, False

    def drain_callback_metrics(self) -> list[Any]:
        """What the user's RLlib callbacks have logged since the last call."""
        return []

    def close(self) -> None:  # noqa: B027
        """Release what the sampler holds besides the environments, which the worker closes."""


class ColumnarSampler(Sampler):
    def __init__(self, collector: Collector) -> None:
        self._collector = collector

    def sample(self, steps: int, *, whole_episodes: bool) -> dict[str, Rollout]:
        self._collector.run(steps)
        if whole_episodes:
            self._collector.finish_episodes()
        return self._collector.flush()

    def finish_episodes(self, max_steps: int) -> tuple[dict[str, Rollout], bool]:
        self._collector.finish_episodes(max_steps)
        return self._collector.flush(), self._collector.is_mid_episode
