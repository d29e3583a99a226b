"""Gives a policy's time steps a column of masks, from the first mask that the environment shows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from harness.envs.layout import PolicySpaces
from harness.envs.vector.episode_stats import EpisodeStats
from harness.spaces.masks import MaskShapeError, read_masks


class MaskReader:
    def __init__(self, name: str, policy: PolicySpaces, stats: EpisodeStats) -> None:
        self._name, self._policy, self._stats = name, policy, stats
        self.is_on = bool(policy.masked)
        """A policy that never gets a mask pays for none."""

    def notice(self) -> bool:
        """Record that the environment gave a mask, and return whether it is to be applied."""
        self._stats.masks_seen.add(self._name)
        self.is_on = self._policy.masked is not False
        return self.is_on

    def read(
        self,
        masks: Callable[[], Sequence[Any] | np.ndarray],
        acting: np.ndarray,
        who: Callable[[int], str],
    ) -> np.ndarray:
        try:
            return read_masks(masks(), acting, self._policy.actions, who)
        except MaskShapeError as error:
            if self._policy.masked or self._policy.actions.encoding.masks_are_flags:
                error.policy = self._name
                raise
        # The run has trained with whatever comes late under that key, and does not fit.
        return np.ones((len(acting), self._policy.actions.logits), bool)
