"""Value and reward normalisation, which make learning indifferent to the size of the rewards."""

from dataclasses import replace

import numpy as np

from harness.config import Training
from harness.envs.vector.normalizer import CLIP, RunningMeanStd
from harness.runs.checkpoint import Arrays

VALUE_NORMALIZER, REWARD_NORMALIZER = "value_normalizer", "reward_normalizer"
"""The names of their parts of a checkpoint."""
_KEPT = 0.95
"""Of the earlier targets' weight. Values drift far as a policy learns, and if all of that counted
as their spread, the critic could not tell today's states apart."""


class ReturnScaling:
    """One policy's running statistics. With neither setting on, every method changes nothing."""

    def __init__(self, training: Training) -> None:
        used = {
            VALUE_NORMALIZER: training.normalize_values,
            REWARD_NORMALIZER: training.normalize_rewards,
        }
        self._stats = {part: RunningMeanStd.none(1) for part in used if used[part]}

    @property
    def is_on(self) -> bool:
        return bool(self._stats)

    def add_returns(self, discounted_returns: np.ndarray) -> None:
        self._stats[REWARD_NORMALIZER] += RunningMeanStd.of(discounted_returns[:, None])

    def scaled_rewards(self, rewards: np.ndarray) -> np.ndarray:
        """Divided by the deviation of all the returns so far."""
        if (stats := self._stats.get(REWARD_NORMALIZER)) is None:
            return rewards
        return np.clip(rewards / stats.deviation, -CLIP, CLIP).astype(np.float32)

    def values_from(self, critic_outputs: np.ndarray) -> np.ndarray:
        if (stats := self._stats.get(VALUE_NORMALIZER)) is None:
            return critic_outputs
        if stats.count < 2:  # An untrained critic's outputs would swamp small rewards.
            return np.zeros_like(critic_outputs) + stats.mean
        return critic_outputs * np.sqrt(stats.variance + stats.epsilon) + stats.mean

    @property
    def unit(self) -> float:
        """The size of a typical difference between two values, as far as it is known."""
        stats = self._stats.get(VALUE_NORMALIZER)
        return stats.deviation.item() if stats and stats.count > 1 else 1.0

    def add_value_targets(self, targets: np.ndarray) -> None:
        if stats := self._stats.get(VALUE_NORMALIZER):
            older = replace(stats, count=_KEPT * stats.count, squares=_KEPT * stats.squares)
            self._stats[VALUE_NORMALIZER] = older + RunningMeanStd.of(targets[:, None])

    def in_critic_units(self, values: np.ndarray) -> np.ndarray:
        if stats := self._stats.get(VALUE_NORMALIZER):
            values = (values - stats.mean) / stats.deviation
        return values.astype(np.float32)

    def get_state(self) -> dict[str, Arrays]:
        return {part: stats.to_arrays() for part, stats in self._stats.items()}

    def set_state(self, state: dict[str, Arrays]) -> None:
        for part in self._stats.keys() & state.keys():
            self._stats[part] = RunningMeanStd.from_arrays(state[part])
