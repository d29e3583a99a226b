"""Seeds code that uses Python's and NumPy's global random generators, and takes no seed."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np


@contextmanager
def seeded_globally(seed: int) -> Iterator[None]:
    """Seed both global generators, and restore their states on exit."""
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


class Stream(IntEnum):
    """What a trial draws random numbers for. Each purpose has a generator of its own."""

    ENV_SEEDS = 0
    ACTIONS = 1
    EVALUATION = 2
    MINIBATCHES = 3
    GLOBAL_GENERATORS = 4
    INITIAL_WEIGHTS = 5
    OPPONENTS = 6
    SNAPSHOTS = 7


def generator(seed: int, *stream: int) -> np.random.Generator:
    """A generator that is independent of those of other seeds and other streams."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=stream))


def draw_seeds(rng: np.random.Generator, count: int) -> list[int]:
    return [int(seed) for seed in rng.integers(2**31, size=count)]
