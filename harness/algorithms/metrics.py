"""A trial's counters and recent returns, and the numbers that an iteration reports."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from harness.algorithms.interfaces import TrialSpec
from harness.envs.vector.episode_stats import Episode, EpisodeStats
from harness.sampling.rollout import OBS, REWARDS, VALUE_TARGETS, VALUES, Rollout

NARROW_RANGE = 0.02
"""An input that varies by less than this uses under 1% of [-1, 1]."""
_SAMPLED_NUMBERS, _EPISODES_TO_JUDGE = 50_000, 20


@dataclass
class TrainingMetrics:
    """The field names are stored in checkpoints."""

    env_steps: int = 0
    agent_steps: int = 0
    agent_steps_trained: int = 0
    episodes: int = 0
    uncredited_rewards: int = 0
    recent: list[Episode] = field(default_factory=list)

    def add(self, stats: EpisodeStats, window: int) -> None:
        """As in RLlib, the recent episodes are the newest `window`, or all of these if more."""
        self.env_steps += stats.env_steps
        self.agent_steps += stats.agent_steps
        self.episodes += len(stats.episodes) + stats.outdated_episodes
        self.uncredited_rewards += int(stats.uncredited_rewards)
        self.recent = (self.recent + stats.episodes)[-max(window, len(stats.episodes)) :]

    def counters(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if name != "recent"}

    def to_json(self) -> dict[str, Any]:
        recent = [{"length": each.length, "returns": dict(each.returns)} for each in self.recent]
        return self.counters() | {"recent": recent}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TrainingMetrics":
        return cls(**{**stored, "recent": [Episode(**each) for each in stored["recent"]]})


def episode_means(episodes: list[Episode], spec: TrialSpec) -> dict[str, Any]:
    """The mean return and length, each policy's return, and the score: that of those that learn.

    `score_sem` is the standard error of the score.
    """
    policies = spec.layout.all_policies
    if not episodes:
        return {"return_mean": None, "policies": {name: {} for name in policies}, "score": None}
    returns = {name: fmean(each.returns.get(name, 0.0) for each in episodes) for name in policies}
    learning = [n for n in spec.layout.policies if spec.experiment.settings_of(n).trainable]
    scores = [sum(each.returns.get(name, 0.0) for name in learning) for each in episodes]
    error = {"score_sem": float(np.std(scores, ddof=1) / len(scores) ** 0.5)} if scores[1:] else {}
    return error | {
        "return_mean": fmean(episode.total for episode in episodes),
        "episode_len_mean": fmean(episode.length for episode in episodes),
        "policies": {name: {"return_mean": value} for name, value in returns.items()},
        "score": sum(returns[name] for name in learning),
    }


def is_zero_sum(episodes: list[Episode], rollouts: dict[str, Rollout], spec: TrialSpec) -> bool:
    """Whether all agents learn, some gain and some lose, and their rewards always add up to 0."""
    if len(episodes) < _EPISODES_TO_JUDGE or any(abs(each.total) > 1e-6 for each in episodes):
        return False
    rewards = [each.columns[REWARDS] for each in rollouts.values()]
    return (
        all(block.learns for block in spec.experiment.blocks.values())
        and sum(len(each.agents) for each in spec.layout.policies.values()) > 1
        and any((each > 0).any() for each in rewards)
        and any((each < 0).any() for each in rewards)
    )


def batch_measures(rollout: Rollout) -> dict[str, float]:
    """What shows whether a policy has anything to learn from, and whether its critic learns."""
    columns = rollout.columns
    measures: dict[str, float] = {"rewarded_rows": int(np.count_nonzero(columns[REWARDS]))}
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
