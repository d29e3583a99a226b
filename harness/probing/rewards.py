"""Finds the rewards that a policy would not learn from: late ones, a stranger's, a zero sum."""

from dataclasses import replace

import numpy as np

from harness.envs.layout import EnvLayout
from harness.envs.vector.dict_batch import DictEnvBatch
from harness.probing.random_play import Player, Polled, RandomPlay

MAX_STEPS, SECONDS, EPISODES = 5000, 1.0, 3
_ORDINARY_SIZES = 1e-3, 1e3
_ENOUGH_REWARDS = 40
"""So many do not cancel out in every episode by chance."""


class RewardChecks:
    def __init__(self, layout: EnvLayout) -> None:
        self.wait = 0
        """For the layout's `reward_wait`."""
        self._largest: dict[str, float] = dict.fromkeys(layout.policies, 0.0)
        self._has_acted, self._never_acted = set[str](), set[str]()
        self._needs_whole_episodes = self._has_seen_an_end = False

    def add(self, play: RandomPlay, polled: Polled) -> None:
        batch, late = play.env.env_batch, play.env.late_rewards
        for name, each in polled.items():
            self._largest[name] = max(self._largest[name], float(np.abs(each.rewards).max()))
        self._has_acted.update(play.joining(polled))
        self.wait = max(self.wait, late.wait)
        self._has_seen_an_end |= bool(play.stats.episodes)
        self._needs_whole_episodes |= late.has_departures
        if isinstance(batch, DictEnvBatch):
            self._never_acted |= batch.never_acted
            self._needs_whole_episodes |= any(batch.paid_early)

    def settle(self, player: Player) -> None:
        """Give the layout its units of reward, and its refusals."""
        experiment, layout = player.experiment, player.layout
        # Agents that leave before the end may be paid only then.
        if self._needs_whole_episodes or (len(self._has_acted) > 1 and not self._has_seen_an_end):
            for polled in (play := player.play()).up_to(MAX_STEPS, SECONDS, EPISODES):
                self.add(play, polled)
                if play.stats.episodes and not self._needs_whole_episodes:
                    break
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
        elif _is_zero_sum(player):
            layout.refusals.append(
                "env.team_reward adds up the rewards of all that learn, and in random play they "
                "cancel out, so nothing would be learned. For opponents, write env.team_reward: "
                "null, or preset: selfplay."
            )


def _is_zero_sum(player: Player) -> bool:
    experiment = player.experiment
    own = experiment.env.model_copy(update={"team_reward": None})
    play = replace(player, experiment=experiment.model_copy(update={"env": own})).play()
    team = list(filter(experiment.learns, player.layout.policies))
    count, size, episodes = 0, 0.0, play.stats.episodes
    for polled in play.up_to(MAX_STEPS, SECONDS):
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
