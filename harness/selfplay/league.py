"""Self-play as the trainer sees it: the pool of snapshots, whom to play, and the ratings.

The games of the last `snapshot_every` iterations count for the current weights. A snapshot keeps
those as its own, and gains the games that later weights play against it.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from statistics import fmean
from typing import Any

from harness.config.self_play import RANDOM, SelfPlay
from harness.envs.vector.episode_stats import Episode
from harness.envs.vector.normalizer import RunningMeanStd
from harness.runs.checkpoint import POOL_PART, Arrays
from harness.selfplay import ratings
from harness.selfplay.opponents import LATEST, FrozenWeights, Matchmaking
from harness.selfplay.ratings import Rating, Record

FIXED_SHARE = 0.1
"""The least share of the games not against the current weights that fixed opponents get. It keeps
the ratings anchored, however weak those opponents have become."""
LEAST_FIXED_GAMES = 0.05
"""Of all games. With fewer, the common score would be of much earlier weights."""
COMMON_GAMES = 30
"""Where games are long, the common score goes back far enough to have this many of each kind."""
MAX_RETIRED, MAX_SETTLED = 80, 200
"""How many snapshots that have left the pool keep their games, and how many more their rating."""


class League:
    """A snapshot's name is the number of its iteration."""

    def __init__(self, settings: SelfPlay) -> None:
        self._settings, self._fixed = settings, list(settings.fixed_opponents)
        self.pool: dict[str, FrozenWeights] = {}
        self._history = RatingHistory()
        self._against_fixed: dict[str, list[tuple[int, Record]]] = defaultdict(list)
        self._recent: deque[dict[str, Record]] = deque(maxlen=settings.snapshot_every)
        """For each of the last iterations, the record against each opponent."""
        self._iteration = self._rated_since = 0
        self._is_general_sum = False

    def matchmaking(self) -> Matchmaking:
        """An opponent's weight is the square of the points that it takes, as in AlphaStar."""
        weights = {name: (1 - points) ** 2 for name, points in self._expected_points().items()}
        total, rest = sum(weights.values()), 1 - self._settings.latest
        fixed = max(FIXED_SHARE * rest, min(LEAST_FIXED_GAMES, rest / 2))
        shares = {name: (rest - fixed) * w / total for name, w in weights.items()}
        for name in self._fixed:
            shares[name] += fixed / len(self._fixed)
        fetchers = {name: partial(self.pool.__getitem__, name) for name in self.pool}
        return Matchmaking({LATEST: self._settings.latest} | shares, fetchers)

    def add(
        self, iteration: int, episodes: Sequence[Episode], weights: Callable[[], FrozenWeights]
    ) -> None:
        """Take in an iteration's games, and take a snapshot if one is due."""
        games = defaultdict(list)
        self._is_general_sum |= not ratings.is_constant_sum([e.side_returns for e in episodes])
        for episode in episodes:
            if episode.opponent not in (None, LATEST):
                games[episode.opponent].append(episode.returns_from_learners_side)
        self._recent.append({str(name): Record.of(each) for name, each in games.items()})
        self._iteration = iteration
        self._keep_for_common_score(self._recent[-1])
        if iteration % self._settings.snapshot_every == 0:
            self._shrink_pool(self._settings.pool - 1)
            self.pool[str(iteration)] = weights()
            self._history.add(str(iteration), self._current(), self.pool)

    def report(self) -> dict[str, Any]:
        """For an iteration's result. Snapshots go by age, so that the metrics keep their names."""
        current, opponents = self._current(), dict[str, Any]()
        for name in filter(current.__contains__, self._fixed):
            opponents[name] = current[name].rates()
        if past := [each for name, each in current.items() if name.isdecimal()]:
            opponents["pool"] = Record.total(past).rates()
        earlier = [name for name in reversed(self.pool) if name != str(self._iteration)]
        for age, name in enumerate(earlier, 1):
            if name in current:
                opponents[f"past_{age}"] = current[name].rates() | {"iteration": int(name)}
        details = {"pool_size": len(self.pool), "opponents": opponents}
        result = {"score": None, "common_score": self._common_score(), "self_play": details}
        if rating := self._ratings().get(str(self._iteration)):
            low, high = rating.interval
            details |= {"rating": rating.value, "rating_low": low, "rating_high": high}
            result |= {"score": rating.value, "score_sem": rating.error}
        return result | {"warnings": [ratings.GENERAL_SUM] if self._is_general_sum else []}

    def metadata(self) -> dict[str, Any]:
        """For a checkpoint."""
        rated = self._ratings()
        league = {
            "pool": list(self.pool),
            "rated_since": self._rated_since,
            "history": self._history.to_json(),
            "against_fixed": {name: list(kept) for name, kept in self._against_fixed.items()},
            "recent": list(self._recent),
            "ratings": {name: list(each) for name, each in rated.items()},
        }
        score = rated.get(str(self._iteration))
        return {
            "score": score and score.value,
            "common_score": self._common_score(),
            "league": league,
        }

    def arrays(self, policy: str) -> dict[str, Arrays]:
        """The parts of a checkpoint that hold a policy's snapshots."""
        parts = {}
        for name, frozen in self.pool.items():
            parts[f"{POOL_PART}{name}_weights"] = frozen.weights[policy]
            if stats := frozen.observation_stats.get(policy):
                parts[f"{POOL_PART}{name}_normalizer"] = stats.to_arrays()
        return parts

    def load(
        self, iteration: int, stored: dict[str, Any], policies: dict[str, dict[str, Arrays]]
    ) -> None:
        def part(key: str) -> dict[str, Arrays]:
            return {policy: parts[key] for policy, parts in policies.items() if key in parts}

        self._iteration, self._rated_since, self.pool = iteration, stored["rated_since"], {}
        for name in stored["pool"]:
            stats = part(f"{POOL_PART}{name}_normalizer")
            self.pool[name] = FrozenWeights(
                part(f"{POOL_PART}{name}_weights"),
                {policy: RunningMeanStd.from_arrays(each) for policy, each in stats.items()},
            )
        self._history = RatingHistory.from_json(stored.get("history", {}))
        self._against_fixed.clear()
        for name, kept in stored.get("against_fixed", {}).items():
            self._against_fixed[name] = [(at, Record(*fields)) for at, fields in kept]
        self._recent.clear()
        self._recent += (ratings.added_up([each]) for each in stored.get("recent", ()))
        self._shrink_pool(self._settings.pool)

    def _current(self) -> dict[str, Record]:
        return ratings.added_up(self._recent)

    def _ratings(self) -> dict[str, Rating]:
        return self._history.fit(str(self._iteration), self._current())

    def _common_score(self) -> float | None:
        """The mean return against the fixed opponents: half of ours minus theirs."""
        totals = [Record.total(each for _, each in self._against_fixed[n]) for n in self._fixed]
        return fmean(t.mean_margin / 2 for t in totals) if all(t.games for t in totals) else None

    def _keep_for_common_score(self, played: dict[str, Record]) -> None:
        too_old = self._iteration - self._settings.snapshot_every
        for name in self._fixed:
            kept = self._against_fixed[name]
            if name in played:
                kept.append((self._iteration, played[name]))
            while sum(each.games for _, each in kept[1:]) >= COMMON_GAMES and kept[0][0] <= too_old:
                del kept[0]

    def _expected_points(self) -> dict[str, float]:
        """The current weights' points against each opponent, with two more drawn games."""
        current = self._current()
        scale = ratings.full_margin(current.values())
        return {
            name: Record.total([current.get(name, Record()), Record(draws=2)]).points(scale)
            for name in (*self._fixed, *self.pool)
        }

    def _shrink_pool(self, size: int) -> None:
        """Drop the snapshots that are most easily beaten, and of equals the oldest."""
        points = self._expected_points()
        while len(self.pool) > size:
            del self.pool[max(self.pool, key=points.__getitem__)]


@dataclass
class RatingHistory:
    """The ratings of a run's snapshots, in a bounded space however long it runs.

    The pool and the newest retired snapshots keep their games, and are fitted together. An older
    one keeps only its last rating. From then on each fit is shifted to agree with the one before:
    the dropped games were the link to the random player, whom a strong policy beats every time.
    """

    records: dict[tuple[str, str], Record] = field(default_factory=dict)
    """Of each snapshot against those before it, and against the fixed opponents."""
    settled: dict[str, Rating] = field(default_factory=dict)
    """The last ratings of the snapshots whose games were dropped."""
    reference: dict[str, Rating] = field(default_factory=dict)
    """The ratings of the others at that time."""

    def fit(self, name: str, games: Mapping[str, Record]) -> dict[str, Rating]:
        """Everyone's, with one more player, who has those records."""
        fitted = ratings.fit_ratings(self._with(name, games), RANDOM)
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
        rated = self.fit(name, {})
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
