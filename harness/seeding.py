"""Seeds code that uses the global random generators, and takes no seed."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum

import numpy as np


@contextmanager
def seeded_globally(seed: int) -> Iterator[None]:
    """Seed Python's, NumPy's and PyTorch's generators, and restore their states on exit.

    So an environment that seeds them in an evaluation does not rewind training's random numbers.
    """
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(int(seed))
            if torch.cuda.is_initialized():
                undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
                torch.cuda.manual_seed_all(int(seed))
        yield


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
    CONFIRMATION = 8
    FINAL_EVALUATION = 9


def generator(seed: int, *stream: int) -> np.random.Generator:
    """A generator that is independent of those of other seeds and other streams."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=stream))


def draw_seeds(rng: np.random.Generator, count: int) -> list[int]:
    return [int(seed) for seed in rng.integers(2**31, size=count)]
