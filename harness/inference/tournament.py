"""`evaluate --against`, and `tournament`, in which everyone plays everyone."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

from harness.config.self_play import RANDOM
from harness.errors import ConfigError
from harness.inference.evaluation import check_options, explore_for
from harness.inference.final.later import STORED_IN_THE_RUN
from harness.inference.loading import LoadedPolicies
from harness.inference.matches import Referee
from harness.inference.players import Entry, Player, load_players, warnings_about
from harness.inference.video import VideoRecorder
from harness.selfplay import ratings

Named = str | os.PathLike[str]
_log = logging.getLogger(__name__)


class Tournament:
    """Every player meets the others in the environment of the first that is a run."""

    def __init__(
        self,
        episodes: int,
        seed: int,
        sides: Sequence[str],
        overrides: Sequence[str],
        explore: bool | None,
    ) -> None:
        """Without `explore`, each network acts in the way that is stored with it."""
        check_options(episodes, seed, overrides)
        for assignment in overrides:
            if ".fixed" in (path := assignment.partition("=")[0].strip()):
                raise ConfigError(
                    f"--set {assignment} would be ignored: the players take every seat."
                )
            if path.startswith(STORED_IN_THE_RUN):
                raise ConfigError(
                    f"--set {assignment} would be ignored: only the players play here."
                )
        self._seeds, self._sides, self._overrides = range(seed, seed + episodes), sides, overrides
        self._explore = explore

    def one_against_others(
        self, run: Entry, opponents: Sequence[Named], recorder: VideoRecorder | None
    ) -> dict[str, Any]:
        if not run.is_run:
            raise ConfigError(f"{run.name} is no run. It can be an opponent, after --against.")
        matches: list[dict[str, Any]] = []
        with ExitStack() as stack:
            host, referee, (player, *others) = self._open([run, *_entries(opponents, run)], stack)
            for opponent in others:
                _log.info("Playing against %s", opponent.name)
                if not (
                    match := referee.play(player, opponent, recorder=None if matches else recorder)
                ):
                    raise ConfigError(_never_meet(player, opponent))
                origin = {f"opponent_{key}": value for key, value in _origin(opponent).items()}
                matches.append(match.to_json() | origin)
        results = {"matches": matches, "video": recorder and recorder.save()}
        return host.origin | self._conditions(host, referee, [player, *others]) | results

    def round_robin(self, named: Sequence[Named]) -> dict[str, Any]:
        for assignment in (each for each in self._overrides if "evaluation.explore" in each):
            raise ConfigError(
                f"--set {assignment} would be ignored. A tournament has --greedy and --explore."
            )
        if len(named) == 1 and (only := Entry.parse(named[0])).is_run and only.iteration is None:
            entries = replace(only, is_every_checkpoint=True).expanded()
        else:
            entries = _entries(named)
        entries = list({each.name: each for each in [*entries, Entry(RANDOM)]}.values())
        with ExitStack() as stack:
            host, referee, players = self._open(entries, stack)
            pairs, matches = list(combinations(players, 2)), []
            for number, (player, opponent) in enumerate(pairs, 1):
                _log.info(
                    "Match %d of %d: %s and %s", number, len(pairs), player.name, opponent.name
                )
                if match := referee.play(player, opponent):
                    matches.append(match)
                else:
                    referee.warnings.append(_never_meet(player, opponent))
        records = {(each.player, each.opponent): each.record for each in matches}
        rated = ratings.fit_ratings(records, RANDOM)
        players.sort(key=lambda each: -rated[each.name].value)
        return self._conditions(host, referee, players) | {
            "ratings": [_standing(each, rated[each.name]) for each in players],
            "points": ratings.points_table(records, [each.name for each in players]),
            "cycles": list(map(list, ratings.find_cycles(records))),
            "matches": [each.to_json() for each in matches],
        }

    def _open(
        self, entries: Sequence[Entry], stack: ExitStack
    ) -> tuple[LoadedPolicies, Referee, list[Player]]:
        host, players = load_players(entries, self._seeds[0], stack, self._overrides)
        explore = explore_for(host.experiment, self._overrides, self._explore)
        players = [
            replace(each, source=each.source.exploring(explore))
            if isinstance(each.source, LoadedPolicies)
            else each
            for each in players
        ]
        referee = Referee(host, self._sides, self._seeds)
        referee.warnings += warnings_about(players, host)
        for player in players:
            referee.admit(player)
        return host, referee, players

    def _conditions(
        self, host: LoadedPolicies, referee: Referee, players: Sequence[Player]
    ) -> dict[str, Any]:
        ways = {each.source.explores for each in players if isinstance(each.source, LoadedPolicies)}
        return {
            "explore": ways.pop() if len(ways) == 1 else None,
            "episodes": len(self._seeds),
            "seed": self._seeds[0],
            "changed_args": host.changed_args,
            "sides": list(referee.sides.names),
            "warnings": list(dict.fromkeys(referee.warnings)),
        }


def _entries(named: Sequence[Named], subject: Entry | None = None) -> list[Entry]:
    """Other checkpoints of the subject's run are from its `--trial`."""
    entries = list(map(Entry.parse, named))
    for index, each in enumerate(entries):
        if subject and each.location and Path(each.location) == Path(subject.location):
            entries[index] = replace(each, trial=subject.trial)
    return [entry for each in entries for entry in each.expanded()]


def _never_meet(player: Player, opponent: Player) -> str:
    return f"{player.name} and {opponent.name} cannot meet: both can take only the same side."


def _standing(player: Player, rating: ratings.Rating) -> dict[str, Any]:
    figures = {"player": player.name, "rating": rating.value, "interval": rating.interval}
    return figures | _origin(player)


def _origin(player: Player) -> dict[str, Any]:
    origin = player.source.origin if isinstance(player.source, LoadedPolicies) else {}
    return {key: origin.get(key) for key in ("trial", "iteration")}
