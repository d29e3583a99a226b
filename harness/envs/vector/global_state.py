"""The global state that a central critic gets besides its agent's own observation."""

from collections.abc import Sequence

import numpy as np

from harness.envs.adapters import EnvAdapter
from harness.envs.spec import EnvLayout
from harness.envs.vector.normalizer import Normalizer
from harness.envs.vector.timestep import NEXT, TimeSteps, with_capacity

GLOBAL_STATE = "critic_view"
"""The global state's key in `TimeSteps.extras` and in a rollout."""
STATE = "_state"
"""The key of the state's normaliser, beside the policies'. No policy's name starts with `_`."""


def global_state_size(layout: EnvLayout) -> int:
    if layout.state:
        return layout.state.size
    return sum(policy.observations.size + 1 for policy in layout.all_policies.values())


class EnvState:
    """The environment's `state()`."""

    def __init__(
        self, layout: EnvLayout, adapters: Sequence[EnvAdapter], normalize: Normalizer | None
    ) -> None:
        assert layout.state
        self._codec, self._adapters, self._normalize = layout.state, adapters, normalize

    def __call__(self, timesteps: dict[str, TimeSteps]) -> np.ndarray:
        """A row for each environment. Only those of environments in `timesteps` are filled in."""
        envs = np.unique(np.concatenate([each.envs for each in timesteps.values()]))
        states = [self._adapters[env].state() for env in envs]
        rows = self._codec.encode(states, lambda _: "The environment's state()")
        states_by_env = np.zeros((len(self._adapters), self._codec.size), np.float32)
        states_by_env[envs] = self._normalize(rows) if self._normalize else rows
        return states_by_env


class MeanPooledState:
    """For each policy, the mean of its active agents' latest observations, and log(1 + count)."""

    def __init__(self, layout: EnvLayout, envs: int) -> None:
        self._envs = envs
        self._pools = {name: _Pool(p.observations.size) for name, p in layout.all_policies.items()}

    def __call__(self, timesteps: dict[str, TimeSteps]) -> np.ndarray:
        return np.hstack(
            [pool.pooled(timesteps.get(n), self._envs) for n, pool in self._pools.items()]
        )


class _Pool:
    def __init__(self, size: int) -> None:
        self._rows = np.zeros((0, size), np.float32)
        self._slot_envs = np.zeros(0, np.int64)
        """Each slot's environment, or -1 if it is empty."""

    def pooled(self, timesteps: TimeSteps | None, envs: int) -> np.ndarray:
        if timesteps is not None:
            slots = timesteps.slots
            self._rows = with_capacity(self._rows, slots.max() + 1)
            self._slot_envs = with_capacity(self._slot_envs, slots.max() + 1, -1)
            self._rows[slots] = timesteps.observations[:, : self._rows.shape[1]]
            self._slot_envs[slots] = timesteps.envs
        members = (self._slot_envs == np.arange(envs)[:, None]).astype(np.float32)
        counts = members.sum(axis=1, keepdims=True)
        if timesteps is not None:
            # An agent's last observation counts in this mean, and in no later one.
            self._slot_envs[slots] = np.where(timesteps.step_types <= NEXT, timesteps.envs, -1)
        return np.hstack([members @ self._rows / np.maximum(counts, 1), np.log1p(counts)])
