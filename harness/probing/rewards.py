"""Finds the rewards that a policy would not learn from: late ones, a stranger's, a zero sum."""

import time
from collections.abc import Iterator
from itertools import islice

import numpy as np

from harness.config import Experiment
from harness.envs.adapters import EnvAdapter
from harness.envs.layout import EnvLayout
from harness.envs.vector.dict_batch import DictEnvBatch
from harness.envs.vector.timestep import FIRST, TimeSteps
from harness.probing.random_play import RandomPlay

MAX_STEPS, SECONDS, EPISODES = 5000, 1.0, 3
_ORDINARY_SIZES = 1e-3, 1e3
_ENOUGH_REWARDS = 40
"""So many do not cancel out in every episode by chance."""


class RewardChecks:
    def __init__(self, experiment: Experiment, layout: EnvLayout) -> None:
        self._experiment, self._layout = experiment, layout
        self.wait = 0
        """For the layout's `reward_wait`."""
        self._largest: dict[str, float] = dict.fromkeys(layout.policies, 0.0)
        self._has_acted: set[str] = set()
        self._never_acted: set[str] = set()
        self._needs_whole_episodes = self._has_seen_an_end = False

    def add(self, play: RandomPlay, polled: dict[str, TimeSteps]) -> None:
        batch, late = play.env.env_batch, play.env.late_rewards
        for name, each in polled.items():
            self._largest[name] = max(self._largest[name], float(np.abs(each.rewards).max()))
            for slot in each.slots[each.step_types == FIRST].tolist():
                self._has_acted.add(str(batch.agent_in_slot(name, slot)[0]))
        self.wait = max(self.wait, late.wait)
        self._has_seen_an_end |= bool(play.env.episode_stats.episodes)
        self._needs_whole_episodes |= late.has_departures
        if isinstance(batch, DictEnvBatch):
            self._never_acted |= batch.never_acted
            self._needs_whole_episodes |= any(batch.paid_early)

    def play_on(self, adapter: EnvAdapter, seed: int) -> None:
        """Agents that leave before the end may be paid only then."""
        if not (
            self._needs_whole_episodes or (len(self._has_acted) > 1 and not self._has_seen_an_end)
        ):
            return
        play = RandomPlay(self._experiment, self._layout, adapter, seed)
        for polled in _for_a_while(play):
            self.add(play, polled)
            if len(play.env.episode_stats.episodes) >= (
                EPISODES if self._needs_whole_episodes else 1
            ):
                return

    def settle(self, adapter: EnvAdapter, seed: int) -> None:
        """Give the layout its units of reward, and its refusals."""
        experiment, layout = self._experiment, self._layout
        if experiment.env.is_lenient:
            return
        for name, size in self._largest.items():
            is_ordinary = not size or _ORDINARY_SIZES[0] <= size <= _ORDINARY_SIZES[1]
            if layout.policies[name].previous_reward and not is_ordinary:
                layout.change(name, reward_unit=10.0 ** round(np.log10(size)))
        if not experiment.env.team_reward:
            for agent in sorted(self._never_acted - self._has_acted)[:1]:
                layout.refusals.append(
                    f"The environment rewards {agent}, which never has an observation, so nothing "
                    "would learn from that. Give the reward to agents by the ids that their "
                    "observations have, or to all of them with env.team_reward: sum."
                )
        elif self._is_zero_sum(adapter, seed):
            layout.refusals.append(
                "env.team_reward adds up the rewards of all that learn, and in random play they "
                "cancel out, so nothing would be learned. For opponents, write env.team_reward: "
                "null, or preset: selfplay."
            )

    def _is_zero_sum(self, adapter: EnvAdapter, seed: int) -> bool:
        experiment = self._experiment
        own = experiment.env.model_copy(update={"team_reward": None})
        play = RandomPlay(experiment.model_copy(update={"env": own}), self._layout, adapter, seed)
        team = list(filter(experiment.learns, self._layout.policies))
        count, size, episodes = 0, 0.0, play.env.episode_stats.episodes
        for polled in _for_a_while(play):
            for rewards in (polled[name].rewards for name in team if name in polled):
                count += int(np.count_nonzero(rewards))
                size = max(size, np.abs(rewards).max())
            totals = [each.score(team) for each in episodes[-1:]]
            totals.append(play.env.env_batch.episode_return(0, team))
            if max(map(abs, totals)) > 1e-6 * size:
                return False
            if count >= _ENOUGH_REWARDS and len(episodes) >= EPISODES:
                return True
        return False


def _for_a_while(play: RandomPlay) -> Iterator[dict[str, TimeSteps]]:
    deadline = time.monotonic() + SECONDS
    for polled in islice(play, MAX_STEPS):
        yield polled
        if time.monotonic() > deadline:
            return
