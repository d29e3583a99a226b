"""Scores one checkpoint over variants of its environment, with the same seeds for each."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import yaml

from harness.config.document import Override, is_within, paths_of
from harness.config.yaml_io import parse
from harness.errors import ConfigError
from harness.inference import evaluation, loading
from harness.inference.evaluation import Options
from harness.inference.evaluators import Evaluators
from harness.inference.final.later import judge_if_due
from harness.inference.games.players import Entry
from harness.inference.loading import LoadedPolicies
from harness.runs.reader import Location

MAX_VARIANTS = 1000
Variant = tuple[str, ...]
"""A `path=value` for each path of the grid."""


def evaluate_grid(
    location: Location, grid: Sequence[str], trial: str | None, iteration: int | None, **given: Any
) -> dict[str, Any]:
    """Check every variant, and then evaluate each. `grid` holds `path=a,b,c` options."""
    options = Options(**given)
    variants = variants_of(grid, options.overrides)
    if options.explore is not None and "evaluation.explore" in paths_of(grid):
        raise ConfigError(
            "--grid evaluation.explore would be ignored: --explore or --greedy overrules it."
        )
    entry = Entry.of_run(location, trial, iteration)
    notes = judge_if_due(entry.location, entry.iteration, options.overrides)
    chosen, run = entry.pinned()
    named = [" ".join(variant) for variant in variants]
    each_options = [replace(options, overrides=[*options.overrides, *each]) for each in variants]
    prefixes = [f"With --grid {name}: " for name in named]
    with Evaluators(run, chosen.trial, options.overrides) as workers:
        ready = evaluation.prepared(workers, chosen, list(zip(each_options, prefixes, strict=True)))
        _refuse_twins(variants, [each.trained for each in ready])
        ready = [
            each._replace(note=f"Variant {number} of {len(named)}: {name}")
            for number, (each, name) in enumerate(zip(ready, named, strict=True), 1)
        ]
        results = [
            {"values": values_of(variant), **scores, "run": entry.location}
            for variant, scores in zip(
                variants, evaluation.play_all(workers, ready)[0], strict=True
            )
        ]
    notes += run.warnings + workers.warnings
    notes += [
        text if all(text in each["warnings"] for each in results) else f"With {name}: {text}"
        for name, scores in zip(named, results, strict=True)
        for text in scores["warnings"]
    ]
    shared = ("run", "trial", "iteration", "checkpoint", "episodes", "seed")
    found = {"variants": results, "warnings": list(dict.fromkeys(notes))}
    return {key: results[0][key] for key in shared} | found


def _refuse_twins(variants: Sequence[Variant], loaded: Sequence[LoadedPolicies]) -> None:
    by_conditions: dict[str, Variant] = {}
    for variant, trained in zip(variants, loaded, strict=True):
        experiment = trained.experiment
        task = loading.task_of(experiment, trained.variant)
        conditions = repr((task, loading.models_of(experiment), experiment.evaluation.explore))
        twin = by_conditions.setdefault(conditions, variant)
        if differing := paths_of(each for each in variant if each not in twin):
            raise ConfigError(
                f"--grid {differing[0]} would be ignored: two of its values give the same "
                "evaluation. An env.args on the command line overrules evaluation.args, and both "
                "overrule env.randomize."
            )


def variants_of(options: Sequence[str], overrides: Sequence[str]) -> list[Variant]:
    """Every combination of the values. The last option's change fastest."""
    grid: dict[str, list[str]] = {}
    for option in options:
        path, texts = _read(option)
        if any(is_within(other, [path]) or is_within(path, [other]) for other in grid):
            raise ConfigError(f"--grid {option} and an earlier --grid set the same thing.")
        for each in (each for each in overrides if is_within(Override.parse(each).path, [path])):
            raise ConfigError(f"--set {each} would be ignored: --grid {path} replaces it.")
        grid[path] = [f"{path}={text}" for text in texts]
    if (count := math.prod(map(len, grid.values()))) > MAX_VARIANTS:
        raise ConfigError(f"--grid makes {count:,} variants, and the most is {MAX_VARIANTS:,}.")
    return list(itertools.product(*grid.values()))


def values_of(variant: Variant) -> dict[str, Any]:
    return {path: parse(text, "--grid")[0] for path, text in map(Override.parse, variant)}


def _read(option: str) -> tuple[str, list[str]]:
    path, _, listed = (part.strip() for part in option.partition("="))
    origin, seen = f"--grid {option}", set()
    if not path or not listed:
        raise ConfigError(f"{origin}: write it as path=a,b,c, such as env.args.size=8,16,32.")
    evaluation.check_changeable(path, origin)
    if path.startswith((*evaluation.STORED_IN_THE_RUN, "resources")):
        raise ConfigError(f"--grid {path} cannot vary. Give it with --set.")
    if not (texts := _split(f"[{listed}]")):
        raise ConfigError(
            f"{origin}: write YAML values with a comma between each two, such as 8,16 or "
            """[1,2],[3,4]. Text that has a comma or a bracket needs quotes: '"a,b",c'."""
        )
    for text in texts:
        try:
            value = json.dumps(parse(text, origin)[0])
        except TypeError:
            raise ConfigError(f"{origin}: {text} is no number, text, list or block.") from None
        if value in seen:
            raise ConfigError(f"{origin}: it has {text} twice.")
        seen.add(value)
    return path, texts


def _split(text: str) -> list[str]:
    """The items of a YAML list as they are written, or none if it is not one."""
    try:
        node = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError):
        return []
    items = node.value if isinstance(node, yaml.SequenceNode) else []
    # YAML would pass over a comment, or a comma at the end.
    if not items or items[-1].end_mark.index != len(text) - 1:
        return []
    return [text[item.start_mark.index : item.end_mark.index] for item in items]
