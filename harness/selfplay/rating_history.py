"""The ratings of a run's snapshots, in a bounded space however long it runs.

The pool and the newest retired snapshots keep their games, and are fitted together. An older one
keeps only its last rating. From then on each fit is shifted to agree with the one before: the
dropped games were the link to the random player, whom a strong policy beats every time.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import Any

from harness.config.self_play import RANDOM
from harness.selfplay.ratings import Rating, Record, fit_ratings

MAX_RETIRED = 80
"""How many snapshots that have left the pool keep their games."""
MAX_SETTLED = 200


@dataclass
class RatingHistory:
    records: dict[tuple[str, str], Record] = field(default_factory=dict)
    """Of each snapshot against those before it, and against the fixed opponents."""
    settled: dict[str, Rating] = field(default_factory=dict)
    """The last ratings of the snapshots whose games were dropped."""
    reference: dict[str, Rating] = field(default_factory=dict)
    """The ratings of the others at that time."""

    def ratings(self, name: str, games: Mapping[str, Record]) -> dict[str, Rating]:
        """Everyone's, with one more player, who has those records."""
        fitted = fit_ratings(self._with(name, games), RANDOM)
        if known := [each for each in self.reference if each in fitted]:
            shift = fmean(self.reference[each].value - fitted[each].value for each in known)
            least_error = min(self.reference[each].error for each in known)
            fitted = {
                each: Rating(value + shift, max(error, least_error))
                for each, (value, error) in fitted.items()
            } | {RANDOM: fitted[RANDOM]}
        return self.settled | fitted

    def add(self, name: str, games: Mapping[str, Record], pool: Collection[str]) -> None:
        self.records = self._with(name, games)
        snapshots = {each for pair in self.records for each in pair if each.isdecimal()}
        if not (dropped := set(sorted(snapshots - set(pool), key=int)[:-MAX_RETIRED])):
            return
        rated = self.ratings(name, {})
        self.settled |= {each: rated[each] for each in sorted(dropped & rated.keys())}
        self.reference = {
            each: rated[each] for each in sorted(snapshots - dropped) if each in rated
        }
        self.records = {pair: e for pair, e in self.records.items() if dropped.isdisjoint(pair)}
        while len(self.settled) > MAX_SETTLED:
            closest = min(pairwise(sorted(map(int, self.settled))), key=lambda p: p[1] - p[0])
            del self.settled[min(map(str, closest), key=self.settled.__getitem__)]

    def to_json(self) -> dict[str, Any]:
        records = [[*pair, *each] for pair, each in self.records.items()]
        return {"records": records, "settled": dict(self.settled), "reference": self.reference}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "RatingHistory":
        settled, reference = (
            {name: Rating(*each) for name, each in stored.get(key, {}).items()}
            for key in ("settled", "reference")
        )
        records = {(a, b): Record(*rest) for a, b, *rest in stored.get("records", ())}
        return cls(records, settled, reference)

    def _with(self, name: str, games: Mapping[str, Record]) -> dict[tuple[str, str], Record]:
        return self.records | {(name, opponent): each for opponent, each in games.items()}
