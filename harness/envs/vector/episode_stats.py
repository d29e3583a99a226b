"""Statistics since the last report: finished episodes, step counts, and numbers from infos."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

MAX_INFO_KEYS = 100
_NUMBERS = (int, float, np.integer, np.floating, np.bool_)


def _is_finite(value: Any) -> bool:
    return abs(value) < 1e300 if isinstance(value, int) else math.isfinite(value)


@dataclass
class Episode:
    length: int = 0
    returns: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """For each policy, the sum of its agents' rewards."""

    @property
    def total(self) -> float:
        return sum(self.returns.values())


@dataclass
class EpisodeStats:
    env_steps: int = 0
    agent_steps: int = 0
    env_seconds: float = 0.0
    uncredited_rewards: int = 0
    """How many rewards went to inactive agents. They count in the return, but are not learned."""
    agents_outside_team: int = 0
    """How many agents joined a team that seemed fixed. Its central critic does not see them."""
    masks_seen: set[str] = field(default_factory=set)
    """The policies for which the environment gave an action mask."""
    episodes: list[Episode] = field(default_factory=list)
    info_sums: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    info_counts: Counter[str] = field(default_factory=Counter)

    def add_info(self, info: Mapping[Any, Any]) -> None:
        """Add the finite numbers in an info dict to the running means."""
        for key, value in info.items():
            is_number = isinstance(value, _NUMBERS) and _is_finite(value)
            if is_number and (key in self.info_sums or len(self.info_sums) < MAX_INFO_KEYS):
                self.info_sums[key] += float(value)
                self.info_counts[key] += 1

    def info_means(self) -> dict[str, float]:
        return {str(key): total / self.info_counts[key] for key, total in self.info_sums.items()}

    def add(self, other: "EpisodeStats") -> None:
        self.env_steps += other.env_steps
        self.agent_steps += other.agent_steps
        self.env_seconds += other.env_seconds
        self.uncredited_rewards += other.uncredited_rewards
        self.agents_outside_team += other.agents_outside_team
        self.episodes += other.episodes
        self.info_counts.update(other.info_counts)
        for key, total in other.info_sums.items():
            self.info_sums[key] += total

    def drain(self) -> "EpisodeStats":
        """Return the statistics so far, and reset them."""
        drained = EpisodeStats(**vars(self))
        vars(self).update(vars(EpisodeStats()))
        return drained
