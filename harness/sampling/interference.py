"""Tests whether two copies of an environment in one process disturb each other."""

import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import islice

from harness.config import Experiment
from harness.envs.adapters import EnvAdapter
from harness.envs.schedule import EnvSchedule, training_variants
from harness.envs.spec import EnvLayout
from harness.errors import explain
from harness.sampling.random_play import RandomPlay
from harness.seeding import seeded_globally

MAX_STEPS, MIN_STEPS, SECONDS = 45, 4, 0.5
_ASPECTS = {"step_types": "episode lengths", "rewards": "rewards", "observations": "observations"}
_Trace = dict[str, list[int]]


def interference(experiment: Experiment, layout: EnvLayout) -> str | None:
    """What goes wrong with a second copy, if anything can be seen to.

    One copy plays the same actions from the same seed: twice alone, then twice while another is
    stepped. Only what repeats both times counts, so an unseeded environment is not blamed.
    """
    schedule = EnvSchedule(experiment, training_variants(experiment)[0])
    # An environment that fails by itself is reported by the trial, which may recover from it.
    with suppress(Exception), ExitStack() as copies:
        copies.callback((first := schedule.make(0)).close)
        alone = _trace(experiment, layout, first, None, MAX_STEPS, time.monotonic() + SECONDS)
        steps = len(alone["rewards"])
        again = _trace(experiment, layout, first, None, steps)
        try:
            copies.callback((second := schedule.make(1)).close)
        except Exception as error:
            return f"a second cannot be built ({explain(error).splitlines()[-1]:.200})"
        if not (repeating := [key for key in _ASPECTS if alone[key] == again[key]]):
            return None
        beside = _trace(experiment, layout, first, second, steps)
        if not (changed := [key for key in repeating if beside[key] != alone[key]]):
            return None
        again = _trace(experiment, layout, first, second, steps)
        for key in changed:
            if again[key] == beside[key]:
                return f"stepping one changes the {_ASPECTS[key]} of another"
    return None


def _trace(
    experiment: Experiment,
    layout: EnvLayout,
    adapter: EnvAdapter,
    other: EnvAdapter | None,
    steps: int,
    deadline: float = float("inf"),
) -> _Trace:
    """For each aspect, a checksum of each step. An exception beside another copy ends it short."""
    trace: _Trace = {key: [] for key in _ASPECTS}
    others: Iterator[object] = iter(RandomPlay(experiment, layout, other, 1) if other else ())
    with seeded_globally(0), suppress(*[Exception] * bool(other)):
        for step, polled in enumerate(islice(RandomPlay(experiment, layout, adapter, 0), steps)):
            for key, checksums in trace.items():
                columns = (getattr(timesteps, key).tobytes() for timesteps in polled.values())
                checksums.append(zlib.crc32(b"".join(columns)))
            # Copies may share the global random generators.
            with seeded_globally(step):
                next(others, None)
            if step >= MIN_STEPS and time.monotonic() > deadline:
                break
    return trace
