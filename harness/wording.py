"""Phrases that many messages share."""

import difflib
import json
import math
from collections.abc import Iterable, Sequence
from datetime import timedelta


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


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.1f}" if abs(value) >= 100 else f"{value:.3g}"


def span(interval: Sequence[float] | None) -> str:
    return " to ".join(map(number, interval)) if interval else "-"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def size_text(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{math.ceil(size / 2**20)} MiB"


def as_text(value: object) -> str:
    """A setting's value, as `--set` takes it."""
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def in_label(value: object) -> str:
    """A setting's value. A number with many digits, as a search draws them, is cut to three."""
    if not isinstance(value, float):
        return as_text(value)
    return f"{value:g}" if float(f"{value:g}") == value else f"{value:.3g}"
