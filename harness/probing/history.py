"""Finds out whether an environment's episodes depend on those that its copy has had before.

One that takes the next of some recorded scenarios at each reset does, and so does one that ignores
the seed for a generator of its own. Each new copy of it repeats the first episodes.
"""

import time
import zlib
from contextlib import closing
from dataclasses import replace
from itertools import islice

from harness.config import Experiment
from harness.envs.adapters import EnvAdapter
from harness.envs.layout import EnvLayout
from harness.envs.schedule import EnvSchedule, EnvVariant, without_draws
from harness.probing.random_play import RandomPlay
from harness.probing.shared_state import ReachableState
from harness.seeding import seeded_globally

STEPS, EPISODES, SECONDS = 20, 8, 1.0
"""So many episodes are begun with one seed, and each played for so many steps, as time allows."""
MAX_CYCLE = 1000
"""The most resets that a new copy is given to catch up."""


def with_history(experiment: Experiment, layout: EnvLayout, variant: EnvVariant) -> EnvLayout:
    """The layout with `follows_seed` and `cycle`, and a refusal if episodes must repeat."""
    probe = _Episodes(experiment, layout, variant)
    first = probe.checksums(EPISODES)
    if len(set(first)) == 1:
        return layout
    layout = replace(layout, follows_seed=False)
    if probe.checksums(2) != first[:2]:  # New copies get new luck, or go on where one ended.
        return replace(layout, has_series_in_process=probe.writes_shared_state())
    if not _is_rebuilt_for_each_episode(experiment, variant):
        return replace(layout, cycle=MAX_CYCLE)
    series = probe.checksums(2 * MAX_CYCLE)
    cycles = range(2, len(series) // 2 + 1)
    cycle = next((each for each in cycles if series[each:] == series[:-each]), None)
    changed = next(number for number, each in enumerate(first) if each != first[0])
    if not cycle or probe.checksums(1, after=changed) != [first[changed]]:
        layout.refusals.append(
            "env.randomize builds the environment anew for each episode, and each new copy plays "
            "the same episode: its scenario or random numbers do not come from the seed. Use the "
            "seed that reset() is given, or add a method set_task(self, ...) for the arguments."
        )
    return replace(layout, cycle=cycle or MAX_CYCLE)


class _Episodes:
    def __init__(self, experiment: Experiment, layout: EnvLayout, variant: EnvVariant) -> None:
        self._experiment, self._layout = experiment, layout.without_critics()
        self._variant = without_draws(experiment, variant)

    def checksums(self, count: int, after: int = 0) -> list[int]:
        """Of a new copy's episodes, all with the same seed and actions. There are at least two."""
        schedule = EnvSchedule(self._experiment, self._variant, cycle=MAX_CYCLE)
        found, deadline = list[int](), time.monotonic() + SECONDS
        with seeded_globally(0), closing(adapter := schedule.make(0, after=after)):
            while len(found) < count and (len(found) < 2 or time.monotonic() < deadline):
                found.append(self._checksum(adapter))
        return found

    def writes_shared_state(self) -> bool:
        """Whether another copy's episode changes what a copy can reach. One is open at a time."""
        schedule = EnvSchedule(self._experiment, self._variant)
        with closing(first := schedule.make(0)):
            self._checksum(first)
        state = ReachableState(first.env)
        with closing(second := schedule.make(0)):
            before = state.contents()
            self._checksum(second)
            return any(state.writes(before, state.contents()))

    @seeded_globally(0)
    def _checksum(self, adapter: EnvAdapter) -> int:
        play, checksum = RandomPlay(self._experiment, self._layout, adapter, 0), 0
        for polled in islice(play.one_episode(), STEPS):
            for each in polled.values():
                for array in (each.observations, each.rewards, each.step_types):
                    checksum = zlib.crc32(array.tobytes(), checksum)
        return checksum


def _is_rebuilt_for_each_episode(experiment: Experiment, variant: EnvVariant) -> bool:
    if not experiment.env.randomize:
        return False
    schedule = EnvSchedule(experiment, EnvVariant(variant.stage))
    adapter = first = schedule.make(0)
    try:
        for _ in range(EPISODES):
            if (adapter := schedule.before_episode(adapter, None)[0]) is not first:
                return True
        return False
    finally:
        adapter.close()
