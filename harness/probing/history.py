"""Finds out whether an episode depends on what its copy, or its process, has done before.

It does if the environment takes the next of some recorded scenarios at each reset, or ignores the
seed for a generator of its own: each new copy then repeats the first episodes. And if a simulator
is started only once, a copy with other arguments plays as the process's first did.
"""

import time
import zlib
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice

from harness import usercode
from harness.config import Experiment
from harness.config.document import leaves
from harness.envs.layout import EnvLayout
from harness.envs.schedule import (
    EnvSchedule,
    EnvVariant,
    evaluation_variant,
    merged,
    nested,
    training_variants,
    without_draws,
)
from harness.errors import ConfigError
from harness.probing.discovery import discover, make_layout
from harness.probing.random_play import Player, Trace, differences, fixed_chance, tables_of
from harness.processes import isolated
from harness.seeding import seeded_globally

STEPS, EPISODES, SECONDS = 20, 8, 1.0
"""So many episodes are begun with one seed, and each played for so many steps, as time allows."""
MAX_CYCLE = 1000
"""The most resets that a new copy is given to catch up."""


def with_history(experiment: Experiment, layout: EnvLayout, variant: EnvVariant) -> EnvLayout:
    """The layout with `follows_seed` and `cycle`, and a refusal if episodes must repeat."""

    def new_copy(after: int = 0) -> closing[Player]:
        schedule = EnvSchedule(experiment, without_draws(experiment, variant), cycle=MAX_CYCLE)
        return closing(Player(experiment, layout.without_critics(), schedule.make(0, after=after)))

    def checksums(count: int, after: int = 0) -> list[int]:
        """Of a new copy's episodes. Time may cut them short, but not to under two."""
        found, deadline = list[int](), time.monotonic() + SECONDS
        with seeded_globally(0), new_copy(after) as player:
            while len(found) < count and (len(found) < 2 or time.monotonic() < deadline):
                found.append(_checksum(player))
        return found

    if len(set(first := checksums(EPISODES))) == 1:
        return layout
    layout = replace(layout, follows_seed=False)
    if checksums(2) != first[:2]:  # New copies get new luck, or go on where one ended.
        with new_copy() as closed:
            _checksum(closed)
        state = closed.state
        with new_copy() as player:
            before = state.contents()
            _checksum(player)
            writes = any(state.writes(before, state.contents()))
        return replace(layout, has_series_in_process=writes)
    if not _is_rebuilt_for_each_episode(experiment, variant):
        return replace(layout, cycle=MAX_CYCLE)
    series = checksums(2 * MAX_CYCLE)
    cycles = range(2, len(series) // 2 + 1)
    cycle = next((each for each in cycles if series[each:] == series[:-each]), None)
    changed = next(number for number, each in enumerate(first) if each != first[0])
    if not cycle or checksums(1, after=changed) != [first[changed]]:
        layout.refusals.append(
            "env.randomize builds the environment anew for each episode, and each new copy plays "
            "the same episode: its scenario or random numbers do not come from the seed. Use the "
            "seed that reset() is given, or add a method set_task(self, ...) for the arguments."
        )
    return replace(layout, cycle=cycle or MAX_CYCLE)


@seeded_globally(0)
def _checksum(player: Player) -> int:
    """Of an episode's beginning, always with the same seed and actions."""
    tables = tables_of(islice(player.play().one_episode(), STEPS))
    return zlib.crc32(b"".join(each.tobytes() for each in tables.values()))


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


def keeps_first_args(experiment: Experiment) -> bool:
    """This forks, and so needs a process that has not built the environment yet."""
    if not (experiment.curriculum or experiment.env.randomize or experiment.evaluation.args):
        return False
    first = training_variants(experiment)[0]
    drawn, other_draws = dict(leaves(first.pinned)), []
    for name, each in experiment.env.randomize.items():
        others = [value for value in each.options or each.bounds or () if value != drawn.get(name)]
        other_draws += [nested(name, value) for value in others[:1]]
    last = evaluation_variant(experiment, experiment.stage_count - 1)
    last = EnvVariant(last.stage, merged(first.pinned, *other_draws, last.pinned))

    def trace_after(earlier: EnvVariant) -> Trace:
        """Of a copy with the last arguments, after one with the `earlier` ones has been closed."""
        with usercode.user_code_errors(""), fixed_chance(0, ()):
            with closing(EnvSchedule(experiment, earlier).make(0)) as adapter:
                adapter.skip_episode()
            with fixed_chance(1, ()), closing(EnvSchedule(experiment, last).make(0)) as adapter:
                layout = make_layout(experiment, [discover(experiment, adapter, "")])
                return Player(experiment, layout, adapter).trace(0, STEPS)

    with suppress(ConfigError):  # The probe reports it.
        alone, later = isolated(trace_after, last), isolated(trace_after, first)
        return bool(differences(alone, later)) and not (
            differences(alone, isolated(trace_after, last))
            or differences(later, isolated(trace_after, first))
        )
    return False
