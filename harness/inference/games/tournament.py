"""`evaluate --against`, and `tournament`, in which everyone plays everyone."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

from harness.config.document import native_path, paths_of
from harness.config.self_play import RANDOM
from harness.envs.vector.scripted_policy import Script
from harness.errors import ConfigError
from harness.inference.evaluation import STORED_IN_THE_RUN, Options
from harness.inference.games.matches import Referee, record_of
from harness.inference.games.players import Entry, scripted
from harness.inference.loading import LoadedPolicies
from harness.inference.video import VideoRecorder
from harness.runs.reader import Location
from harness.selfplay import ratings

_NEVER_MEET = "{0.name} and {1.name} cannot meet: both can take only the same side."
_log = logging.getLogger(__name__)


class Tournament:
    """Every player meets the others in the environment of the first that is a run."""

    def __init__(self, options: Options, sides: Sequence[str]) -> None:
        self._options, self._sides = options, sides
        for path in paths_of(options.overrides):
            if ".fixed" in path or path.startswith(STORED_IN_THE_RUN):
                raise ConfigError(f"--set {path} would be ignored: only the players play here.")

    def one_against_others(
        self, run: Entry, opponents: Sequence[Location], recorder: VideoRecorder | None
    ) -> dict[str, Any]:
        if not run.is_run:
            raise ConfigError(f"{run.name} is no run. It can be an opponent, after --against.")
        entries, matches = [run], []
        for entry in map(Entry.parse, opponents):
            is_same_run = entry.location and Path(entry.location) == Path(run.location)
            entries += replace(entry, trial=run.trial if is_same_run else None).expanded()
        with self._open(entries) as (referee, players):
            player, *others = players
            for opponent in others:
                _log.info("Playing against %s", opponent.name)
                if not (match := referee.play(player, opponent, recorder=recorder)).games:
                    raise ConfigError(_NEVER_MEET.format(player, opponent))
                origin = _origin(opponent, "opponent_")
                matches.append(match.to_json(player.name, opponent.name) | origin)
        results = {"matches": matches, "video": recorder and recorder.save()}
        return player.origin | self._conditions(referee, players) | results

    def round_robin(self, named: Sequence[Location]) -> dict[str, Any]:
        if "evaluation.explore" in paths_of(self._options.overrides):
            raise ConfigError(
                "--set evaluation.explore would be ignored. Use --greedy or --explore."
            )
        entries, matches = list(map(Entry.parse, named)), {}
        if len(entries) == 1 and entries[0].is_run and entries[0].iteration is None:
            entries = [replace(entries[0], is_every_checkpoint=True)]
        by_name = {e.name: e for entry in [*entries, Entry(RANDOM)] for e in entry.expanded()}
        with self._open(list(by_name.values())) as (referee, players):
            pairs = list(combinations(players, 2))
            for number, (one, other) in enumerate(pairs, 1):
                _log.info("Match %d of %d: %s and %s", number, len(pairs), one.name, other.name)
                if (match := referee.play(one, other)).games:
                    matches[one.name, other.name] = match
                else:
                    referee.warnings.append(_NEVER_MEET.format(one, other))
        records = {pair: record_of(match.evidence) for pair, match in matches.items()}
        rated = ratings.fit_ratings(records, RANDOM)
        players.sort(key=lambda each: -rated[each.name].value)
        return self._conditions(referee, players) | {
            "ratings": [_standing(each, rated[each.name]) for each in players],
            "points": ratings.points_table(records, [each.name for each in players]),
            "cycles": list(map(list, ratings.find_cycles(records))),
            "matches": [match.to_json(*names) for names, match in matches.items()],
        }

    @contextmanager
    def _open(self, entries: Sequence[Entry]) -> Iterator[tuple[Referee, list[LoadedPolicies]]]:
        if not (first := next((each for each in entries if each.is_run), None)):
            raise ConfigError("A game needs a run among its players, to take the environment from.")
        options, seed = self._options, self._options.seed
        seeds = {each: seed * len(entries) + n for n, each in enumerate(entries)}
        # Loading a run drops the code of the runs before it, so the host and the scripts come last.
        loaded = {e: e.load(seeds[e]) for e in entries if e.location and e is not first}
        with first.playable(seeds[first], options.overrides) as host:
            host.make_actors()
            loaded[first] = replace(host, name=first.name)
            for each in (each for each in entries if not each.location):
                script = Script.load(str(native_path(each.name)), f"The player {each.name}")
                loaded[each] = scripted(host, each.name, script)
            players = [loaded[e].exploring(options.explore_for(host.experiment)) for e in entries]
            referee = Referee(host, self._sides, range(seed, seed + options.episodes))
            for player in players:
                referee.warnings += [*player.warnings, *_other_game(player, host)]
                referee.admit(player)
            yield referee, players

    def _conditions(self, referee: Referee, players: Sequence[LoadedPolicies]) -> dict[str, Any]:
        ways = {each.explores for each in players if each.layout.policies}
        return {
            "explore": ways.pop() if len(ways) == 1 else None,
            "episodes": self._options.episodes,
            "seed": self._options.seed,
            "changed_args": referee.host.changed_args,
            "sides": list(referee.sides.names),
            "warnings": list(dict.fromkeys(referee.warnings)),
        }


def _other_game(player: LoadedPolicies, host: LoadedPolicies) -> Iterator[str]:
    """Each run has a copy of the code, so only a file's name can be compared."""
    ours, theirs = (
        {
            "env.source": Path(env.source).name,
            "env.args": env.args,
            "env.wrappers": [(Path(each.source).name, each.args) for each in env.wrappers],
        }
        for env in (host.experiment.env, player.experiment.env)
    )
    differing = [key for key in ours if ours[key] != theirs[key]]
    if differing and not player.experiment.env.is_external:
        yield f"{player.name} was trained with other {' and '.join(differing)} than these."


def _standing(player: LoadedPolicies, rating: ratings.Rating) -> dict[str, Any]:
    figures = {"player": player.name, "rating": rating.value, "interval": rating.interval}
    return figures | _origin(player)


def _origin(player: LoadedPolicies, prefix: str = "") -> dict[str, Any]:
    return {prefix + key: player.origin.get(key) for key in ("trial", "iteration")}
