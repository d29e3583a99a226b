"""Statistics since the last report: finished episodes, step counts, and numbers from infos."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

MAX_INFO_KEYS = 100
"""The most numbers that are reported from the top of infos, and as many again from inside them."""
_MAX_INFO_DEPTH = 4
_NUMBERS = (int, float, np.integer, np.floating, np.bool_)


def _is_finite(value: Any) -> bool:
    return abs(value) < 1e300 if isinstance(value, int) else math.isfinite(value)


@dataclass
class Episode:
    length: int = 0
    returns: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """For each policy, the sum of its agents' rewards."""
    side_returns: list[float] = field(default_factory=lambda: [0.0, 0.0])
    opponent: str | None = None
    learners_side: int = 0
    """These three are set in self-play."""

    @property
    def returns_from_learners_side(self) -> tuple[float, float]:
        return self.side_returns[self.learners_side], self.side_returns[1 - self.learners_side]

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
    misshapen_masks: set[str] = field(default_factory=set)
    """Those for which a mask that came late did not fit the action space."""
    outdated_episodes: int = 0
    """How many ended that had begun in an earlier stage of the curriculum, and are not listed."""
    drops_info_keys: bool = False
    episodes: list[Episode] = field(default_factory=list)
    info_sums: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    info_counts: Counter[str] = field(default_factory=Counter)
    _keys_by_nesting: Counter[bool] = field(default_factory=Counter)

    def add_episode(self, episode: Episode, *, is_outdated: bool) -> None:
        if is_outdated:
            self.outdated_episodes += 1
        else:
            self.episodes.append(episode)

    def add_info(self, info: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> None:
        """Add the finite numbers in an info dict to the running means, nested ones as `a/b`."""
        for name, value in info.items():
            if not isinstance(value, _NUMBERS):
                if isinstance(value, dict) and depth < _MAX_INFO_DEPTH:
                    self.add_info(value, f"{prefix}{name}/", depth + 1)
                if not (isinstance(value, np.ndarray) and value.size == 1):
                    continue
                if not isinstance(value := value.item(), _NUMBERS):
                    continue
            if not _is_finite(value):
                continue
            key = f"{prefix}{name}" if depth else name
            if key in self.info_sums or self._has_room_for_key(is_nested=bool(depth)):
                self.info_sums[key] += float(value)
                self.info_counts[key] += 1

    def add_info_sum(self, key: str, total: float, count: int) -> None:
        if not (count and math.isfinite(total)):
            return
        if key in self.info_sums or self._has_room_for_key(is_nested="/" in key):
            self.info_sums[key] += total
            self.info_counts[key] += count

    def _has_room_for_key(self, *, is_nested: bool) -> bool:
        self._keys_by_nesting[is_nested] += 1
        has_room = self._keys_by_nesting[is_nested] <= MAX_INFO_KEYS
        self.drops_info_keys |= not has_room
        return has_room

    def mark_outdated(self) -> None:
        """Forget the returns and infos so far, which are from an earlier stage."""
        self.outdated_episodes += len(self.episodes)
        self.episodes, self.info_sums = [], defaultdict(float)
        self.info_counts, self._keys_by_nesting = Counter(), Counter()

    def info_means(self) -> dict[str, float]:
        return {str(key): total / self.info_counts[key] for key, total in self.info_sums.items()}

    def add(self, other: "EpisodeStats") -> None:
        self.env_steps += other.env_steps
        self.agent_steps += other.agent_steps
        self.env_seconds += other.env_seconds
        self.uncredited_rewards += other.uncredited_rewards
        self.agents_outside_team += other.agents_outside_team
        self.outdated_episodes += other.outdated_episodes
        self.masks_seen |= other.masks_seen
        self.drops_info_keys |= other.drops_info_keys
        self.episodes += other.episodes
        self.info_counts.update(other.info_counts)
        for key, total in other.info_sums.items():
            self.info_sums[key] += total

    def drain(self) -> "EpisodeStats":
        """Return the statistics so far, and reset them."""
        drained = EpisodeStats(**vars(self))
        vars(self).update(vars(EpisodeStats()))
        return drained
