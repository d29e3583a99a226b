"""Puts a player on each side of a game, or in each policy's place, with its own inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from harness.envs.adapters import Agent
from harness.envs.layout import EnvLayout, PolicyMapping, PolicySpaces
from harness.envs.vector.normalizer import Normalizer
from harness.envs.vector.scripted_policy import Script
from harness.errors import EnvError
from harness.inference.episodes import Lineup
from harness.inference.loading import LoadedPolicies
from harness.inference.players import Player
from harness.models.actor import Actor
from harness.spaces.structure import enclosing

T = TypeVar("T")


@dataclass(frozen=True)
class Seat:
    """A player on one side."""

    player: Player
    side: str
    stand_in: str | None = None
    """The policy that plays all the side's agents, where the player trained none for them."""


def take_seat(player: Player, side: str, agents: Sequence[str], game: EnvLayout) -> Seat | str:
    """The seat, or else why the player cannot take that side."""
    if not isinstance(loaded := player.source, LoadedPolicies):
        return Seat(player, side)
    policies, learners = loaded.layout.policies, loaded.learners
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

    def __init__(
        self,
        seats: Mapping[str, Seat],
        side_of: Callable[[Agent], str],
        agents: Mapping[str, Sequence[str]],
        host: LoadedPolicies,
    ) -> None:
        """`agents` are those of each side that are known before play."""
        super().__init__({}, is_literal=False)
        self._seats, self._side_of, self._agents, self._host = seats, side_of, agents, host

    def policy_of(self, agent: Agent) -> str:
        seat = self._seats[self._side_of(agent)]
        return _name(seat.side, seat.stand_in or self._layout_of(seat).mapping.policy_of(agent))

    def lineup(self) -> Lineup:
        """Each side's rewards are reported under its name."""
        layout = EnvLayout(self, {}, mask_key=self._host.layout.mask_key)
        actors: dict[str, Actor] = {}
        normalizers: dict[str, Normalizer] = {}
        scripts, greedy, rngs, roles = dict[str, Script](), set[str](), [], dict[str, str]()
        for side, seat in self._seats.items():
            source, own = seat.player.source, self._layout_of(seat)
            names = list(own.policies if isinstance(source, LoadedPolicies) else own.all_policies)
            if own.mapping.is_literal:  # There may be hundreds, and each side needs only its own.
                used = set(map(self.policy_of, self._agents[side]))
                names = [name for name in names if _name(side, name) in used]
            roles |= {_name(side, name): side for name in names}
            if isinstance(source, LoadedPolicies):
                layout.policies.update(_on(side, names, own.policies))
                actors |= _on(side, names, source.actors)
                normalizers |= _on(side, names, source.normalizers())
                greedy |= {_name(side, name) for name in source.greedy}
                rngs += [source.rngs[name] for name in names]
            else:
                for name, spaces in _on(side, names, own.all_policies).items():
                    # A script is not bound to the range that a network was trained to act in.
                    is_trained = spaces.actions.within is not spaces.actions.space
                    actions = spaces.actions
                    if is_trained:
                        actions = actions.for_bounds(actions.within)
                    layout.fixed[name] = replace(spaces, actions=actions)
                scripts |= {_name(side, name): source for name in names}
        return Lineup(layout, actors, normalizers, greedy, rngs, scripts, roles)

    def _layout_of(self, seat: Seat) -> EnvLayout:
        source = seat.player.source
        return source.layout if isinstance(source, LoadedPolicies) else self._host.layout


def _name(side: str, policy: str) -> str:
    return f"{policy} on {side}"


def _on(side: str, names: Sequence[str], by_policy: Mapping[str, T]) -> dict[str, T]:
    return {_name(side, name): by_policy[name] for name in names if name in by_policy}
