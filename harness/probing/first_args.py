"""Tests whether a process keeps the arguments of its first copy of the environment.

One that starts its simulator or registers itself only once does, and then a copy that is built for
a later stage, another draw or an evaluation plays as the first did.
"""

from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice

from harness import usercode
from harness.config import Experiment
from harness.config.document import leaves
from harness.envs.schedule import (
    Args,
    EnvSchedule,
    EnvVariant,
    evaluation_variant,
    merged,
    nested,
    training_variants,
)
from harness.errors import ConfigError
from harness.probing.discovery import discover, make_layout
from harness.probing.random_play import RandomPlay
from harness.probing.shared_state import ReachableState
from harness.probing.traces import Trace, are_equal, fixed_chance
from harness.processes import isolated

STEPS = 20


def keeps_first_args(experiment: Experiment) -> bool:
    """It forks, and so needs a process that has not built the environment yet."""
    if not (experiment.curriculum or experiment.env.randomize or experiment.evaluation.args):
        return False
    first = training_variants(experiment)[0]
    last = evaluation_variant(experiment, experiment.stage_count - 1)
    last = EnvVariant(last.stage, merged(first.pinned, *_other_draws(experiment), last.pinned))
    with suppress(ConfigError):  # The probe reports it.
        alone, later = (isolated(_trace, experiment, each, last) for each in (last, first))
        return not are_equal(alone, later) and all(
            are_equal(seen, isolated(_trace, experiment, each, last))
            for seen, each in ((alone, last), (later, first))
        )
    return False


def _other_draws(experiment: Experiment) -> Iterator[Args]:
    drawn = dict(leaves(training_variants(experiment)[0].pinned))
    for name, each in experiment.env.randomize.items():
        others = (value for value in each.options or each.bounds or () if value != drawn.get(name))
        yield from (nested(name, value) for value in islice(others, 1))


def _trace(experiment: Experiment, earlier: EnvVariant, variant: EnvVariant) -> Trace:
    """Of a copy that is built after one with the `earlier` arguments has been closed."""
    with usercode.user_code_errors(""), fixed_chance(0, ()):
        with closing(EnvSchedule(experiment, earlier).make(0)) as adapter:
            adapter.skip_episode()
        with fixed_chance(1, ()), closing(EnvSchedule(experiment, variant).make(0)) as adapter:
            layout = make_layout(experiment, [discover(experiment, adapter, 0, "")])
            with fixed_chance(2, ReachableState(adapter.env).generators):
                return list(islice(RandomPlay(experiment, layout, adapter, 0), STEPS))
