"""Phrases that many messages share."""

import difflib
from collections.abc import Iterable


def plural(count: float, noun: str, many: str | None = None) -> str:
    """As in `1 row` and `2,000 rows`. `many` is the plural of an irregular noun."""
    return f"{count:,} {noun if count == 1 else many or noun + 's'}"


def closest(name: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The valid name that was probably meant."""
    return next(iter(difflib.get_close_matches(name, list(valid), 1, cutoff)), None)


def listed(names: Iterable[object], most: int = 3) -> str:
    """As in `a, b, c and 5 more`."""
    every = list(map(str, names))
    shown = ", ".join(every[:most])
    return f"{shown} and {len(every) - most:,} more" if len(every) > most else shown
