"""A ranking's baselines, and how each configuration does beside them over its seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from harness.reporting.configuration import Configuration
from harness.runs.final import BaselineFigures, Difference


@dataclass(frozen=True)
class Baseline:
    name: str
    label: str
    """The name, and whose environment it played if the configurations have several."""
    figures: BaselineFigures
    host: Configuration
    differences: dict[int, Difference]
    """By the rank of each configuration that played the same episodes."""


def baselines_of(configurations: Sequence[Configuration], sign: int | None) -> list[Baseline]:
    """Without a `sign`, another metric than the score is ranked, and there are no differences."""
    found: dict[str, Baseline] = {}
    for each in configurations:
        finals = [trial.final for trial in each.trials if trial.final]
        for name, figures in finals[0].baselines.items() if finals else ():
            key = repr((name, figures.episodes, figures.metrics))
            baseline = found.setdefault(key, Baseline(name, name, figures, each, {}))
            if sign and (difference := Difference.over_seeds(finals, name, sign)):
                baseline.differences[each.rank] = difference
    names = [each.name for each in found.values()]
    return [
        each
        if names.count(each.name) == 1
        else replace(each, label=f"{each.name}, beside #{each.host.rank}")
        for each in found.values()
    ]
