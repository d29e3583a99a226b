"""Plays two players against each other, from both sides and on the same seeds."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from harness import usercode
from harness.envs.schedule import make_envs
from harness.envs.sides import Sides
from harness.errors import ConfigError, EnvError
from harness.inference.evaluation import interval
from harness.inference.loading import LoadedPolicies
from harness.inference.players import Player
from harness.inference.seating import Seat, Seating, take_seat
from harness.inference.video import VideoRecorder
from harness.ratings import GENERAL_SUM, Record, is_constant_sum, rate_interval
from harness.sampling.collector import MAX_EPISODE_STEPS, Collector
from harness.seeding import seeded_globally


class Game(NamedTuple):
    own: float
    other: float
    """The sums of each side's rewards."""
    checksum: int
    """Of what the networks saw and did."""


@dataclass(frozen=True)
class Match:
    player: str
    opponent: str
    by_side: dict[str, list[Game]]
    """The games in which the player took each side."""

    @property
    def games(self) -> list[Game]:
        return [game for games in self.by_side.values() for game in games]

    @property
    def record(self) -> Record:
        return _record(self.games)

    def to_json(self) -> dict[str, Any]:
        sides = {side: _figures(games) for side, games in self.by_side.items()}
        names = {"player": self.player, "opponent": self.opponent}
        return names | _figures(self.games) | {"sides": sides}


class Referee:
    """Plays matches in the environment of `host`, and collects what the user should know."""

    def __init__(
        self, host: LoadedPolicies, sides: Sequence[str], seeds: range, *, explore: bool
    ) -> None:
        self._host, self._seeds, self.explore = host, seeds, explore
        if host.experiment.self_play and not sides:
            self.sides = Sides.for_self_play(host.layout, host.experiment.self_play)
        else:
            self.sides = Sides.from_options(host.layout, sides)
        self._seats: dict[int, dict[str, Seat]] = {}
        self.warnings = list(self.sides.warnings)

    def admit(self, player: Player) -> None:
        """Find the sides that a player can take. Raises if there are none."""
        found = {s: take_seat(player, s, self.sides, self._host.layout) for s in self.sides.names}
        seats = self._seats[id(player)] = {s: e for s, e in found.items() if isinstance(e, Seat)}
        refusals = [
            f"{player.name} cannot play as {side}: {why}."
            for side, why in found.items()
            if side not in seats
        ]
        if not seats:
            raise ConfigError("\n".join(refusals))
        self.warnings += [f"{text} Its results are from the other side alone." for text in refusals]
        self.warnings += [
            f"{player.name} was not trained as {side}. Its policy {seat.stand_in} plays there too."
            for side, seat in seats.items()
            if seat.stand_in
        ]

    def play(
        self, player: Player, opponent: Player, recorder: VideoRecorder | None = None
    ) -> Match | None:
        """None if both can take only the same side. The recorder gets the first game."""
        ours, theirs = self._seats[id(player)], self._seats[id(opponent)]
        by_side: dict[str, list[Game]] = {}
        for own, other in (self.sides.names, self.sides.names[::-1]):
            if own in ours and other in theirs:
                seating = Seating({own: ours[own], other: theirs[other]}, self.sides, self._host)
                with usercode.user_code_errors("The environment or a player raised an exception."):
                    by_side[own] = list(self._games(seating, own, None if by_side else recorder))
        if not by_side:
            return None
        match = Match(player.name, opponent.name, by_side)
        self.warnings += _doubts(match)
        return match

    def _games(self, seating: Seating, own: str, recorder: VideoRecorder | None) -> Iterator[Game]:
        experiment, variant = self._host.experiment, self._host.variant
        (adapter,) = (
            [recorder.open_env(experiment, variant)]
            if recorder
            else make_envs(experiment, [0], variant)
        )
        with closing(env := seating.vector_env(adapter)):
            greedy = () if self.explore else seating.actors
            collector = Collector(env, seating.actors, experiment, greedy=greedy)
            for seed in self._seeds:
                checksum = 0
                with seeded_globally(seed):
                    env.reset(0, seed)
                    for _ in range(MAX_EPISODE_STEPS):
                        if recorder and seed == self._seeds[0]:
                            recorder.add(env.adapters[0])
                        seen = [each.observations for each in collector.observe().values()]
                        actions = collector.act(np.ones(1, bool))
                        for array in (*seen, *(rows for _, rows in actions.values())):
                            checksum = zlib.crc32(array.tobytes(), checksum)
                        if env.step([0], actions):
                            break
                    else:
                        raise EnvError(f"A game has not ended in {MAX_EPISODE_STEPS:,} steps.")
                env.poll()  # Nobody acts on the final observations.
                returns = [0.0, 0.0]
                for policy, value in env.episode_stats.episodes.pop().returns.items():
                    returns[seating.side_of_policy[policy] != own] += value
                yield Game(returns[0], returns[1], checksum if seating.actors else seed)


def _record(games: Sequence[Game]) -> Record:
    return Record.of((game.own, game.other) for game in games)


def _figures(games: Sequence[Game]) -> dict[str, Any]:
    record = _record(games)
    figures: dict[str, Any] = record.rates()
    for outcome, count in zip(("win", "draw", "loss"), record[:3], strict=True):
        figures[f"{outcome}_interval"] = rate_interval(count, len(games))
    returns = [game.own for game in games]
    return figures | {"return_mean": fmean(returns), "return_interval": interval(returns)}


def _doubts(match: Match) -> Iterator[str]:
    for side, games in match.by_side.items():
        if len(games) > 1 and len(set(games)) == 1:
            yield (
                f"{match.player} as {side} played the same game {len(games)} times against "
                f"{match.opponent}, so the interval says little of its strength. Sampled "
                "actions would vary the games."
            )
    if not is_constant_sum([(game.own, game.other) for game in match.games]):
        yield GENERAL_SUM
