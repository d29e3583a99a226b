"""A trial's counters and recent returns, and the numbers that an iteration reports."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from harness.envs.vector.episode_set import EpisodeSet
from harness.envs.vector.episode_stats import Episode, EpisodeStats
from harness.runs.result import ENOUGH_EPISODES
from harness.sampling.rollout import OBS, REWARDS, VALUE_TARGETS, VALUES, Rollout

NARROW_RANGE = 0.02
"""An input that varies by less than this uses under 1% of [-1, 1]."""
_SAMPLED_NUMBERS = 50_000


class Measured(NamedTuple):
    """What the means of an iteration or an evaluation are over."""

    episodes: EpisodeSet
    info_counts: dict[str, int]
    age: int = 0
    """How many iterations ago the newest of the episodes ended."""


@dataclass
class TrainingMetrics:
    """The field names are stored in checkpoints."""

    env_steps: int = 0
    agent_steps: int = 0
    agent_steps_trained: int = 0
    episodes: int = 0
    uncredited_rewards: int = 0
    recent: list[Episode] = field(default_factory=list)
    newest: int = 0
    """How many of the recent episodes ended in the latest iteration."""
    age: int = 0

    def add(self, stats: EpisodeStats, window: int | None) -> None:
        """With a `window`, the recent episodes are at least that many, as in RLlib."""
        self.env_steps += stats.env_steps
        self.agent_steps += stats.agent_steps
        self.episodes += len(stats.episodes) + stats.outdated_episodes
        self.uncredited_rewards += int(stats.uncredited_rewards)
        if ended := stats.episodes:
            earlier = self.recent if window else self.recent[len(self.recent) - self.newest :]
            self.recent = (earlier + ended)[-max(window or ENOUGH_EPISODES, len(ended)) :]
        self.newest, self.age = len(ended), 0 if ended else self.age + 1

    def counters(self) -> dict[str, int]:
        return {k: v for k, v in vars(self).items() if k not in ("recent", "newest", "age")}

    def to_json(self) -> dict[str, Any]:
        recent = [{"length": each.length, "returns": dict(each.returns)} for each in self.recent]
        return vars(self) | {"recent": recent}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TrainingMetrics":
        return cls(**{**stored, "recent": [Episode(**each) for each in stored["recent"]]})


def batch_measures(rollout: Rollout) -> dict[str, float]:
    """What shows whether a policy has anything to learn from, and whether its critic learns."""
    columns = rollout.columns
    measures: dict[str, float] = {"rewarded_rows": int(np.count_nonzero(columns[REWARDS]))}
    measures["reward_range"] = float(np.ptp(columns[REWARDS]))
    targets, values = columns[VALUE_TARGETS], columns[VALUES]
    if variance := float(targets.var()):
        measures["vf_explained_var"] = 1 - float((targets - values).var()) / variance
    if not (rows := columns[OBS]).size:  # They are all in the rollout's store.
        return measures
    # A regular stride could keep to one step of equally long episodes.
    sample = np.random.default_rng(0).integers(
        len(rows), size=_SAMPLED_NUMBERS // rows[0].size + 32
    )
    ranges = np.ptp(rows if len(rows) <= len(sample) else rows[sample], axis=0)
    if ranges.any():
        measures["narrow_inputs"] = float(np.mean(ranges[ranges > 0] < NARROW_RANGE))
    return measures
