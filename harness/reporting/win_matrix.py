"""Who beat whom in a self-play trial, from its newest checkpoint."""

from dataclasses import dataclass
from typing import NamedTuple

from harness.errors import ConfigError
from harness.runs import checkpoint
from harness.runs.reader import StoredRun
from harness.runs.summary import TrialSummary
from harness.selfplay import ratings
from harness.selfplay.ratings import Rating, Record

MAX_SNAPSHOTS = 21
"""The default pool, and the newest weights."""


class Cell(NamedTuple):
    points: float
    record: Record


@dataclass(frozen=True)
class WinMatrix:
    players: dict[str, Rating]
    """The fixed opponents, and then the snapshots by the numbers of their iterations."""
    rows: list[list[Cell | None]]
    cycles: list[tuple[str, str, str]]

    @classmethod
    def of(cls, run: StoredRun, trial: TrialSummary) -> "WinMatrix | None":
        try:
            valid = run.directory.trial(trial.id).checkpoints()[0] if trial.self_play else []
            snapshot = checkpoint.read(valid[-1].path)
        except (IndexError, ConfigError):  # A run that is going on may have deleted it.
            return None
        if "ratings" not in (league := snapshot.metadata["league"]):
            return None
        records = {(a, b): Record(*rest) for a, b, *rest in league["history"]["records"]}
        for name, each in ratings.added_up(league["recent"]).items():
            records[str(snapshot.iteration), name] = each
        rated = {name: Rating(*each) for name, each in league["ratings"].items()}
        past = sorted(rated.keys() & {*league["pool"], str(snapshot.iteration)}, key=int)
        names = [name for name in rated if not name.isdecimal()] + past[-MAX_SNAPSHOTS:]
        scale, met = ratings.full_margin(records.values()), ratings.both_ways(records)
        rows = [
            [Cell(met[a, b].points(scale), met[a, b]) if (a, b) in met else None for b in names]
            for a in names
        ]
        shown = {pair: each for pair, each in records.items() if set(pair) <= set(names)}
        return (
            cls({n: rated[n] for n in names}, rows, ratings.find_cycles(shown)) if names else None
        )
