"""Puts a player on each side of a game, each with its own networks, normalisers and inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from harness.envs.adapters import Agent, EnvAdapter
from harness.envs.sides import Sides
from harness.envs.spec import EnvLayout, PolicyMapping, PolicySpaces
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.envs.vector.normalizer import Normalizer
from harness.envs.vector.scripted_policy import Script
from harness.errors import EnvError
from harness.inference.loading import LoadedPolicies
from harness.inference.players import Player
from harness.sampling.actor import Actor
from harness.spaces.structure import enclosing

T = TypeVar("T")


@dataclass(frozen=True)
class Seat:
    """A player on one side."""

    player: Player
    side: str
    stand_in: str | None = None
    """The policy that plays all the side's agents, where the player trained none for them."""


def take_seat(player: Player, side: str, sides: Sides, game: EnvLayout) -> Seat | str:
    """The seat, or else why the player cannot take that side."""
    if not isinstance(loaded := player.source, LoadedPolicies):
        return Seat(player, side)
    agents, policies = sides.agents[side], loaded.layout.policies
    learners = [name for name in policies if loaded.experiment.settings_of(name).trainable]
    try:
        own = {agent: loaded.layout.mapping.policy_of(agent) for agent in agents}
    except EnvError:
        own = {}
    stand_in = None
    if not (set(own.values()) & set(learners) and set(own.values()) <= policies.keys()):
        if len(learners) != 1:
            return f"its policies, {', '.join(learners):.100}, were trained for other agents"
        own = dict.fromkeys(agents, stand_in := learners[0])
    for agent, name in own.items():
        if misfit := _misfit(policies[name], game.all_policies[game.mapping.policy_of(agent)]):
            return f"its policy {name} {misfit}"
        if policies[name].agent_ids and agent not in policies[name].agent_ids:
            return f"its policy {name} reads an agent id, and was trained without {agent}"
    return Seat(player, side, stand_in)


def _misfit(policy: PolicySpaces, wanted: PolicySpaces) -> str | None:
    ours, theirs = policy.env_observations.space, wanted.env_observations.space
    if enclosing(theirs, ours) is None:
        return f"observes {ours!s:.200}, not {theirs!s:.200}"
    if not wanted.actions.fits(policy.actions):
        return f"acts in {policy.actions.space!s:.200}, not {wanted.actions.space!s:.200}"
    return None


class Seating(PolicyMapping):
    """Maps agents to policies that are named for their side, as two players' names may clash."""

    def __init__(self, seats: Mapping[str, Seat], sides: Sides, host: LoadedPolicies) -> None:
        super().__init__({}, is_literal=False)
        self._seats, self._sides, self._host = seats, sides, host
        self.actors: dict[str, Actor] = {}
        self.side_of_policy: dict[str, str] = {}
        self._layout = EnvLayout(self, {}, mask_key=host.layout.mask_key)
        self._scripts: dict[str, Script] = {}
        self._normalizers: dict[str, Normalizer] = {}
        for side, seat in seats.items():
            source = seat.player.source
            if isinstance(source, LoadedPolicies):
                self._layout.policies.update(_on(side, source.layout.policies))
                self.actors |= _on(side, source.actors)
                self._normalizers |= _on(side, source.normalizers())
            else:
                roles = _on(side, host.layout.all_policies)
                self._layout.fixed.update(roles)
                self._scripts |= dict.fromkeys(roles, source)
            for name in self._layout.all_policies:
                self.side_of_policy.setdefault(name, side)

    def policy_of(self, agent: Agent) -> str:
        seat = self._seats[self._sides.side_of(agent)]
        source = seat.player.source
        layout = source.layout if isinstance(source, LoadedPolicies) else self._host.layout
        return _name(seat.side, seat.stand_in or layout.mapping.policy_of(agent))

    def vector_env(self, env: EnvAdapter) -> MultiAgentVectorEnv:
        return MultiAgentVectorEnv(
            [env],
            self._layout,
            self._host.experiment,
            normalizers=self._normalizers,
            scripts=self._scripts,
        )


def _name(side: str, policy: str) -> str:
    return f"{policy} on {side}"


def _on(side: str, by_policy: Mapping[str, T]) -> dict[str, T]:
    return {_name(side, policy): value for policy, value in by_policy.items()}
