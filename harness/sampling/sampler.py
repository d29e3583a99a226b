"""A rollout worker's source of experience."""

from abc import ABC, abstractmethod
from typing import Any

from harness.sampling.rollout import Rollout


class Sampler(ABC):
    """The columnar sampler is the Collector. There are others for clients, RLlib and a GPU."""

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
