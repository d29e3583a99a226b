"""Time steps: the one form that the output of every environment is turned into.

An *agent episode* runs from an agent's first observation until it terminates or is truncated. It is
a plain single-agent stream: a FIRST time step, then exactly one time step for each action, with all
the reward earned since that action. The last one is TERMINATED or TRUNCATED, and the others NEXT.

During its episode an agent holds a *slot*, a small integer that is unique among its policy's active
agents. Slots are reused, so one batch may name a slot twice: for an agent episode that ends, and
then for one that begins.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from harness.spaces.masks import with_same_columns

FIRST, NEXT, TERMINATED, TRUNCATED = range(4)
OBS = "obs"
"""The name of the observations among a network's inputs."""
MEMBER = "member"
"""Where several policies act as one, the extra column that numbers each time step's policy."""


class TimeSteps(NamedTuple):
    """A batch of time steps of one policy's agents, across all environments."""

    slots: np.ndarray
    envs: np.ndarray
    step_types: np.ndarray
    rewards: np.ndarray
    observations: np.ndarray
    extras: Mapping[str, np.ndarray] = {}
    """Further columns by name, such as the action mask and a central critic's global state."""

    def take(self, rows: np.ndarray | slice) -> "TimeSteps":
        slots, envs, step_types, rewards, observations = (column[rows] for column in self[:5])
        extras = {name: column[rows] for name, column in self.extras.items()}
        return TimeSteps(slots, envs, step_types, rewards, observations, extras)

    @staticmethod
    def join(parts: Sequence["TimeSteps"]) -> "TimeSteps":
        if len(parts) == 1:
            return parts[0]
        columns = zip(*(part[:5] for part in parts), strict=True)
        slots, envs, step_types, rewards, observations = map(np.concatenate, columns)
        tables = with_same_columns([p.extras for p in parts], (len(p.slots) for p in parts))
        extras = {name: np.concatenate([each[name] for each in tables]) for name in tables[0]}
        return TimeSteps(slots, envs, step_types, rewards, observations, extras)


class Actions(NamedTuple):
    """Flat actions for some of one policy's slots."""

    slots: np.ndarray
    actions: np.ndarray


def slots_needed(slots: np.ndarray) -> int:
    """One more than the highest. For a short array, `max` takes several times as long."""
    highest: int = slots.item(slots.argmax())
    return highest + 1


def with_capacity(array: np.ndarray, rows: int, fill: float = 0) -> np.ndarray:
    """The array itself if it has at least `rows` rows, or else a copy with room to spare."""
    if len(array) >= rows:
        return array
    larger = np.full((max(rows, 2 * len(array)), *array.shape[1:]), fill, array.dtype)
    larger[: len(array)] = array
    return larger
