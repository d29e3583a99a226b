"""Finds what an environment offers a central critic: its state, a fixed team, or neither."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from harness.config import Experiment
from harness.envs.batched.adapter import OneWorldAdapter
from harness.envs.layout import EnvLayout
from harness.envs.vector.global_state import describe_state, global_state_size
from harness.errors import ConfigError
from harness.probing.discovery import Discovered
from harness.probing.random_play import Player
from harness.seeding import seeded_globally
from harness.spaces.canonical import canonical
from harness.spaces.encoders import Encoding
from harness.spaces.observations import ObservationCodec

MAX_TEAM_INPUTS = 4096
"""The most numbers that a central critic gets as observations side by side."""
_TEAM_STEPS = 100


class CriticInputs:
    """Is shown each variant of the environment, as one critic has to fit them all."""

    def __init__(
        self, experiment: Experiment, layout: EnvLayout, variants: Sequence[Discovered]
    ) -> None:
        self._experiment, self._layout = experiment, layout
        models = {name: experiment.settings_of(name).model for name in layout.policies}
        self._central = [name for name, model in models.items() if model.critic == "central"]
        self._state: ObservationCodec | None = None
        search = experiment.search  # PBT may copy a critic to a trial that has other agents.
        may_change = search.scheduler == "pbt" and any(p.startswith("env.") for p in search.space)
        self._is_fixed_team = (
            experiment.env.global_state != "mean"
            and len({frozenset(each.agents) for each in variants}) == 1
            and global_state_size(replace(layout, is_fixed_team=True)) <= MAX_TEAM_INPUTS
            and not may_change
        )

    def look_at(self, player: Player) -> None:
        if not self._central:
            return
        setting, adapter = self._experiment.env.global_state, player.adapter
        is_batched = isinstance(adapter, OneWorldAdapter)
        reads_state = setting == "auto" or (setting == "mean" and not is_batched)
        if not reads_state or (state := adapter.state()) is None:
            self._is_fixed_team = self._is_fixed_team and not _do_agents_join(player)
            return
        declared = getattr(adapter.env, "state_space", None)
        if isinstance(adapter, OneWorldAdapter):
            adapter.worlds.reads_state = True
            is_for_all = getattr(declared, "shape", None) not in (None, np.shape(state))
            declared = getattr(adapter.env, "single_state_space", None if is_for_all else declared)
        if declared is None:
            declared = spaces.Box(-np.inf, np.inf, np.shape(state))
        space = canonical(declared, "state")
        if self._state and self._state.space != space:
            raise ConfigError(
                f"The space of state() changes from {self._state.space} to {space}, and a central "
                "critic reads one. Pad the state, or write model.critic: own."
            )
        self._state = ObservationCodec(space, Encoding(self._experiment.env.scales_wide_bounds))
        self._state.encode([state], describe_state)

    def layout(self) -> EnvLayout:
        is_fixed_team = bool(self._central) and self._is_fixed_team and not self._state
        layout = replace(self._layout, state=self._state, is_fixed_team=is_fixed_team)
        for name in self._central:
            layout.change(name, critic_inputs=global_state_size(layout))
        return layout


@seeded_globally(0)
def _do_agents_join(player: Player) -> bool:
    """Whether random play meets an unknown agent, or one that begins twice in an episode."""
    policies, begun = player.layout.all_policies, set[tuple[int, str]]()
    team = {agent for policy in policies.values() for agent in policy.agents}
    # Here the scripted policies play at random too, so that their agents are seen.
    play = replace(player, layout=replace(player.layout, policies=policies, fixed={})).play()
    for polled in play.up_to(_TEAM_STEPS):
        for agent in play.joining(polled):
            if agent not in team or (len(play.stats.episodes), agent) in begun:
                return True
            begun.add((len(play.stats.episodes), agent))
    return False
