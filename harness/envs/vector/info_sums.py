"""Running sums of the numbers in the steps' infos."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_INFO_KEYS = 200
"""The most numbers that are reported from the top of infos, and as many again from inside them."""
_MAX_SUMMED = 1000
"""More keys are summed than are reported, so that the most frequent can be found."""
SUCCESS_KEYS = ("success", "is_success")
"""Gymnasium-Robotics, Meta-World and highway-env give these at every step, some as floats."""
_MAX_DEPTH = 4
_NUMBERS = (int, float, np.integer, np.floating, np.bool_)


@dataclass(slots=True)
class InfoSum:
    is_bool: bool = False
    total: float = 0.0
    count: int = 0
    last_total: float = 0.0
    last_count: int = 0
    """These two are of the steps on which an episode ended, or the agent's part in one."""


class InfoSums:
    def __init__(self, named: Collection[str] = ()) -> None:
        """The `named` keys are summed however many others there are."""
        self.named = named
        self.sums: dict[str, InfoSum] = {}
        self._keys_by_nesting: Counter[bool] = Counter()

    def add(self, info: Mapping[Any, Any], is_last: bool, prefix: str = "", depth: int = 0) -> None:
        """Add the numbers in an info dict, nested ones as `a/b`."""
        for name, value in info.items():
            if type(value) is np.ndarray and value.size != 1:  # Such as each agent's mask.
                continue
            if not isinstance(value, _NUMBERS):
                if isinstance(value, dict) and depth < _MAX_DEPTH:
                    self.add(value, is_last, f"{prefix}{name}/", depth + 1)
                if not (isinstance(value, np.ndarray) and value.size == 1):
                    continue
                if not isinstance(value := value.item(), _NUMBERS):
                    continue
            key = f"{prefix}{name}"
            if not (own := self.sums.get(key) or self._new(key, type(value) in (bool, np.bool_))):
                continue
            number = math.inf if type(value) is int and abs(value) > 1e300 else float(value)
            own.total += number
            own.count += 1
            if is_last:
                own.last_total += number
                own.last_count += 1

    def add_sum(self, key: str, more: InfoSum) -> None:
        if more.count and (own := self.sums.get(key) or self._new(key, more.is_bool)):
            own.total += more.total
            own.count += more.count
            own.last_total += more.last_total
            own.last_count += more.last_count

    def merge(self, other: "InfoSums") -> None:
        self.named = self.named or other.named
        for key, more in other.sums.items():
            self.add_sum(key, more)

    def stepwise(self) -> set[str]:
        """The keys that have been other than 0 before an episode's end."""
        return {key for key, own in self.sums.items() if own.total != own.last_total}

    def outcomes(
        self, scored: Collection[str], episodes: int, stepwise: Collection[str]
    ) -> set[str]:
        """The keys that count only at an episode's end. A mean over steps favours short episodes.

        Those are a success flag, a `scored` key that is true or false, and a key of either sort
        that is 0 until the end and not in `stepwise`. That comes from the episodes that these are
        compared with, which need the same rule. All of the `episodes` must have ended with the key.
        """
        return {
            key
            for key, own in self.sums.items()
            if own.last_count >= episodes
            if key.rpartition("/")[2] in SUCCESS_KEYS
            or (key in scored and own.is_bool)
            or (
                (key in scored or own.is_bool)
                and key not in stepwise
                and own.total == own.last_total != 0
            )
        }

    def counted(self, outcomes: Collection[str] = ()) -> dict[str, tuple[float, int]]:
        """For each key that has any, the sum of the values that count, and their number."""
        pairs = (
            (key, (own.last_total, own.last_count) if key in outcomes else (own.total, own.count))
            for key, own in self.sums.items()
        )
        return {key: pair for key, pair in pairs if pair[1]}

    def means(self, outcomes: Collection[str] = ()) -> dict[str, float | None]:
        """None where a value was NaN or infinite: a mean of the others could flatter a policy.

        If there are too many to report, the named keys come first, and then the most frequent.
        """
        pairs = list(self.counted(outcomes).items())
        if len(pairs) > MAX_INFO_KEYS:
            pairs.sort(key=lambda pair: (pair[0] not in self.named, -self.sums[pair[0]].count))
        return {key: total / n if math.isfinite(total) else None for key, (total, n) in pairs}

    def reported_means(self, outcomes: Collection[str] = ()) -> dict[str, float | None]:
        means = self.means(outcomes)
        by_nesting = ([key for key in means if ("/" in key) == each] for each in (False, True))
        kept = {key for keys in by_nesting for key in keys[:MAX_INFO_KEYS]}
        return {key: mean for key, mean in means.items() if key in kept}

    def _new(self, key: str, is_bool: bool) -> InfoSum | None:
        self._keys_by_nesting["/" in key] += 1
        if self._keys_by_nesting["/" in key] > _MAX_SUMMED and key not in self.named:
            return None
        return self.sums.setdefault(key, InfoSum(is_bool))


def without_a_mean(means: Mapping[str, float | None]) -> list[str]:
    """A warning that names the keys which have had a NaN or an infinity, if any have."""
    keys = ", ".join(f"info/{key}" for key, mean in means.items() if mean is None)
    if not keys:
        return []
    return [
        f"{keys:.300} has no mean where a step gave NaN or infinity for it. Leave the key out of "
        "the infos of the steps that have no value."
    ]
