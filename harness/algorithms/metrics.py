"""A trial's counters and recent returns."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from harness.envs.vector.episode_stats import Episode, EpisodeStats


@dataclass
class TrainingMetrics:
    env_steps: int = 0
    agent_steps: int = 0
    agent_steps_trained: int = 0
    episodes: int = 0
    uncredited_rewards: int = 0
    recent: list[Episode] = field(default_factory=list)

    def add(self, episode_stats: EpisodeStats, window: int) -> None:
        """As in RLlib, the recent episodes are the newest `window`, or this batch's if more."""
        self.env_steps += episode_stats.env_steps
        self.agent_steps += episode_stats.agent_steps
        self.episodes += len(episode_stats.episodes)
        self.uncredited_rewards += int(episode_stats.uncredited_rewards)
        self.recent = (self.recent + episode_stats.episodes)[
            -max(window, len(episode_stats.episodes)) :
        ]

    def counters(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if name != "recent"}

    def to_json(self) -> dict[str, Any]:
        recent = [{"length": each.length, "returns": dict(each.returns)} for each in self.recent]
        return self.counters() | {"recent": recent}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TrainingMetrics":
        return cls(**{**stored, "recent": [Episode(**each) for each in stored["recent"]]})


def means(episodes: list[Episode], policies: list[str]) -> dict[str, Any]:
    """The mean return and length, with each policy's part of the return."""
    if not episodes:
        return {"return_mean": None, "policies": {name: {} for name in policies}}
    return {
        "return_mean": fmean(episode.total for episode in episodes),
        "episode_len_mean": fmean(episode.length for episode in episodes),
        "policies": {
            name: {"return_mean": fmean(episode.returns.get(name, 0.0) for episode in episodes)}
            for name in policies
        },
    }
