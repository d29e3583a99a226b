"""Scores one checkpoint over variants of its environment, with the same seeds for each."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from harness import backends, usercode
from harness.config.document import leaves
from harness.envs.schedule import fixed_args, make_envs
from harness.errors import ConfigError
from harness.inference import evaluation, loading
from harness.inference.final.later import STORED_IN_THE_RUN, judge_if_due
from harness.inference.grid_options import Variant, variants_of
from harness.inference.loading import LoadedPolicies
from harness.inference.players import Entry
from harness.probing.random_play import RandomPlay
from harness.probing.unread_args import play_until_read
from harness.processes import isolated
from harness.runs.reader import Location, open_checkpoint

_ARGUMENTS = ("env.args.", "evaluation.args.", "env.randomize.")
T = TypeVar("T")
_log = logging.getLogger(__name__)


def evaluate_grid(
    location: Location,
    grid: Sequence[str],
    *,
    episodes: int,
    seed: int,
    trial: str | None,
    iteration: int | None,
    overrides: Sequence[str],
    explore: bool | None,
) -> dict[str, Any]:
    """Check every variant, and then evaluate each. `grid` holds `path=a,b,c` options."""
    evaluation.check_options(episodes, seed, overrides)
    variants = variants_of(grid, overrides)
    if explore is not None and "evaluation.explore" in variants[0].texts:
        raise ConfigError(
            "--grid evaluation.explore would be ignored: --explore or --greedy overrules it."
        )
    if stored_paths := [path for path in variants[0].texts if path.startswith(STORED_IN_THE_RUN)]:
        raise ConfigError(f"--grid {stored_paths[0]} cannot vary. Give it with --set.")
    # The checkpoint is chosen once: a run that is still training may get a better one meanwhile.
    entry = Entry.of_run(location, trial, iteration)
    notes = _apart(partial(judge_if_due, entry.location, entry.iteration, overrides))
    run, trial, stored = open_checkpoint(entry.location, trial, entry.iteration)
    # A mistake in a --set, or a missing framework, is reported without naming a variant.
    backends.require(run.experiment_of(trial, overrides=overrides).framework)
    for variant in variants:
        with _naming(variant):
            run.experiment_of(trial, overrides=[*overrides, *variant.assignments])
    _check_environments(run.path, trial, stored.iteration, seed, overrides, variants)

    results = []
    for number, variant in enumerate(variants, 1):
        _log.info("Variant %d of %d: %s", number, len(variants), variant)
        with _naming(variant):
            play = partial(
                evaluation.evaluate,
                run.path,
                episodes=episodes,
                seed=seed,
                trial=trial,
                iteration=stored.iteration,
                overrides=[*overrides, *variant.assignments],
                explore=explore,
                recorder=None,
            )
            scores = _apart(play)
        results.append({"values": variant.values, **scores, "run": os.fspath(entry.location)})
    shared = ("run", "trial", "iteration", "checkpoint", "episodes", "seed")
    return {key: results[0][key] for key in shared} | {
        "variants": results,
        "warnings": list(dict.fromkeys(notes + run.warnings + _warnings(variants, results))),
    }


def _apart(work: Callable[[], T]) -> T:
    """In a fork, so that a simulator's globals do not carry one variant into the next."""
    return isolated(work) if backends.can_fork() else work()


@contextmanager
def _naming(variant: Variant) -> Iterator[None]:
    """Say in an error which variant it is about."""
    try:
        yield
    except ConfigError as error:
        text = str(error)
        for assignment in variant.assignments:
            text = text.replace(f"--set {assignment}: ", "")
        raise type(error)(f"With --grid {variant}: {text}") from error.__cause__


def _check_environments(
    run: Path,
    trial: str,
    iteration: int,
    seed: int,
    overrides: Sequence[str],
    variants: Sequence[Variant],
) -> None:
    """Build each variant, fit the checkpoint to it, and refuse a path that changes nothing."""
    paths = list(variants[0].texts)
    arguments = {
        path: path.removeprefix(prefix).partition(".")[0]
        for path in paths
        for prefix in _ARGUMENTS
        if path.startswith(prefix)
    }
    unread, conditions = set(arguments.values()), []

    def check(variant: Variant) -> tuple[set[str], str]:
        with ExitStack() as stack:
            stack.callback(usercode.forget_all_but, ())
            changes = [*overrides, *variant.assignments]
            trained = loading.load(
                run, trial, iteration, seed, overrides=changes, with_env=stack, is_lazy=True
            )
            trained.require_own_env()
            return _still_unread(trained, unread, seed), _conditions(trained)

    for variant in variants:
        with _naming(variant):
            unread, condition = _apart(partial(check, variant))
        conditions.append(condition)
    for path in paths:
        if arguments.get(path) in unread:
            raise ConfigError(
                f"--grid {path} would be ignored: the environment has not read {arguments[path]} "
                "in its constructor or in random play. Is it spelled right?"
            )
        if _changes_nothing(path, variants, conditions):
            raise ConfigError(
                f"--grid {path} would be ignored: its values all give the same evaluation. An "
                "env.args on the command line overrules evaluation.args, and both overrule "
                "env.randomize."
            )


def _still_unread(trained: LoadedPolicies, keys: set[str], seed: int) -> set[str]:
    """Those of the arguments that the environment leaves unread in its config dict."""
    if not keys:
        return keys
    with usercode.user_code_errors("The environment raised an exception."):
        (adapter,) = make_envs(trained.experiment, [0], trained.variant)
        play = RandomPlay(trained.experiment, trained.layout, adapter, seed)
        with closing(play.env):
            return play_until_read(play, keys)


def _conditions(trained: LoadedPolicies) -> str:
    """All that an evaluation depends on, after one setting has overruled another."""
    experiment, variant = trained.experiment, trained.variant
    pinned = dict(leaves(variant.pinned))
    drawn = {name: each for name, each in experiment.env.randomize.items() if name not in pinned}
    env = experiment.env.source, experiment.env.wrappers, fixed_args(experiment, variant), drawn
    models = [experiment.settings_of(name).model for name in trained.layout.policies]
    scripts = [block.fixed for block in experiment.blocks.values()]
    return repr((env, models, scripts, experiment.evaluation.explore))


def _changes_nothing(path: str, variants: Sequence[Variant], conditions: Sequence[str]) -> bool:
    """Whether the variants that differ only in this path are all the same evaluation."""
    groups = defaultdict(set)
    for variant, condition in zip(variants, conditions, strict=True):
        groups[tuple(text for other, text in variant.texts.items() if other != path)].add(condition)
    return len(groups) < len(variants) and all(len(each) == 1 for each in groups.values())


def _warnings(variants: Sequence[Variant], results: Sequence[dict[str, Any]]) -> list[str]:
    """A warning that holds for only some variants names them."""
    return [
        text if all(text in each["warnings"] for each in results) else f"With {variant}: {text}"
        for variant, scores in zip(variants, results, strict=True)
        for text in scores["warnings"]
    ]
