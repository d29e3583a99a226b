"""Tests whether copies of an environment can share a process.

One copy plays the same actions from the same seed: twice alone, and then beside a second copy with
each of the experiment's sets of arguments. Random generators are fixed meanwhile, so that noise
repeats too. The test also sees whether the second copy writes state that the first can reach.
"""

import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from harness.config import Experiment
from harness.envs.adapters import EnvAdapter
from harness.envs.layout import EnvLayout
from harness.envs.schedule import (
    EnvSchedule,
    EnvVariant,
    evaluation_variant,
    training_variants,
    without_draws,
)
from harness.envs.vector.timestep import NEXT, TimeSteps
from harness.errors import ConfigError, explain
from harness.probing.random_play import RandomPlay
from harness.probing.shared_state import ReachableState, Write
from harness.probing.traces import LENGTHS, Trace, are_equal, fixed_chance, tables_of
from harness.processes import isolated
from harness.usercode import user_code_errors

STEPS, MIN_STEPS, SECONDS = 45, 5, 0.5
FORK_SECONDS = 20
MAX_STEPS = 1000
"""State that cannot be seen may show only as an episode ends, so play goes on for that."""


class Doubt(NamedTuple):
    """Why copies are not shown to be independent."""

    reason: str
    is_disturbance: bool = False
    """Whether one was seen to change what another does."""
    shares_state: bool = False


def doubt_about_sharing(
    experiment: Experiment, layout: EnvLayout, *, closes: bool, can_fork: bool
) -> Doubt | None:
    """`closes` says whether a copy may be closed while another plays on."""
    variants = training_variants(experiment)
    if experiment.evaluation.args:
        variants.append(without_draws(experiment, evaluation_variant(experiment, 0)))
    try:
        with closing(_Test(experiment, layout.without_critics(), variants[0], closes)) as test:
            return test.run(variants, can_fork=can_fork)
    except Exception as error:  # The trial reports it, and may recover from it.
        return Doubt(f"the test of that failed ({_last_line(error)})")


