"""The random play that all the checks use, and the one way in which they compare what it gave."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from harness.config import Experiment
from harness.envs.adapters import EnvAdapter
from harness.envs.layout import EnvLayout
from harness.envs.vector.env import MultiAgentVectorEnv
from harness.envs.vector.timestep import FIRST, TRUNCATED, TimeSteps
from harness.models.actor import RandomActor
from harness.probing.shared_state import ReachableState
from harness.probing.timing import Timing
from harness.sampling.collector import Collector
from harness.seeding import seeded_globally
from harness.spaces.masks import MASK

Polled = dict[str, TimeSteps]
"""Each policy's time steps after one reset or step."""
Trace = list[Polled]
ASPECTS = "episode lengths", "rewards", "observations", "masks"
LENGTHS, REWARDS, OBSERVATIONS, MASKS = ASPECTS
_MIN_POLLS = 5


class RandomPlay:
    """Episodes of one copy from one seed. Its actions obey the masks."""

    def __init__(
        self,
        experiment: Experiment,
        layout: EnvLayout,
        adapter: EnvAdapter,
        seed: int,
        timing: Timing | None = None,
    ) -> None:
        rng, self._seed, self._timing = np.random.default_rng(seed), seed, timing or Timing()
        self.env = MultiAgentVectorEnv([adapter], layout, experiment)
        self.stats = self.env.episode_stats
        actors = {name: RandomActor(each.actions, rng) for name, each in layout.policies.items()}
        self._collector = Collector(self.env, actors, experiment)

    def __iter__(self) -> Iterator[Polled]:
        """The time steps of the first reset, and then of each step, without end."""
        stats, timing, seed = self.stats, self._timing, self._seed
        is_over, stepping = True, np.ones(1, bool)
        while True:
            if is_over:
                before = stats.env_seconds
                self.env.reset(0, None if stats.env_steps else seed)
                timing.resets.append(stats.env_seconds - before)
            polled = self._collector.observe()
            if is_over:
                timing.has_time_limit |= any(
                    TRUNCATED in each.step_types for each in polled.values()
                )
            yield polled
            before = stats.env_seconds
            is_over = bool(self._collector.step(stepping))
            timing.steps.append(stats.env_seconds - before)
            timing.lengths += [each.length for each in stats.episodes[-1:] if is_over]

    def one_episode(self) -> Iterator[Polled]:
        """The same, but only to the end of the first episode, with no reset after it."""
        self.env.reset(0, self._seed)
        yield self._collector.observe()
        while not self.stats.episodes:
            self.env.step([0], self._collector.act(np.ones(1, bool)))
            yield self._collector.observe()

    def up_to(
        self, steps: int, seconds: float = math.inf, episodes: float = math.inf
    ) -> Iterator[Polled]:
        for polled in limited(self, steps, seconds, at_least=1):
            yield polled
            if len(self.stats.episodes) >= episodes:
                return

    def joining(self, polled: Polled) -> Iterator[str]:
        """The agents that begin an agent episode in the latest time steps."""
        for name, each in polled.items():
            for slot in each.slots[each.step_types == FIRST].tolist():
                yield str(self.env.env_batch.agent_in_slot(name, slot)[0])


@dataclass
class Player:
    """One copy of the environment, with what it takes to play it."""

    experiment: Experiment
    layout: EnvLayout
    adapter: EnvAdapter
    timing: Timing | None = None

    @cached_property
    def state(self) -> ReachableState:
        return ReachableState(self.adapter.env)

    def play(self, seed: int = 0) -> RandomPlay:
        return RandomPlay(self.experiment, self.layout, self.adapter, seed, self.timing)

    def trace(self, seed: int, steps: int, seconds: float = math.inf) -> Trace:
        """Play with the generators fixed, so that a seed repeats the environment's noise too."""
        with fixed_chance(seed, self.state.generators):
            return list(limited(self.play(seed), steps, seconds))

    def close(self) -> None:
        self.adapter.close()


def limited(
    polls: Iterable[Polled], steps: int, seconds: float, at_least: int = _MIN_POLLS
) -> Iterator[Polled]:
    deadline = time.monotonic() + seconds
    for count, polled in enumerate(islice(polls, steps), 1):
        yield polled
        if count >= at_least and time.monotonic() > deadline:
            return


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


class Difference(NamedTuple):
    aspect: str
    policy: str
    column: int


def tables_of(trace: Iterable[Polled]) -> dict[tuple[str, str], np.ndarray]:
    """For each aspect and policy, a table with a row for each time step."""
    rows: dict[tuple[str, str], list[np.ndarray]] = defaultdict(list)
    for step, polled in enumerate(trace):
        for name, each in polled.items():
            rows[LENGTHS, name].append(np.c_[np.full(len(each.step_types), step), each.step_types])
            rows[REWARDS, name].append(each.rewards[:, None])
            rows[OBSERVATIONS, name].append(each.observations)
            if MASK in each.extras:
                rows[MASKS, name].append(each.extras[MASK].astype(np.int8))
    return {key: np.concatenate(parts) for key, parts in rows.items()}


def differences(first: Trace, second: Trace, tolerance: float = 0) -> set[Difference]:
    """The columns that differ by more than `tolerance` times their largest number."""
    ours, theirs, found = tables_of(first), tables_of(second), set[Difference]()
    for key, table in (theirs | ours).items():
        is_different: Any = np.ones(table.shape[1], bool)
        if key in ours and key in theirs and table.shape == theirs[key].shape:
            allowed = tolerance * np.abs(table).max(axis=0, initial=0)
            is_different = (np.abs(table - theirs[key]) > allowed).any(axis=0)
        found.update(Difference(*key, column) for column in np.flatnonzero(is_different).tolist())
    return found
