"""Tests whether two copies of an environment in one process disturb each other."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from harness.config import Experiment
from harness.envs.adapters import EnvAdapter
from harness.envs.schedule import EnvSchedule, training_variants
from harness.envs.spec import EnvLayout
from harness.errors import explain
from harness.sampling.random_play import RandomPlay
from harness.seeding import seeded_globally

MAX_STEPS, MIN_STEPS, SECONDS = 45, 4, 0.5
_LENGTHS = "episode lengths"
_Trace = dict[str, np.ndarray]
"""For each aspect, a table with a row for each time step."""


def interference(experiment: Experiment, layout: EnvLayout) -> str | None:
    """What goes wrong with a second copy, if anything can be seen to.

    One copy plays the same actions from the same seed: twice alone, then twice while another is
    stepped. Only the numbers that repeat both times count, so unseeded noise is not blamed.
    """
    schedule = EnvSchedule(experiment, training_variants(experiment)[0])
    # An environment that fails by itself is reported by the trial, which may recover from it.
    with suppress(Exception), ExitStack() as copies:
        copies.callback((first := schedule.make(0)).close)
        play = partial(_trace, experiment, layout, first)
        alone, steps = play(None, MAX_STEPS, time.monotonic() + SECONDS)
        alone_again, _ = play(None, steps)
        try:
            copies.callback((second := schedule.make(1)).close)
        except Exception as error:
            return f"a second cannot be built ({explain(error).splitlines()[-1]:.200})"
        if not np.array_equal(alone[_LENGTHS], alone_again[_LENGTHS]):
            return None
        beside, _ = play(second, steps)
        if not any(_changes(alone, alone_again, beside, beside)):
            return None
        if aspect := next(_changes(alone, alone_again, beside, play(second, steps)[0]), None):
            return f"stepping one changes another's {aspect}"
    return None


def _changes(
    alone: _Trace, alone_again: _Trace, beside: _Trace, beside_again: _Trace
) -> Iterator[str]:
    if not np.array_equal(beside[_LENGTHS], beside_again[_LENGTHS]):
        return
    if not np.array_equal(alone[_LENGTHS], beside[_LENGTHS]):
        yield _LENGTHS
        return
    for aspect in alone:
        repeats = (alone[aspect] == alone_again[aspect]) & (beside[aspect] == beside_again[aspect])
        if (repeats.all(axis=0) & (alone[aspect] != beside[aspect]).any(axis=0)).any():
            yield aspect


def _trace(
    experiment: Experiment,
    layout: EnvLayout,
    adapter: EnvAdapter,
    other: EnvAdapter | None,
    steps: int,
    deadline: float = float("inf"),
) -> tuple[_Trace, int]:
    """Also returns how many steps it took. An exception beside another copy ends it short."""
    rows: dict[str, list[Any]] = defaultdict(list, {_LENGTHS: [np.zeros((0, 3))]})
    others: Iterator[object] = iter(RandomPlay(experiment, layout, other, 1) if other else ())
    names, step = list(layout.policies), 0
    with seeded_globally(0), suppress(*[Exception] * bool(other)):
        for step, polled in enumerate(islice(RandomPlay(experiment, layout, adapter, 0), steps), 1):
            for name, each in polled.items():
                rows[_LENGTHS].append([(step, names.index(name), kind) for kind in each.step_types])
                rows[f"rewards for policy {name}"].append(each.rewards[:, None])
                rows[f"observations for policy {name}"].append(each.observations)
            with seeded_globally(step):  # Copies may share the global random generators.
                next(others, None)
            if step >= MIN_STEPS and time.monotonic() > deadline:
                break
    return {aspect: np.concatenate(parts) for aspect, parts in rows.items()}, step
