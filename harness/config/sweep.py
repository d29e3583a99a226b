"""Expands `search` and `seeds` into the trials of a run."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness.config.document import split
from harness.config.problems import Problem
from harness.config.settings import Distribution, Experiment

MAX_TRIALS = 1000
_SHARED_BY_TRIALS = ("name", "framework", "resources", "seeds", "search", "checkpoint", "extends")


@dataclass(frozen=True)
class Trial:
    """One seed of one point in the search space; `experiment` has the point's values set."""

    id: str
    params: dict[str, Any]
    seed: int
    experiment: Experiment


def search_problems(experiment: Experiment) -> Iterator[Problem]:
    search = experiment.search
    for path in search.space:
        if split(path)[0] in _SHARED_BY_TRIALS:
            yield Problem(("search", "space", path), "cannot vary: all trials of a run share it.")
    grids = math.prod(len(d.grid) for d in search.space.values() if d.grid)
    count = grids * search.samples * len(experiment.seeds)
    if count > MAX_TRIALS:
        yield Problem(("search",), f"makes {count:,} trials, and a run may have {MAX_TRIALS:,}.")


def points(experiment: Experiment) -> list[dict[str, Any]]:
    """The parameter values to try. The first seed fixes the draws, and every seed gets them all."""
    space = experiment.search.space
    rng = random.Random(experiment.seeds[0])
    found = []
    for _ in range(experiment.search.samples):
        options = [
            distribution.grid or [_draw(distribution, rng)] for distribution in space.values()
        ]
        found += [dict(zip(space, values, strict=True)) for values in itertools.product(*options)]
    return found


def _draw(distribution: Distribution, rng: random.Random) -> Any:
    if distribution.uniform:
        return rng.uniform(*distribution.uniform)
    if distribution.loguniform:
        return math.exp(rng.uniform(*map(math.log, distribution.loguniform)))
    if distribution.randint:
        return rng.randrange(*distribution.randint)
    assert distribution.choice
    return rng.choice(distribution.choice)
