"""What turning steps into TimeSteps needs, whichever API the environment has."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.config import Experiment
from harness.envs.adapters import Agent, EnvAdapter
from harness.envs.layout import EnvLayout
from harness.envs.vector.episode_stats import Episode, EpisodeStats
from harness.envs.vector.rewards import LateRewards
from harness.envs.vector.timestep import NEXT, Actions, TimeSteps
from harness.spaces.actions import ActionCodec
from harness.spaces.masks import MaskShapeError, read_masks

Groups = Sequence[Sequence[str]]
"""Like policies that act as one. Their agents are batched together, under the first one's name."""


@dataclass(eq=False)
class EnvBatch(ABC):
    """Several copies of an environment. Time steps accumulate until `poll` returns them."""

    adapters: Sequence[EnvAdapter]
    layout: EnvLayout
    experiment: Experiment
    stats: EpisodeStats
    groups: Groups
    side_of: Callable[[Agent], int] | None = None
    """If this is set, episodes keep a return for each side."""

    def __post_init__(self) -> None:
        self.late_rewards = LateRewards(self.experiment, self.layout.reward_wait, self.stats)
        self._policies, key = self.layout.all_policies, self.layout.mask_key
        self._batched_as = {name: name for name in self._policies}
        self._batched_as |= {name: group[0] for group in self.groups for name in group}
        self._episodes = [Episode() for _ in self.adapters]
        self._queued: dict[str, list[TimeSteps]] = defaultdict(list)
        self._masked = {name for name, each in self._policies.items() if each.masked}
        """The policies whose time steps have a column of masks. The others pay for none."""
        self._observing_masks = {n for n, each in self._policies.items() if each.declares(key)}

    @abstractmethod
    def reset(self, env: int, seed: int | None) -> None: ...

    @abstractmethod
    def step(self, envs: Sequence[int], actions_by_policy: dict[str, Actions]) -> list[int]:
        """Advance those environments, and return the ones whose episode is over."""

    @abstractmethod
    def agent_at(self, policy: str, slot: int) -> Agent: ...

    @abstractmethod
    def agent_in_slot(self, policy: str, slot: int) -> tuple[Agent, Any]:
        """The active agent in a slot, and its last observation as the environment gave it."""

    @abstractmethod
    def action_codec(self, policy: str, slot: int) -> ActionCodec:
        """The codec with the bounds of the active agent in a slot."""

    @abstractmethod
    def agent_count(self, env: int, policies: Collection[str]) -> int:
        """How many agents of those policies are active."""

    def episode_return(self, env: int, policies: Collection[str]) -> float:
        """The sum of those policies' rewards so far, in the running or just finished episode."""
        return self._episodes[env].score(policies)

    def last_infos(self, env: int) -> Mapping[Agent, Any]:
        """The infos of the last step or reset by agent id. What all share is under `__all__`."""
        return {}

    def release(self) -> None:  # noqa: B027
        """Stop relying on the environments' own arrays, as one may be closed or replaced."""

    def poll(self) -> dict[str, TimeSteps]:
        self.release()
        queued, self._queued = self._queued, defaultdict(list)
        return {name: TimeSteps.join(parts) for name, parts in queued.items()}

    def timed(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Call the environment, and count that as its time."""
        started = time.perf_counter()
        result = call(*arguments)
        self.stats.env_seconds += time.perf_counter() - started
        return result

    def applies_masks(self, name: str, *, has_seen_one: bool) -> bool:
        """A policy applies masks from the first that the environment shows, unless they are off."""
        if has_seen_one:
            self.stats.masks_seen.add(name)
            if self._policies[name].masked is not False:
                self._masked.add(name)
        return name in self._masked

    def mask_column(
        self,
        name: str,
        given: Callable[[], Sequence[Any] | np.ndarray],
        has_mask: np.ndarray,
        step_types: np.ndarray,
        steps: np.ndarray,
        who: Callable[[int], str],
    ) -> np.ndarray:
        """The column of masks for some time steps. `steps` are their places in their episodes."""
        policy, acting = self._policies[name], step_types <= NEXT
        if name not in self._observing_masks:
            kinds = np.bincount((np.where(steps, 0, 2) + has_mask)[acting]).tolist()
            self.stats.info_masks |= {(k > 1, k % 2 == 1) for k, rows in enumerate(kinds) if rows}
        try:
            return read_masks(given(), acting & has_mask, policy.actions, who)
        except MaskShapeError as error:
            if policy.masked or policy.actions.encoding.masks_are_flags:
                error.policy = name
                raise
        # A stored run has trained with whatever comes late under that key, and does not fit.
        return np.ones((len(acting), policy.actions.logits), bool)
