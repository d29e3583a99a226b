"""Plays two players against each other, from both sides and on the same seeds."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from harness import usercode
from harness.config import Experiment
from harness.envs.vector.episode_set import EpisodeSet
from harness.envs.vector.episode_stats import Episode
from harness.envs.vector.info_sums import InfoSums
from harness.envs.vector.scripted_policy import Script
from harness.envs.vector.timestep import Actions, TimeSteps
from harness.errors import ConfigError
from harness.estimates import Estimate
from harness.inference.episodes import OnStep, play_episodes
from harness.inference.loading import LoadedPolicies
from harness.inference.players import Player
from harness.inference.seating import Seat, Seating, take_seat
from harness.selfplay.ratings import GENERAL_SUM, Record, is_constant_sum, rate_interval
from harness.selfplay.sides import Sides

LOSS_RATE = "loss_rate"
_MARGIN = "half the margin"


class Game(NamedTuple):
    own: float
    other: float
    """The sums of each side's rewards."""
    checksum: int
    """Of what the networks saw and did."""
    length: int


@dataclass(frozen=True)
class Match:
    player: str
    opponent: str
    by_side: dict[str, list[Game]]
    """The games in which the player took each side."""
    is_greedy: bool
    """Whether no network in it sampled its actions."""

    @property
    def games(self) -> list[Game]:
        return [game for games in self.by_side.values() for game in games]

    def distinct(self, games: Sequence[Game]) -> Sequence[Game]:
        """Greedy players may repeat one game, which then counts once as evidence."""
        return games[:1] if self.is_greedy and len(set(games)) == 1 else games

    @property
    def record(self) -> Record:
        """For the ratings. Both sides weigh the same, unless each has only repeated one game."""
        return _record(self._evidence)

    @property
    def _evidence(self) -> list[Game]:
        distinct = [game for games in self.by_side.values() for game in self.distinct(games)]
        return distinct if len(distinct) == len(self.by_side) else self.games

    def to_json(self) -> dict[str, Any]:
        sides = {
            side: _figures(games, self.distinct(games)) for side, games in self.by_side.items()
        }
        names = {"player": self.player, "opponent": self.opponent}
        return names | _figures(self.games, self._evidence) | {"sides": sides}


class Referee:
    """Plays matches in the environment of `host`, and collects what the user should know."""

    def __init__(self, host: LoadedPolicies, sides: Sequence[str], seeds: Sequence[int]) -> None:
        self._host, self._seeds = host, seeds
        if host.experiment.self_play and not sides:
            self.sides = Sides.for_self_play(host.layout, host.experiment.self_play)
        else:
            self.sides = Sides.from_options(host.layout, sides)
        self._seats: dict[int, dict[str, Seat]] = {}
        self.warnings = list(self.sides.warnings)

    def admit(self, player: Player) -> None:
        """Find the sides that a player can take. Raises if there are none."""
        found = {
            s: take_seat(player, s, each, self._host.layout)
            for s, each in self.sides.agents.items()
        }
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

    def play(self, player: Player, opponent: Player, **options: Any) -> Match | None:
        """None if both can take only the same side. The options are those of `play_episodes`."""
        ours, theirs = self._seats[id(player)], self._seats[id(opponent)]
        by_side: dict[str, list[Game]] = {}
        for own, other in (self.sides.names, self.sides.names[::-1]):
            if own in ours and other in theirs:
                seats = {own: ours[own], other: theirs[other]}
                with usercode.user_code_errors("The environment or a player raised an exception."):
                    by_side[own] = list(self._games(seats, **options))
                options["recorder"] = None  # It gets only the first game.
        if not by_side:
            return None
        networks = (e.source for e in (player, opponent) if isinstance(e.source, LoadedPolicies))
        is_greedy = not any(each.explores for each in networks)
        match = Match(player.name, opponent.name, by_side, is_greedy)
        self.warnings += _doubts(match)
        return match

    def against_all(
        self, player: Player, opponents: Iterable[Player], **options: Any
    ) -> Iterator[Episode]:
        """For each seed, the player's games against all of them, as one episode."""
        self.admit(player)
        columns: list[list[Game]] = []
        for opponent in opponents:
            self.admit(opponent)
            match = self.play(player, opponent, **options)
            columns += match.by_side.values() if match else ()
        for games in zip(*columns, strict=True):
            record, infos = _record(games), InfoSums()
            infos.add({k: v for k, v in record.rates().items() if k != "games"}, is_last=False)
            length = round(fmean(game.length for game in games))
            yield Episode(length, {_MARGIN: record.mean_margin / 2}, infos=infos)

    def _games(
        self, seats: dict[str, Seat], on_step: OnStep | None = None, **options: Any
    ) -> Iterator[Game]:
        lineup = Seating(seats, self.sides.side_of, self.sides.agents, self._host).lineup()
        checksum = 0

        def watch(seen: dict[str, TimeSteps], actions: dict[str, Actions]) -> None:
            nonlocal checksum
            arrays = [e.observations for e in seen.values()] + [e.actions for e in actions.values()]
            for array in arrays:
                checksum = zlib.crc32(array.tobytes(), checksum)
            if on_step:
                on_step(seen, actions)

        episodes = play_episodes(self._host, lineup, self._seeds, on_step=watch, **options)
        for episode, seed in zip(episodes, self._seeds, strict=True):
            own, other = (episode.score([side]) for side in seats)
            yield Game(own, other, checksum if lineup.actors else seed, episode.length)
            checksum = 0


def fixed_opponent(experiment: Experiment, name: str) -> Player:
    assert experiment.self_play
    reference = experiment.self_play.fixed_opponents[name]
    return Player(name, Script.load(reference, f"self_play.opponents: {name}"))


def as_episode_set(episodes: Sequence[Episode]) -> EpisodeSet:
    """Of those from `against_all`. The score is half the margin, which in a zero-sum game is the
    return, and the infos are the rates of wins, draws and losses."""
    return EpisodeSet(episodes, [], [_MARGIN])


def _record(games: Sequence[Game]) -> Record:
    return Record.of((game.own, game.other) for game in games)


def _figures(games: Sequence[Game], distinct: Sequence[Game]) -> dict[str, Any]:
    figures: dict[str, Any] = _record(games).rates()
    for outcome, count in zip(("win", "draw", "loss"), _record(distinct)[:3], strict=True):
        figures[f"{outcome}_interval"] = rate_interval(count, len(distinct))
    interval = Estimate.of([game.own for game in distinct]).interval()
    mean = fmean(game.own for game in games)
    return figures | {"return_mean": mean, "return_interval": interval and list(interval)}


def _doubts(match: Match) -> Iterator[str]:
    for side, games in match.by_side.items():
        if len(match.distinct(games)) < len(games):
            yield (
                f"{match.player} as {side} played the same game {len(games)} times against "
                f"{match.opponent}, which counts as one. With --explore the games would vary."
            )
    if not is_constant_sum([(game.own, game.other) for game in match.games]):
        yield GENERAL_SUM
