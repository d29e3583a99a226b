"""Puts a player on each side of a game, or in each policy's place, with its own inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from harness.envs.adapters import Agent
from harness.envs.layout import EnvLayout, PolicyMapping
from harness.errors import ConfigError, EnvError
from harness.inference.loading import LoadedPolicies
from harness.spaces.structure import enclosing

T = TypeVar("T")


class Seat(NamedTuple):
    """A player on one side."""

    player: LoadedPolicies
    policies: Sequence[str]
    """Those of the player's that may act there."""
    stand_in: str | None = None
    """The policy that plays all the side's agents, where the player trained none for them."""


def take_seat(player: LoadedPolicies, side: str, agents: Sequence[str], game: EnvLayout) -> Seat:
    """Raises ConfigError if the player does not fit the side, whose known agents are `agents`."""

    def refusal(why: str) -> ConfigError:
        return ConfigError(f"{player.name} cannot play as {side}: {why}.")

    layout, learners, stand_in = player.layout, player.learners, None
    try:
        own = {agent: layout.mapping.policy_of(agent) for agent in agents}
    except EnvError:
        own = {}
    used = set(own.values())
    if layout.policies and not (used & set(learners) and used <= layout.policies.keys()):
        if len(learners) != 1:
            listed = ", ".join(learners)
            raise refusal(f"its policies, {listed:.100}, were trained for other agents")
        own = dict.fromkeys(agents, stand_in := learners[0])
    for agent, name in own.items() if layout.policies else ():
        policy, wanted = layout.policies[name], game.all_policies[game.mapping.policy_of(agent)]
        ours, theirs = policy.env_observations.space, wanted.env_observations.space
        if enclosing(theirs, ours) is None:
            raise refusal(f"its policy {name} observes {ours!s:.200}, not {theirs!s:.200}")
        if not wanted.actions.fits(policy.actions):
            ours, theirs = policy.actions.space, wanted.actions.space
            raise refusal(f"its policy {name} acts in {ours!s:.200}, not {theirs!s:.200}")
        if policy.agent_ids and agent not in policy.agent_ids:
            raise refusal(f"its policy {name} reads an agent id, and was trained without {agent}")
    # With a policy for each agent there may be hundreds, and a side needs only its own.
    names = own.values() if layout.mapping.is_literal else layout.policies or layout.fixed
    return Seat(player, list(dict.fromkeys(names)), stand_in)


class _BySide(PolicyMapping):
    """Maps agents to policies that are named for their side, as two players' names may clash."""

    def __init__(self, seats: Mapping[str, Seat], side_of: Callable[[Agent], str]) -> None:
        super().__init__({}, is_literal=False)
        self._seats, self._side_of = seats, side_of

    def policy_of(self, agent: Agent) -> str:
        player, _, stand_in = self._seats[side := self._side_of(agent)]
        return f"{stand_in or player.layout.mapping.policy_of(agent)} on {side}"


def seated(
    host: LoadedPolicies, seats: Mapping[str, Seat], side_of: Callable[[Agent], str]
) -> LoadedPolicies:
    """All the players as one, in the host's environment. Each side's rewards go under its name."""
    places = {
        f"{policy} on {side}": (side, seat.player, policy)
        for side, seat in seats.items()
        for policy in seat.policies
    }

    def joined(part: Callable[[LoadedPolicies], Mapping[str, T]]) -> dict[str, T]:
        return {name: part(p)[own] for name, (_, p, own) in places.items() if own in part(p)}

    policies, fixed = joined(lambda p: p.layout.policies), joined(lambda p: p.layout.fixed)
    return replace(
        host,
        layout=replace(
            host.layout, mapping=_BySide(seats, side_of), policies=policies, fixed=fixed
        ),
        make_actors=lambda: joined(lambda p: p.actors),
        rngs=joined(lambda p: p.rngs),
        greedy=frozenset(name for name, (_, p, own) in places.items() if own in p.greedy),
        moments=joined(lambda p: p.moments),
        scripts=joined(lambda p: p.scripts),
        roles={name: side for name, (side, *_) in places.items()},
    )