class _Test:
    def __init__(
        self, experiment: Experiment, layout: EnvLayout, variant: EnvVariant, closes: bool
    ) -> None:
        self._experiment, self._layout, self._closes = experiment, layout, closes
        self._schedule, self._rebuilds = EnvSchedule(experiment, variant), False
        self._plays_to_an_end = False
        self._first, self._writes = self._schedule.make(0), list[Write]()

    def run(self, variants: Sequence[EnvVariant], *, can_fork: bool) -> Doubt | None:
        list(islice(self._play(self._first, 0), 2))  # Some of its state is made on first use.
        self._state = state = ReachableState(self._first.env)
        alone = self._alone()
        if not (state.is_complete or are_equal(*alone)):
            self._rebuilds = True  # Its episodes may follow from its earlier ones.
            alone = self._alone()
        is_unchanged = are_equal(*alone)
        for variant in variants:
            try:
                beside = self._trace(len(alone[0]) - 1, beside=variant)
                if are_equal(alone[0], beside):
                    continue
                is_unchanged = False
                if any(_changes(*alone, beside, beside)):
                    again = self._trace(len(beside) - 1, beside=variant)
                    if aspect := next(_changes(*alone, beside, again), None):
                        return Doubt(f"a second copy changes the first one's {aspect}", True)
            except Exception as error:
                return Doubt(f"with a second copy, it fails ({_last_line(error)})", True)
        if write := next((each for each in self._writes if not each.only_adds), None):
            return Doubt(f"they write to {write.where}, which they share", shares_state=True)
        if self._writes and not any(map(_has_end, alone[0])):
            # What they add to may be read only as an episode ends.
            if not self._plays_to_an_end:
                self._plays_to_an_end = True
                return self.run(variants, can_fork=can_fork)
            return Doubt(f"they add to {self._writes[0].where}, which they share")
        if is_unchanged or (state.is_complete and not self._writes):
            return None
        hidden = self._writes[0].where if self._writes else "state outside Python"
        doubt = Doubt(f"its episodes do not repeat from a seed, and copies may share {hidden}")
        with suppress(ConfigError):  # Its threads or connections may not work in a fork.
            return self._doubt_in_forks(variants, doubt) if can_fork else doubt
        return doubt

    def _doubt_in_forks(self, variants: Sequence[EnvVariant], undecided: Doubt) -> Doubt | None:
        """Forks of one episode have the same native generators, however those were seeded."""
        self._rebuilds = False
        episode = RandomPlay(self._experiment, self._layout, self._first, 0).one_episode()
        next(episode)

        def rest(steps: int, beside: EnvVariant | None, seconds: float = float("inf")) -> Trace:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(FORK_SECONDS)
            with user_code_errors(""):
                return self._trace(steps, beside, seconds, episode)

        alone = isolated(rest, MAX_STEPS, None, SECONDS)
        if not are_equal(alone, isolated(rest, len(alone), None)):
            return undecided
        for variant in (*variants, variants[0]):  # The first may be lucky in the second's episode.
            if not are_equal(alone, isolated(rest, len(alone), variant)):
                return Doubt("a second copy changes the first one's episode", shares_state=True)
        return None

    def close(self) -> None:
        self._first.close()

    def _alone(self) -> tuple[Trace, Trace]:
        first = self._trace(STEPS, seconds=SECONDS)
        needs_an_end = self._plays_to_an_end or not self._state.is_complete
        if needs_an_end and len(first) > STEPS and not any(map(_has_end, first)):
            first = self._trace(MAX_STEPS, seconds=SECONDS)
        return first, self._trace(len(first) - 1)

    def _trace(
        self,
        steps: int,
        beside: EnvVariant | None = None,
        seconds: float = float("inf"),
        begun: Iterator[dict[str, TimeSteps]] | None = None,
    ) -> Trace:
        """So many steps of an episode that has `begun`, or of new ones and last one more reset."""
        with ExitStack() as stack, ExitStack() as second:
            stack.enter_context(fixed_chance(0, self._state.generators))
            if self._rebuilds:
                self._first.close()
                self._first = self._schedule.make(0)
            others: Iterator[object] = iter(())
            if beside:
                with fixed_chance(1, self._state.generators):
                    others = self._play(self._second(beside, second), 1)
            trace, deadline = [], time.monotonic() + seconds
            for step, polled in enumerate(islice(begun or self._play(self._first, 0), steps), 1):
                trace.append(polled)
                if step >= MIN_STEPS and time.monotonic() > deadline:
                    break
                with fixed_chance(1 + step, self._state.generators) if beside else ExitStack():
                    if self._closes and step >= steps - 2:
                        second.close()
                    else:
                        next(others, None)
            return trace if begun else [*trace, next(self._play(self._first, 0))]

    def _second(self, variant: EnvVariant, stack: ExitStack) -> EnvAdapter:
        """Build another copy, and see what it writes as it is built, reset, stepped and reset."""
        seen = [self._state.contents()]
        adapter = stack.enter_context(closing(EnvSchedule(self._experiment, variant).make(1)))
        seen.append(self._state.contents())
        play = self._play(adapter, 2)
        for part in (islice(play, 1), islice(play, 3), islice(self._play(adapter, 3), 1)):
            list(part)
            seen.append(self._state.contents())
        for before, after in pairwise(seen):
            self._writes += self._state.writes(before, after)
        return adapter

    def _play(self, adapter: EnvAdapter, seed: int) -> Iterator[dict[str, TimeSteps]]:
        return iter(RandomPlay(self._experiment, self._layout, adapter, seed))


def _changes(*traces: Trace) -> Iterator[str]:
    """What repeats alone, and repeats beside another copy, but differs between the two."""
    alone, alone_again, beside, beside_again = tables = list(map(tables_of, traces))
    lengths = [each[LENGTHS] for each in tables]
    if not (np.array_equal(lengths[0], lengths[1]) and np.array_equal(lengths[2], lengths[3])):
        return
    if not np.array_equal(lengths[0], lengths[2]):
        yield LENGTHS
        return
    for aspect in alone:
        if len({np.shape(each.get(aspect, ())) for each in tables}) == 1:
            repeats = alone[aspect] == alone_again[aspect]
            repeats &= beside[aspect] == beside_again[aspect]
            if (repeats.all(axis=0) & (alone[aspect] != beside[aspect]).any(axis=0)).any():
                yield aspect


def _has_end(polled: dict[str, TimeSteps]) -> bool:
    return any((each.step_types > NEXT).any() for each in polled.values())


def _last_line(error: Exception) -> str:
    return f"{explain(error).splitlines()[-1]:.200}"
