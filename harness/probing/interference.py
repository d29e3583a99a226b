"""Tests whether copies of an environment can share a process.

One copy plays the same actions from the same seed: twice alone, and then beside a second copy with
each of the experiment's sets of arguments. Random generators are fixed meanwhile, so that noise
repeats too. The test also sees whether the second copy writes state that the first can reach.
"""

import math
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import islice, pairwise
from typing import NamedTuple

from harness.config import Experiment
from harness.envs.layout import EnvLayout
from harness.envs.schedule import (
    EnvSchedule,
    EnvVariant,
    evaluation_variant,
    training_variants,
    without_draws,
)
from harness.envs.vector.timestep import NEXT
from harness.errors import ConfigError, explain
from harness.probing.random_play import (
    ASPECTS,
    LENGTHS,
    Difference,
    Player,
    Polled,
    Trace,
    differences,
    fixed_chance,
    limited,
)
from harness.probing.shared_state import Write
from harness.processes import isolated
from harness.usercode import user_code_errors

STEPS, SECONDS = 45, 0.5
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
        first = EnvSchedule(experiment, variants[0]).make(0)
        with closing(Player(experiment, layout.without_critics(), first)) as player:
            return _Test(player, variants, closes, can_fork).run()
    except Exception as error:  # The trial reports it, and may recover from it.
        return Doubt(f"the test of that failed ({_last_line(error)})")


class _Test:
    def __init__(
        self, player: Player, variants: Sequence[EnvVariant], closes: bool, can_fork: bool
    ) -> None:
        self._first, self._variants = player, variants
        self._closes, self._can_fork = closes, can_fork
        list(player.play().up_to(2))  # Some of its state is made on first use.
        self._state, self._writes, self._rebuilds = player.state, list[Write](), False

    def run(self, *, to_an_end: bool = False) -> Doubt | None:
        is_all_seen = self._state.is_complete
        alone, noise = self._alone(to_an_end=to_an_end or not is_all_seen)
        if noise and not is_all_seen:
            self._rebuilds = True  # Its episodes may follow from its earlier ones.
            alone, noise = self._alone(to_an_end=True)
        is_unchanged = not noise
        for variant in self._variants:
            try:
                beside = self._trace(len(alone) - 1, variant)
                changes = differences(alone, beside)
                is_unchanged &= not changes
                if _beyond(noise, changes):
                    noise_beside = differences(beside, self._trace(len(alone) - 1, variant))
                    if aspect := _beyond(noise | noise_beside, changes):
                        return Doubt(f"a second copy changes the first one's {aspect}", True)
            except Exception as error:
                return Doubt(f"with a second copy, it fails ({_last_line(error)})", True)
        if write := next((each for each in self._writes if not each.only_adds), None):
            return Doubt(f"they write to {write.where}, which they share", shares_state=True)
        if self._writes and not _has_an_end(alone):  # What they add to may be read only there.
            doubt = Doubt(f"they add to {self._writes[0].where}, which they share")
            return doubt if to_an_end else self.run(to_an_end=True)
        if is_unchanged or (is_all_seen and not self._writes):
            return None
        hidden = self._writes[0].where if self._writes else "state outside Python"
        doubt = Doubt(f"its episodes do not repeat from a seed, and copies may share {hidden}")
        with suppress(ConfigError):  # Its threads or connections may not work in a fork.
            return self._doubt_in_forks(doubt) if self._can_fork else doubt
        return doubt

    def _doubt_in_forks(self, undecided: Doubt) -> Doubt | None:
        """Forks of one episode have the same native generators, however those were seeded."""
        self._rebuilds, episode = False, self._first.play().one_episode()
        next(episode)

        def rest(steps: int, beside: EnvVariant | None, seconds: float = math.inf) -> Trace:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(FORK_SECONDS)
            with user_code_errors(""):
                return self._trace(steps, beside, seconds, episode)

        alone = isolated(rest, MAX_STEPS, None, SECONDS)
        if differences(alone, isolated(rest, len(alone), None)):
            return undecided
        # The first variant is tried twice, as one episode may leave the first copy alone by luck.
        for variant in (*self._variants, self._variants[0]):
            if differences(alone, isolated(rest, len(alone), variant)):
                return Doubt("a second copy changes the first one's episode", shares_state=True)
        return None

    def _alone(self, *, to_an_end: bool) -> tuple[Trace, set[Difference]]:
        """A trace, and the noise: what differs when it is played again."""
        trace = self._trace(STEPS, seconds=SECONDS)
        if to_an_end and len(trace) > STEPS and not _has_an_end(trace):
            trace = self._trace(MAX_STEPS, seconds=SECONDS)
        return trace, differences(trace, self._trace(len(trace) - 1))

    def _trace(
        self,
        steps: int,
        beside: EnvVariant | None = None,
        seconds: float = math.inf,
        begun: Iterator[Polled] | None = None,
    ) -> Trace:
        """So many steps of an episode that has `begun`, or of new ones and last one more reset."""
        first, generators, trace = self._first, self._state.generators, Trace()
        with fixed_chance(0, generators), ExitStack() as second:
            if self._rebuilds:
                first.close()
                first.adapter = EnvSchedule(first.experiment, self._variants[0]).make(0)
            if beside:
                with fixed_chance(1, generators):
                    others = iter(self._second(beside, second).play(1))
            for step, polled in enumerate(limited(begun or first.play(), steps, seconds), 1):
                trace.append(polled)
                if beside:
                    with fixed_chance(1 + step, generators):
                        if self._closes and step >= steps - 2:
                            second.close()
                        else:
                            next(others)
            return trace if begun else [*trace, *first.play().up_to(1)]

    def _second(self, variant: EnvVariant, stack: ExitStack) -> Player:
        """Build another copy, and see what it writes as it is built, reset, stepped and reset."""
        seen = [self._state.contents()]
        adapter = EnvSchedule(self._first.experiment, variant).make(1)
        player = stack.enter_context(closing(replace(self._first, adapter=adapter)))
        seen.append(self._state.contents())
        play = iter(player.play(2))
        for part in (islice(play, 1), islice(play, 3), player.play(3).up_to(1)):
            list(part)
            seen.append(self._state.contents())
        for before, after in pairwise(seen):
            self._writes += self._state.writes(before, after)
        return player


def _beyond(noise: set[Difference], changes: set[Difference]) -> str | None:
    """What has changed, and is not noise. Rows compare only if the episodes' lengths repeat."""
    if any(each.aspect == LENGTHS for each in noise) or changes <= noise:
        return None
    aspect, policy, _ = min(changes - noise, key=lambda each: ASPECTS.index(each.aspect))
    return aspect if aspect == LENGTHS else f"{aspect} for policy {policy}"


def _has_an_end(trace: Trace) -> bool:
    return any((each.step_types > NEXT).any() for polled in trace for each in polled.values())


def _last_line(error: Exception) -> str:
    return f"{explain(error).splitlines()[-1]:.200}"
