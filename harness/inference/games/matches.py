"""Plays two players against each other, from both sides and on the same seeds."""

import zlib
from collections.abc import Iterator, Sequence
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

    def __init__(self, host: LoadedPolicies, sides: Sequence[str], seeds: Sequence[int]) -> None:
        self.host, self._seeds = host, seeds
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

    def play(self, player: LoadedPolicies, opponent: LoadedPolicies, **options: Any) -> Match:
        """It has no games if both can take only the same side. `play_episodes` gets the options."""
        ours, theirs, match = self._seats[player], self._seats[opponent], Match({}, {})
        for own, other in (self.sides.names, self.sides.names[::-1]):
            if own not in ours or other not in theirs:
                continue
            with usercode.user_code_errors(RAISED):
                games = list(self._games({own: ours[own], other: theirs[other]}, **options))
            match.by_side[own] = match.distinct[own] = games
            if not (player.explores or opponent.explores) and len(set(games)) == 1 < len(games):
                match.distinct[own] = games[:1]
                self.warnings.append(
                    f"{player.name} as {own} played the same game {len(games)} times against "
                    f"{opponent.name}, which counts as one. With --explore the games would vary."
                )
        if not is_constant_sum([(game.own, game.other) for game in match.games]):
            self.warnings.append(GENERAL_SUM)
        return match

    def against_all(
        self, player: LoadedPolicies, opponents: Sequence[LoadedPolicies], **options: Any
    ) -> Iterator[Episode]:
        """For each seed, the player's games against all of them, as one episode."""
        for each in (player, *opponents):
            self.admit(each)
        matches = [self.play(player, opponent, **options) for opponent in opponents]
        for games in zip(*(own for each in matches for own in each.by_side.values()), strict=True):
            record, infos = record_of(games), InfoSums()
            infos.add({k: v for k, v in record.rates().items() if k != "games"}, is_last=False)
            length = round(fmean(game.length for game in games))
            yield Episode(length, {_MARGIN: record.mean_margin / 2}, infos=infos)

    def _games(
        self, seats: dict[str, Seat], on_step: OnStep = lambda *_: None, **options: Any
    ) -> Iterator[Game]:
        both, checksum = seated(self.host, seats, self.sides.side_of), 0

        def watch(seen: dict[str, TimeSteps], actions: dict[str, Actions]) -> None:
            nonlocal checksum
            arrays = [e.observations for e in seen.values()] + [e.actions for e in actions.values()]
            for array in arrays:
                checksum = zlib.crc32(array.tobytes(), checksum)
            on_step(seen, actions)

        episodes = play_episodes(both, self._seeds, on_step=watch, **options)
        for episode, seed in zip(episodes, self._seeds, strict=True):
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
