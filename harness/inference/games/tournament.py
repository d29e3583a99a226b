"""`evaluate --against`, and `tournament`, in which everyone plays everyone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, combinations
from pathlib import Path
from typing import Any, NamedTuple

from harness.config.document import native_path, paths_of
from harness.config.self_play import RANDOM
from harness.envs.vector.scripted_policy import Script
from harness.errors import ConfigError
from harness.inference.evaluation import STORED_IN_THE_RUN, Options
from harness.inference.evaluators import Evaluators, Setup
from harness.inference.games.matches import Game, Match, Referee, record_of
from harness.inference.games.players import Entry, scripted
from harness.inference.loading import LoadedPolicies
from harness.inference.video import VideoRecorder
from harness.inference.workers.tasks import SeedQueue
from harness.runs.reader import Location, run_of
from harness.selfplay import ratings

_NEVER_MEET = "{0.name} and {1.name} cannot meet: both can take only the same side."
Pair = tuple[int, int]
"""The places of a player and its opponent among the entries."""


class _Lineup(NamedTuple):
    """The players as a worker has them."""

    host: LoadedPolicies
    players: list[LoadedPolicies]
    referee: Referee


class _Results(NamedTuple):
    players: list[LoadedPolicies]
    matches: dict[Pair, Match]
    conditions: dict[str, Any]
    video: str | None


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
        entries = [run]
        for entry in map(Entry.parse, opponents):
            is_same_run = entry.location and Path(entry.location) == Path(run.location)
            entries += replace(entry, trial=run.trial if is_same_run else None).expanded()
        notes = {(0, n): f"Playing against {each.name}" for n, each in enumerate(entries) if n}
        players, played, conditions, video = self._play(entries, notes, recorder, must_meet=True)
        matches = [
            match.to_json(run.name, players[other].name) | _origin(players[other], "opponent_")
            for (_, other), match in played.items()
        ]
        origin = players[0].origin | {"run": run.location}
        return origin | conditions | {"matches": matches, "video": video}

    def round_robin(self, named: Sequence[Location]) -> dict[str, Any]:
        if "evaluation.explore" in paths_of(self._options.overrides):
            raise ConfigError(
                "--set evaluation.explore would be ignored. Use --greedy or --explore."
            )
        entries = list(map(Entry.parse, named))
        if len(entries) == 1 and entries[0].is_run and entries[0].iteration is None:
            entries = [replace(entries[0], is_every_checkpoint=True)]
        by_name = {e.name: e for entry in [*entries, Entry(RANDOM)] for e in entry.expanded()}
        names, pairs = list(by_name), list(combinations(range(len(by_name)), 2))
        notes = {
            (one, other): f"Match {number} of {len(pairs)}: {names[one]} and {names[other]}"
            for number, (one, other) in enumerate(pairs, 1)
        }
        players, played, conditions, _ = self._play(list(by_name.values()), notes)
        matches = {(names[one], names[other]): match for (one, other), match in played.items()}
        records = {pair: record_of(match.evidence) for pair, match in matches.items()}
        rated = ratings.fit_ratings(records, RANDOM)
        players.sort(key=lambda each: -rated[each.name].value)
        return conditions | {
            "ratings": [_standing(each, rated[each.name]) for each in players],
            "points": ratings.points_table(records, [each.name for each in players]),
            "cycles": list(map(list, ratings.find_cycles(records))),
            "matches": [match.to_json(*names) for names, match in matches.items()],
        }

    def _play(
        self,
        entries: Sequence[Entry],
        pairs: dict[Pair, str],
        recorder: VideoRecorder | None = None,
        *,
        must_meet: bool = False,
    ) -> _Results:
        """Each pair has the note to log as it begins."""
        if not (host := next((each for each in entries if each.is_run), None)):
            raise ConfigError("A game needs a run among its players, to take the environment from.")
        unchosen = (each for each in entries if each.is_run and not run_of(each.location)[1])
        runs = {each: each.pinned() for each in dict.fromkeys([host, *unchosen])}
        options, (first, run) = self._options, runs[host]
        entries = [runs[each][0] if each in runs else each for each in entries]
        warnings = [text for _, each in runs.values() for text in each.warnings]
        with Evaluators(run, first.trial, options.overrides) as workers:
            setup = Setup(partial(self._open, entries, first))
            ((setup, found),) = workers.prepare([setup], partial(self._describe, list(pairs)))
            players, sides, conditions = found
            warnings += conditions["warnings"]
            for one, other in (pair for pair in pairs if must_meet and not sides[pair]):
                raise ConfigError(_NEVER_MEET.format(players[one], players[other]))
            tasks = []
            if recorder:
                pair = next(iter(pairs))
                record = partial(_record, pair, sides[pair][0], options.seed, recorder)
                tasks.append(workers.task(setup, record))
            for pair, note in pairs.items():
                for side, text in zip(sides[pair], (note, ""), strict=False):
                    play = partial(_games, pair, side)
                    tasks.append(workers.task(setup, play, options.seeds, note=text))
            results = iter(workers.run(tasks))
        warnings += workers.warnings
        video, matches = next(results) if recorder else None, {}
        for one, other in pairs:
            if by_side := {side: next(results) for side in sides[one, other]}:
                matches[one, other] = Match.of(players[one], players[other], by_side, warnings)
            else:
                warnings.append(_NEVER_MEET.format(players[one], players[other]))
        conditions["warnings"] = list(dict.fromkeys(warnings))
        return _Results(players, matches, conditions, video)

    @contextmanager
    def _open(self, entries: Sequence[Entry], first: Entry, **place: Any) -> Iterator[_Lineup]:
        options, seed = self._options, self._options.seed
        seeds = {each: seed * len(entries) + n for n, each in enumerate(entries)}
        # Loading a run drops the code of the runs before it, so the host and the scripts come last.
        loaded = {e: e.load(seeds[e]) for e in entries if e.location and e is not first}
        with first.playable(seeds[first], options.overrides, **place) as host:
            host.make_actors()
            loaded[first] = replace(host, name=first.name)
            for each in (each for each in entries if not each.location):
                script = Script.load(str(native_path(each.name)), f"The player {each.name}")
                loaded[each] = scripted(host, each.name, script)
            players = [loaded[e].exploring(options.explore_for(host.experiment)) for e in entries]
            referee = Referee(host, self._sides)
            for player in players:
                referee.warnings += [*player.warnings, *_other_game(player, host)]
                referee.admit(player)
            yield _Lineup(host, players, referee)

    def _describe(self, pairs: Sequence[Pair], lineup: _Lineup) -> Any:
        """The players, the sides that the first of each pair takes, and the conditions."""
        host, players, referee = lineup
        sides = {(a, b): referee.sides_for(players[a], players[b]) for a, b in pairs}
        ways = {each.explores for each in players if each.layout.policies}
        conditions = {
            "explore": ways.pop() if len(ways) == 1 else None,
            "episodes": self._options.episodes,
            "seed": self._options.seed,
            "changed_args": host.changed_args,
            "sides": list(referee.sides.names),
            "warnings": referee.warnings,
        }
        return [each.detached() for each in players], sides, conditions


def _games(pair: Pair, side: str, lineup: _Lineup, queue: SeedQueue) -> list[Game]:
    player, opponent = (lineup.players[each] for each in pair)
    seeds = chain.from_iterable(queue.chunks())
    return lineup.referee.play(player, opponent, side, seeds, after=0)


def _record(pair: Pair, side: str, seed: int, recorder: VideoRecorder, lineup: _Lineup) -> str:
    player, opponent = (lineup.players[each] for each in pair)
    lineup.referee.play(player, opponent, side, [seed], after=0, recorder=recorder)
    return recorder.save()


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
