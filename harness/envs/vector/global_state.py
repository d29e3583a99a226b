"""What a central critic sees besides its agent's own row."""

from collections.abc import Sequence

import numpy as np

from harness.envs.adapters import Dialect
from harness.envs.spec import Layout
from harness.envs.vector.normalizer import Normalizer
from harness.envs.vector.timestep import NEXT, Arrivals, grown

VIEW = "critic_view"
"""The name of the column."""
STATE = "_state"
"""The name of the state's normaliser, which no policy can have."""


def view_size(layout: Layout) -> int:
    if layout.state:
        return layout.state.size
    return sum(policy.observations.size + 1 for policy in layout.everyone.values())


class StateView:
    """The environment's `state()`."""

    def __init__(
        self, layout: Layout, dialects: Sequence[Dialect], normalize: Normalizer | None
    ) -> None:
        assert layout.state
        self._codec, self._dialects, self._normalize = layout.state, dialects, normalize

    def __call__(self, arrived: dict[str, Arrivals]) -> np.ndarray:
        """A row for each environment, right for those that the arrivals are from."""
        envs = np.unique(np.concatenate([each.envs for each in arrived.values()]))
        states = [self._dialects[env].state() for env in envs]
        rows = self._codec.encode(states, lambda _: "The environment's state()")
        views = np.zeros((len(self._dialects), self._codec.size), np.float32)
        views[envs] = self._normalize(rows) if self._normalize else rows
        return views


class PooledView:
    """For each policy, the mean of its present agents' last rows, and the log of their number."""

    def __init__(self, layout: Layout, envs: int) -> None:
        self._envs = envs
        self._pools = {name: _Pool(p.observations.size) for name, p in layout.everyone.items()}

    def __call__(self, arrived: dict[str, Arrivals]) -> np.ndarray:
        return np.hstack([pool.view(arrived.get(n), self._envs) for n, pool in self._pools.items()])


class _Pool:
    def __init__(self, size: int) -> None:
        self._rows = np.zeros((0, size), np.float32)
        self._homes = np.zeros(0, np.int64)
        """Each slot's environment, or -1 if it is empty."""

    def view(self, arrivals: Arrivals | None, envs: int) -> np.ndarray:
        if arrivals is not None:
            slots = arrivals.slots
            self._rows = grown(self._rows, slots.max() + 1)
            self._homes = grown(self._homes, slots.max() + 1, -1)
            self._rows[slots] = arrivals.observations[:, : self._rows.shape[1]]
            self._homes[slots] = arrivals.envs
        members = (self._homes == np.arange(envs)[:, None]).astype(np.float32)
        counts = members.sum(axis=1, keepdims=True)
        if arrivals is not None:
            # An agent's last observation counts in this view, and in no later one.
            self._homes[slots] = np.where(arrivals.kinds <= NEXT, arrivals.envs, -1)
        return np.hstack([members @ self._rows / np.maximum(counts, 1), np.log1p(counts)])
