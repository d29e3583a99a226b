"""Plays two players against each other, from both sides and on the same seeds."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import tee
from statistics import fmean
from typing import Any, NamedTuple

from harness import usercode
from harness.envs.vector.episode_set import EpisodeSet
from harness.envs.vector.episode_stats import Episode
from harness.envs.vector.info_sums import InfoSums
from harness.envs.vector.timestep import Actions, TimeSteps
from harness.errors import ConfigError
from harness.estimates import Estimate
from harness.inference.episodes import RAISED, OnStep, play_episodes
from harness.inference.games.seating import Seat, seated, take_seat
from harness.inference.loading import LoadedPolicies
from harness.selfplay.ratings import GENERAL_SUM, Record, is_constant_sum, rate_interval
from harness.selfplay.sides import Sides

_MARGIN = "half the margin"


class Game(NamedTuple):
    own: float
    other: float
    """The sums of each side's rewards."""
    checksum: int
    """Of what the networks saw and did."""
    length: int


class Match(NamedTuple):
    by_side: dict[str, list[Game]]
    """The games in which the player took each side."""
    distinct: dict[str, list[Game]]
    """The same, but a game that greedy players have only repeated counts once."""

    @classmethod
    def of(
        cls,
        player: LoadedPolicies,
        opponent: LoadedPolicies,
        by_side: dict[str, list[Game]],
        warnings: list[str],
    ) -> "Match":
        """`warnings` gains what the user should know of it."""
        match = cls(by_side, dict(by_side))
        for side, games in by_side.items():
            if not (player.explores or opponent.explores) and len(set(games)) == 1 < len(games):
                match.distinct[side] = games[:1]
                warnings.append(
                    f"{player.name} as {side} played the same game {len(games)} times against "
                    f"{opponent.name}, which counts as one. With --explore the games would vary."
                )
        if not is_constant_sum([(game.own, game.other) for game in match.games]):
            warnings.append(GENERAL_SUM)
        return match

    @property
    def games(self) -> list[Game]:
        return [game for games in self.by_side.values() for game in games]

    @property
    def evidence(self) -> list[Game]:
        """Both sides weigh the same, unless each has only repeated one game."""
        distinct = [game for games in self.distinct.values() for game in games]
        return distinct if len(distinct) == len(self.by_side) else self.games

    def to_json(self, player: str, opponent: str) -> dict[str, Any]:
        sides = {side: _figures(games, self.distinct[side]) for side, games in self.by_side.items()}
        names = {"player": player, "opponent": opponent}
        return names | _figures(self.games, self.evidence) | {"sides": sides}


class Referee:
    """Plays matches in the environment of `host`, and collects what the user should know."""

    def __init__(self, host: LoadedPolicies, sides: Sequence[str]) -> None:
        self.host = host
        self.sides = Sides(host.layout, host.experiment.self_play, sides)
        self._seats: dict[LoadedPolicies, dict[str, Seat]] = {}
        self.warnings = list(self.sides.warnings)

    def admit(self, player: LoadedPolicies) -> None:
        """Find the sides that a player can take. Raises if there are none."""
        seats, refusals = self._seats.setdefault(player, {}), []
        for side, agents in self.sides.agents.items():
            try:
                seats[side] = take_seat(player, side, agents, self.host.layout)
            except ConfigError as error:
                refusals.append(str(error))
        if not seats:
            raise ConfigError("\n".join(refusals))
        self.warnings += [f"{text} Its results are from the other side alone." for text in refusals]
        self.warnings += [
            f"{player.name} was not trained as {side}. Its policy {seat.stand_in} plays there too."
            for side, seat in seats.items()
            if seat.stand_in
        ]

    def sides_for(self, player: LoadedPolicies, opponent: LoadedPolicies) -> list[str]:
        """Those that the player takes against it. None if both can take only the same side."""
        ours, theirs, names = self._seats[player], self._seats[opponent], self.sides.names
        return [own for own, other in (names, names[::-1]) if own in ours and other in theirs]

    def play(
        self,
        player: LoadedPolicies,
        opponent: LoadedPolicies,
        side: str,
        seeds: Iterable[int],
        **options: Any,
    ) -> list[Game]:
        """The games in which the player takes that side. `play_episodes` gets the options."""
        (other,) = (each for each in self.sides.names if each != side)
        seats = {side: self._seats[player][side], other: self._seats[opponent][other]}
        with usercode.user_code_errors(RAISED):
            return list(self._games(seats, seeds, **options))

    def against_all(
        self,
        player: LoadedPolicies,
        opponents: Sequence[LoadedPolicies],
        seeds: Sequence[int],
        **options: Any,
    ) -> Iterator[Episode]:
        """For each seed, the player's games against all of them, as one episode."""
        for each in (player, *opponents):
            self.admit(each)
        played = [
            self.play(player, opponent, side, seeds, **options)
            for opponent in opponents
            for side in self.sides_for(player, opponent)
        ]
        for games in zip(*played, strict=True):
            record, infos = record_of(games), InfoSums()
            infos.add({k: v for k, v in record.rates().items() if k != "games"}, is_last=False)
            length = round(fmean(game.length for game in games))
            yield Episode(length, {_MARGIN: record.mean_margin / 2}, infos=infos)

    def _games(
        self,
        seats: dict[str, Seat],
        seeds: Iterable[int],
        on_step: OnStep = lambda *_: None,
        **options: Any,
    ) -> Iterator[Game]:
        both, checksum = seated(self.host, seats, self.sides.side_of), 0

        def watch(seen: dict[str, TimeSteps], actions: dict[str, Actions]) -> None:
            nonlocal checksum
            arrays = [e.observations for e in seen.values()] + [e.actions for e in actions.values()]
            for array in arrays:
                checksum = zlib.crc32(array.tobytes(), checksum)
            on_step(seen, actions)

        seeds, again = tee(seeds)
        episodes = play_episodes(both, seeds, on_step=watch, **options)
        for episode, seed in zip(episodes, again, strict=True):
            own, other = (episode.score([side]) for side in seats)
            yield Game(own, other, checksum if both.layout.policies else seed, episode.length)
            checksum = 0


def as_episode_set(episodes: Sequence[Episode]) -> EpisodeSet:
    """Of those from `against_all`. The score is half the margin, which in a zero-sum game is the
    return, and the infos are the rates of wins, draws and losses."""
    return EpisodeSet(episodes, [], [_MARGIN])


def record_of(games: Sequence[Game]) -> Record:
    return Record.of((game.own, game.other) for game in games)


def _figures(games: Sequence[Game], distinct: Sequence[Game]) -> dict[str, Any]:
    figures: dict[str, Any] = record_of(games).rates()
    for outcome, count in zip(("win", "draw", "loss"), record_of(distinct)[:3], strict=True):
        figures[f"{outcome}_interval"] = rate_interval(count, len(distinct))
    interval = Estimate.of([game.own for game in distinct]).interval()
    mean = fmean(game.own for game in games)
    return figures | {"return_mean": mean, "return_interval": interval and list(interval)}
