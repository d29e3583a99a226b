"""The one form that every environment is turned into.

Each agent's life is a plain single-agent stream: a FIRST observation, then exactly one arrival for
each action, carrying all the reward earned since. A living agent holds a slot, a small integer
among its policy's agents. One batch may name a slot twice: a life that ends, then one that begins.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

FIRST, NEXT, TERMINATED, TRUNCATED = range(4)


class Arrivals(NamedTuple):
    """What one policy's agents have just seen, across all environments."""

    slots: np.ndarray
    envs: np.ndarray
    kinds: np.ndarray
    rewards: np.ndarray
    observations: np.ndarray
    aids: Mapping[str, np.ndarray] = {}
    """Further columns by name: the action mask, and a central critic's view."""

    def take(self, rows: np.ndarray) -> "Arrivals":
        slots, envs, kinds, rewards, observations = (column[rows] for column in self[:5])
        aids = {name: column[rows] for name, column in self.aids.items()}
        return Arrivals(slots, envs, kinds, rewards, observations, aids)

    @staticmethod
    def join(parts: Sequence["Arrivals"]) -> "Arrivals":
        if len(parts) == 1:
            return parts[0]
        columns = zip(*(part[:5] for part in parts), strict=True)
        slots, envs, kinds, rewards, observations = map(np.concatenate, columns)
        aids = {name: np.concatenate([p.aids[name] for p in parts]) for name in parts[0].aids}
        return Arrivals(slots, envs, kinds, rewards, observations, aids)


class Orders(NamedTuple):
    """Flat actions for some of one policy's slots."""

    slots: np.ndarray
    actions: np.ndarray


class Worlds(Protocol):
    """Several copies of an environment. Arrivals pile up until they are taken."""

    def reset(self, env: int, seed: int | None) -> None: ...

    def step(self, envs: Sequence[int], orders: dict[str, Orders]) -> list[int]:
        """Advance those environments, and return the ones whose episode is over."""

    def take(self) -> dict[str, Arrivals]: ...

    def occupant(self, policy: str, slot: int) -> tuple[Hashable, Any]:
        """The living agent in a slot, and its last observation as the environment gave it."""


def grown(array: np.ndarray, rows: int, fill: float = 0) -> np.ndarray:
    """The array itself if it has so many rows, or else a copy with room to spare."""
    if len(array) >= rows:
        return array
    larger = np.full((max(rows, 2 * len(array)), *array.shape[1:]), fill, array.dtype)
    larger[: len(array)] = array
    return larger
