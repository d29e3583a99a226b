"""Follows the lives of agents in environments of the array protocol, with no loop over agents."""

import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from harness.envs.actions import ActionCodec
from harness.envs.arrivals import FIRST, NEXT, TERMINATED, TRUNCATED, Arrivals, Orders
from harness.envs.dialects import Dialect
from harness.envs.layout import Admission, Layout
from harness.envs.protocol import ArrayEnv, ArrayStep
from harness.envs.tally import Episode, Tally
from harness.errors import EnvError


class ArrayWorlds:
    """A slot here is fixed: the environment's number times the seats, plus the seat."""

    def __init__(self, dialects: Sequence[Dialect], layout: Layout, tally: Tally) -> None:
        self._envs: list[ArrayEnv] = [dialect.env for dialect in dialects]
        self._layout, self._tally = layout, tally
        self._seats = list(self._envs[0].seats)
        if any(list(env.seats) != self._seats for env in self._envs):
            raise EnvError("Every copy of an array environment must have the same seats.")
        admission = Admission(layout)
        owners = np.array([admission.admit(seat, dialects[0]) for seat in self._seats])
        self._members = {name: owners == name for name in layout.policies if name in owners}
        codecs = [layout.policies[name].actions for name in self._members]
        if any(codec.space != codecs[0].space for codec in codecs):
            raise EnvError("All seats of an array environment must share one action space.")
        self._actions: ActionCodec = codecs[0]
        self._alive = np.zeros((len(dialects), len(self._seats)), bool)
        self._owed = np.zeros(self._alive.shape)
        self._episodes = [Episode() for _ in dialects]
        self._arrived: dict[str, list[Arrivals]] = defaultdict(list)

    def reset(self, env: int, seed: int | None) -> None:
        self._episodes[env] = Episode()
        self._read(env, self._timed(self._envs[env].reset_arrays, seed))

    def step(self, envs: Sequence[int], orders: dict[str, Orders]) -> list[int]:
        actions = np.zeros((self._alive.size, self._actions.width), self._actions.dtype)
        for slots, rows in orders.values():
            actions[slots] = rows
        by_env = actions.reshape(*self._alive.shape, -1)
        over = []
        for env in envs:
            step = self._timed(
                self._envs[env].step_arrays, self._actions.decode_stacked(by_env[env])
            )
            self._episodes[env].length += 1
            self._read(env, step)
            if step.all_terminated or step.all_truncated:
                self._tally.episodes.append(self._episodes[env])
                over.append(env)
        return over

    def take(self) -> dict[str, Arrivals]:
        arrived, self._arrived = self._arrived, defaultdict(list)
        return {name: Arrivals.join(parts) for name, parts in arrived.items()}

    def _timed(self, call: Any, argument: Any) -> ArrayStep:
        started = time.perf_counter()
        step = call(argument)
        self._tally.env_seconds += time.perf_counter() - started
        if not isinstance(step, ArrayStep):
            raise EnvError(f"{call.__name__}() returned {step!r:.60}, not an ArrayStep.")
        return step

    def _read(self, env: int, step: ArrayStep) -> None:
        alive, owed = self._alive[env], self._owed[env]
        rewards = self._column(env, step, "rewards", 0.0)
        terminated = self._column(env, step, "terminated", False)
        truncated = self._column(env, step, "truncated", False)
        if not np.isfinite(rewards).all():
            seats = np.flatnonzero(~np.isfinite(rewards))
            raise EnvError(f"{self._who(env, seats, 0)}: reward is NaN or infinite.")
        self._tally.note(step.metrics)
        self._tally.uncredited_rewards += np.count_nonzero(rewards[~alive])
        owed[alive] += rewards[alive]

        ended = terminated | truncated | step.all_terminated | step.all_truncated
        acting = self._column(env, step, "acting", True) & ~ended
        terminated = terminated | (~truncated & step.all_terminated)
        kinds = np.where(
            ended, np.where(terminated, TERMINATED, TRUNCATED), np.where(alive, NEXT, FIRST)
        )
        arriving = acting | (ended & alive)
        for name, members in self._members.items():
            self._episodes[env].returns[name] += float(rewards[members].sum())
            seats = np.flatnonzero(arriving & members)
            if len(seats):
                rows = self._encode(env, name, step.observations, seats)
                slots, envs = env * len(alive) + seats, np.full(len(seats), env)
                paid = owed[seats].astype(np.float32)
                self._arrived[name].append(Arrivals(slots, envs, kinds[seats], paid, rows))
        owed[arriving] = 0
        alive[:] = (alive | acting) & ~ended

    def _encode(self, env: int, policy: str, observations: Any, seats: np.ndarray) -> np.ndarray:
        codec, who = self._layout.policies[policy].observations, partial(self._who, env, seats)
        try:
            chosen = codec.take(observations, seats)
        except (LookupError, TypeError, ValueError) as error:
            raise EnvError(
                f"{who(0)}: the observations are not {codec.space} with a row for each of the "
                f"{len(self._seats)} seats: {error!r}."
            ) from None
        return codec.encode_stacked(chosen, len(seats), who)

    def _column(self, env: int, step: ArrayStep, name: str, default: float) -> np.ndarray:
        given = getattr(step, name)
        if given is None:
            return np.full(len(self._seats), default)
        column = np.asarray(given, type(default))
        if column.shape != (len(self._seats),):
            raise EnvError(
                f"Step {self._episodes[env].length}: {name} has shape {column.shape}, "
                f"but there are {len(self._seats)} seats."
            )
        return column

    def _who(self, env: int, seats: np.ndarray, row: int) -> str:
        return f"Agent {self._seats[seats[row]]}, step {self._episodes[env].length}"
