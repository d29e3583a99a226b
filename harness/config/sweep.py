"""Expands `search` and `seeds` into the trials of a run."""

import itertools
import math
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness.config.document import split, unaliased
from harness.config.messages import Problem
from harness.config.search import Search
from harness.config.settings import Experiment

MAX_TRIALS = 1000
MAX_VALUES_OF_ALL_TRIALS = 5_000_000
_SHARED_BY_TRIALS = {"name", "framework", "resources", "seeds", "search", "checkpoint", "extends"}
_SHARED_BY_TRIALS |= {"init_from", "recovery", "tracking", "server", "preset"}
_SHARED_BY_TRIALS |= {"score", "baselines", "tags", "notes", "report", "include"}
_SHARED_ENDINGS = (".init_from", ".init_policy", "evaluation.final_episodes")
_CHANGEABLE_MIDWAY = re.compile(
    r"env\.args\..+|(policies\.[^.]+\.)?training\."
    r"(?!train_batch_size|use_kl_loss|kl_coeff|normalize_)\w+"
)


@dataclass(frozen=True)
class Trial:
    """One seed of one point in the search space; `experiment` has the point's values set."""

    id: str
    params: dict[str, Any]
    seed: int
    experiment: Experiment


def search_problems(experiment: Experiment, size: int) -> Iterator[Problem]:
    """`size` is the number of values in the settings, which each trial has to check."""
    search = experiment.search
    for path in search.space:
        key = f"search.space.{path}"
        if split(path)[0] in _SHARED_BY_TRIALS or path.endswith(_SHARED_ENDINGS):
            yield Problem(key, "cannot vary: all trials of a run share it.")
        elif unaliased(split(key))[0] != split(key):
            yield Problem(key, "is searched as rnn too. Remove use_lstm.")
        elif search.scheduler == "pbt" and not _CHANGEABLE_MIDWAY.fullmatch(path):
            yield Problem(key, "cannot change while a trial trains, as PBT would have it.")
        elif search.searcher == "optuna" and search.space[path].grid:
            yield Problem(key, "is a grid, and Optuna draws its values. Write choice for grid.")
    grids = math.prod(len(d.grid) for d in search.space.values() if d.grid)
    count = grids * search.samples * len(experiment.seeds)
    variants = count
    if _has_extremes(search):
        variants += sum(len(each.options or each.bounds or ()) for each in search.space.values())
    if count > MAX_TRIALS:
        number = f"{count:,}" if count < 10**15 else "countless"
        yield Problem("search", f"makes {number} trials, and a run may have {MAX_TRIALS:,}.")
    elif variants * size > MAX_VALUES_OF_ALL_TRIALS:
        yield Problem(
            "search",
            f"makes {variants:,} sets of {size:,} values, and a run may have "
            f"{MAX_VALUES_OF_ALL_TRIALS:,} in all. Move long lists into a file, and name that.",
        )
    if search.scheduler and count < 2:
        yield Problem("search.scheduler", "has only one trial to compare. Add samples.")
    if search.scheduler == "pbt" and search.searcher == "optuna":
        yield Problem("search.searcher", "cannot be optuna with PBT, which sets the values.")
    for name, value in (("searcher", "optuna"), ("scheduler", "pbt")):
        if getattr(search, name) == value and not search.space:
            yield Problem(f"search.{name}", "has nothing to vary. Add search.space.")


def size_of(tree: Any) -> int:
    """The number of values, in which a block or a long text counts as several."""
    if isinstance(tree, dict):
        return 10 + sum(map(size_of, tree.values()))
    if isinstance(tree, list):
        return 1 + sum(map(size_of, tree))
    return 1 + (len(tree) // 20 if isinstance(tree, str) else 0)


def points(experiment: Experiment) -> list[dict[str, Any]]:
    """The parameter values to try. They are drawn with the first seed, and shared by all seeds."""
    space = experiment.search.space
    rng = random.Random(experiment.seeds[0])
    found = []
    for _ in range(experiment.search.samples):
        options = [distribution.grid or [distribution.draw(rng)] for distribution in space.values()]
        found += [dict(zip(space, values, strict=True)) for values in itertools.product(*options)]
    return found


def extremes(experiment: Experiment, point: dict[str, Any]) -> list[dict[str, Any]]:
    """Copies of `point` with one value at an end of its range, as Optuna or PBT may choose it."""
    search = experiment.search
    if not _has_extremes(search):
        return []
    return [
        point | {path: value}
        for path, distribution in search.space.items()
        for value in distribution.options or distribution.bounds or ()
    ]


def _has_extremes(search: Search) -> bool:
    return search.searcher == "optuna" or search.scheduler == "pbt"


def config_of(trial: Trial) -> dict[str, Any]:
    """The trial's Tune config, which also appears in its results and in TensorBoard's HParams."""
    values = {path: plain(value) for path, value in trial.params.items()}
    return {"trial": {"id": trial.id, "seed": trial.seed, **values}}


def params_in(config: dict[str, Any], search: Search) -> dict[str, Any]:
    """The searched values in a config that PBT may have changed."""
    params = {}
    for path, distribution in search.space.items():
        value = config["trial"][path]
        params[path] = next((o for o in distribution.options or () if plain(o) == value), value)
    return params


def plain(value: Any) -> Any:
    return value if isinstance(value, int | float | str) else str(value)
