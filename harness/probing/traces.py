"""Makes random play repeat, and compares what it gave."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from harness.envs.vector.timestep import TimeSteps
from harness.seeding import seeded_globally
from harness.spaces.masks import MASK

LENGTHS = "episode lengths"
Trace = list[dict[str, TimeSteps]]


@contextmanager
def fixed_chance(seed: int, generators: Sequence[Any]) -> Iterator[None]:
    """Seed these generators, the global ones, and new ones that are given no seed."""
    entropy, seed_random = random.Random(seed), random.Random.seed

    def seed_or_draw(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed_random(self, entropy.getrandbits(64) if a is None else a, version)

    with ExitStack() as undo:
        undo.enter_context(seeded_globally(seed))
        for owner, name, fixed in (
            (np.random.bit_generator, "randbits", entropy.getrandbits),
            (random.Random, "seed", seed_or_draw),
        ):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, fixed)
        for each in generators:
            if isinstance(each, random.Random):
                undo.callback(each.setstate, each.getstate())
                each.seed(entropy.getrandbits(32))
            elif isinstance(each, np.random.RandomState):
                undo.callback(each.set_state, each.get_state())
                each.seed(entropy.getrandbits(32))
            else:
                undo.callback(setattr, bits := each.bit_generator, "state", bits.state)
                bits.state = type(bits)(entropy.getrandbits(32)).state
        yield


def tables_of(trace: Trace) -> dict[str, np.ndarray]:
    """For each aspect, a table with a row for each time step."""
    rows: dict[str, list[Any]] = defaultdict(list, {LENGTHS: [np.zeros((0, 3), str)]})
    for step, polled in enumerate(trace):
        for name, each in polled.items():
            rows[LENGTHS].append([(str(step), name, str(kind)) for kind in each.step_types])
            rows[f"rewards for policy {name}"].append(each.rewards[:, None])
            rows[f"observations for policy {name}"].append(each.observations)
            if MASK in each.extras:
                rows[f"masks for policy {name}"].append(each.extras[MASK])
    return {aspect: np.concatenate(parts) for aspect, parts in rows.items()}


def are_equal(first: Trace, second: Trace) -> bool:
    one, other = tables_of(first), tables_of(second)
    return all(np.array_equal(one.get(aspect, ()), other.get(aspect, ())) for aspect in one | other)
