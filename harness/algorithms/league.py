"""Self-play as the trainer sees it: the pool of snapshots, whom to play, and the ratings.

The games of the last `snapshot_every` iterations count for the current weights. A snapshot keeps
those as its own, and gains the games that later weights play against it.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from statistics import fmean
from typing import Any

from harness import ratings
from harness.config.self_play import RANDOM, SelfPlay
from harness.envs.vector.episode_stats import Episode
from harness.envs.vector.normalizer import RunningMeanStd
from harness.ratings import Rating, Record
from harness.runs.checkpoint import POOL_PART, Arrays
from harness.sampling.opponents import LATEST, FrozenWeights, Matchmaking

FIXED_SHARE = 0.1
"""The least share of the games not against the current weights that fixed opponents get. It keeps
the ratings anchored, however weak those opponents have become."""
MAX_RETIRED = 80
"""How many snapshots that have left the pool keep their records."""


class League:
    """A snapshot's name is the number of its iteration."""

    def __init__(self, settings: SelfPlay) -> None:
        self._settings, self._fixed = settings, list(settings.fixed_opponents)
        self.pool: dict[str, FrozenWeights] = {}
        self._records: dict[tuple[str, str], Record] = {}
        """Of each snapshot against those before it, and against the fixed opponents."""
        self._recent: deque[dict[str, Record]] = deque(maxlen=settings.snapshot_every)
        """For each of the last iterations, the record against each opponent."""
        self._iteration = 0

    def matchmaking(self) -> Matchmaking:
        """An opponent's weight is the square of the points that it takes, as in AlphaStar."""
        weights = {name: (1 - points) ** 2 for name, points in self._expected_points().items()}
        total, rest = sum(weights.values()), 1 - self._settings.latest
        shares = {name: rest * (1 - FIXED_SHARE) * w / total for name, w in weights.items()}
        for name in self._fixed:
            shares[name] += rest * FIXED_SHARE / len(self._fixed)
        fetchers = {name: partial(self.pool.__getitem__, name) for name in self.pool}
        return Matchmaking({LATEST: self._settings.latest} | shares, fetchers)

    def add(
        self, iteration: int, episodes: Iterable[Episode], weights: Callable[[], FrozenWeights]
    ) -> None:
        """Take in an iteration's games, and take a snapshot if one is due."""
        games = defaultdict(list)
        for episode in episodes:
            if episode.opponent not in (None, LATEST):
                games[episode.opponent].append(episode.returns_from_learners_side)
        self._recent.append({str(name): Record.of(each) for name, each in games.items()})
        self._iteration = iteration
        if iteration % self._settings.snapshot_every == 0:
            self._records = self._with_current()
            self._shrink_pool(self._settings.pool - 1)
            self.pool[str(iteration)] = weights()
            self._thin_records()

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
        return result

    def metadata(self) -> dict[str, Any]:
        """For a checkpoint."""
        rated = self._ratings()
        league = {
            "pool": list(self.pool),
            "records": [[*pair, *each] for pair, each in self._records.items()],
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

        self._iteration, self.pool = iteration, {}
        for name in stored["pool"]:
            stats = part(f"{POOL_PART}{name}_normalizer")
            self.pool[name] = FrozenWeights(
                part(f"{POOL_PART}{name}_weights"),
                {policy: RunningMeanStd.from_arrays(each) for policy, each in stats.items()},
            )
        self._records = {(a, b): Record(*rest) for a, b, *rest in stored["records"]}
        self._recent.clear()
        self._recent += (ratings.added_up([each]) for each in stored["recent"])
        self._shrink_pool(self._settings.pool)

    def _current(self) -> dict[str, Record]:
        return ratings.added_up(self._recent)

    def _with_current(self) -> dict[tuple[str, str], Record]:
        own = str(self._iteration)
        return self._records | {(own, name): each for name, each in self._current().items()}

    def _ratings(self) -> dict[str, Rating]:
        return ratings.fit_ratings(self._with_current(), RANDOM)

    def _common_score(self) -> float | None:
        """Half the margin is the return, in a zero-sum game."""
        current = self._current()
        if not all(name in current for name in self._fixed):
            return None
        return fmean(current[name].mean_margin / 2 for name in self._fixed)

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

    def _thin_records(self) -> None:
        """Keep the retired snapshots that have records spread evenly over the run."""
        retired = sorted({int(name) for name, _ in self._records if name not in self.pool})
        while len(retired) > MAX_RETIRED:
            _, closest = min(pairwise(retired), key=lambda pair: pair[1] - pair[0])
            retired.remove(closest)
        kept = {*map(str, retired), *self.pool}
        self._records = {
            pair: each
            for pair, each in self._records.items()
            if all(name in kept or not name.isdecimal() for name in pair)
        }
