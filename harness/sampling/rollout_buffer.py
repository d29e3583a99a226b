"""One policy's experience while it is being collected."""

from collections.abc import Sequence

import numpy as np

from harness.envs.vector import timestep
from harness.envs.vector.timestep import MEMBER, TimeSteps, with_capacity
from harness.models.actor import ActorOutput
from harness.sampling.rollout import (
    ACTIONS,
    LOGITS,
    LOGP,
    OBS,
    REWARDS,
    STORE_ROW,
    TERMINATED,
    TRUNCATED,
    Columns,
    Rollout,
)
from harness.spaces.masks import MASK
from harness.spaces.pixels import PIXELS

_NONE = -1
_TRAJECTORY, _HAS_REWARD = "trajectory", "has_reward"


class RolloutBuffer:
    """A row starts with an observation, then gets the action, and last the reward.

    Agents come, go and take turns, so rows are stored in the order of their observations, and
    sorted by `flush`: by policy if it holds a group's, and then into trajectories.
    """

    def __init__(self, initial_state: Sequence[np.ndarray], max_seq_len: int) -> None:
        self._max_seq_len = max_seq_len
        self._inputs: Columns = {}
        self._pixels: np.ndarray | None = None
        self._actions: Columns = {}
        self._outcomes: Columns = {
            REWARDS: np.zeros(0),
            TERMINATED: np.zeros(0, bool),
            _HAS_REWARD: np.zeros(0, bool),
            _TRAJECTORY: np.zeros(0, np.int64),
        }
        self._size = self._trajectories = 0

        # By agent slot: its newest row, and for a recurrent policy, whether it has acted on that
        # row, the state that it acted from, and its steps since the last flush.
        self._newest = np.zeros(0, np.int64)
        self._has_acted = np.zeros(0, bool)
        self._state_in = [np.zeros((0, *part.shape), part.dtype) for part in initial_state]
        self._steps = np.zeros(0, np.int64)

        self._sequence_starts: list[tuple[np.ndarray, ...]] = []
        """The rows that begin a sequence, and the recurrent state that went into them."""

    def add_timesteps(self, timesteps: TimeSteps) -> None:
        """Complete each agent's last row with its reward, and start a row for its observation."""
        slots, step_types = timesteps.slots, timesteps.step_types
        if (count := int(slots.max()) + 1) > len(self._newest):
            self._newest = with_capacity(self._newest, count, _NONE)
            self._has_acted, self._steps, *self._state_in = (
                with_capacity(each, count)
                for each in (self._has_acted, self._steps, *self._state_in)
            )
        goes_on, is_terminated = step_types != timestep.FIRST, step_types == timestep.TERMINATED
        previous = self._newest[slots[goes_on]]
        self._outcomes[REWARDS][previous] = timesteps.rewards[goes_on]
        self._outcomes[TERMINATED][previous] = is_terminated[goes_on]
        self._outcomes[_HAS_REWARD][previous] = True

        trajectories = np.empty(len(slots), np.int64)
        trajectories[goes_on] = self._outcomes[_TRAJECTORY][previous]
        if new := len(slots) - len(previous):
            trajectories[~goes_on] = self._trajectories + np.arange(new)
            self._trajectories += new
            self._steps[slots[~goes_on]] = 0
        self._newest[slots], self._has_acted[slots] = _NONE, False

        # No value is bootstrapped from a terminal observation, so it needs no row.
        if is_terminated.any():
            timesteps, trajectories = timesteps.take(~is_terminated), trajectories[~is_terminated]
        rows = self._append({OBS: timesteps.observations, **timesteps.extras}, trajectories)
        alive = timesteps.step_types <= timestep.NEXT
        self._newest[timesteps.slots[alive]] = rows[alive]

    def add_actions(
        self, slots: np.ndarray, output: ActorOutput, state_in: Sequence[np.ndarray]
    ) -> None:
        rows = self._newest[slots]
        self._write(
            self._actions, rows, {ACTIONS: output.actions, LOGP: output.logp, LOGITS: output.logits}
        )
        if not state_in:
            return
        starts = self._steps[slots] % self._max_seq_len == 0
        if starts.any():
            self._sequence_starts.append((rows[starts], *(part[starts] for part in state_in)))
        self._steps[slots] += 1
        self._has_acted[slots] = True
        for stored, part in zip(self._state_in, state_in, strict=True):
            stored[slots] = part

    def flush(self) -> Rollout | None:
        """Hand over the rows that have their reward. Each living agent's newest row stays."""
        has_rewards = self._outcomes[_HAS_REWARD][: self._size].any()
        rollout = self._sorted_rollout() if has_rewards else None

        living = np.flatnonzero(self._newest != _NONE)
        for columns in (self._inputs, self._actions, self._outcomes):
            for values in columns.values():
                values[: len(living)] = values[self._newest[living]]
        if self._pixels is not None:  # The rollout keeps the old array.
            self._pixels = self._pixels.take(self._newest[living], axis=0)
        self._size, self._newest[living] = len(living), np.arange(len(living))
        acted = np.flatnonzero(self._has_acted)
        self._steps[:] = self._has_acted
        self._sequence_starts = [(self._newest[acted], *(part[acted] for part in self._state_in))]
        return rollout

    def _sorted_rollout(self) -> Rollout:
        keys = [self._outcomes[_TRAJECTORY], *(v for k, v in self._inputs.items() if k == MEMBER)]
        order = np.lexsort([each[: self._size] for each in keys])
        trajectories, has_reward = (self._outcomes[k][order] for k in (_TRAJECTORY, _HAS_REWARD))
        # A row with no reward ends its trajectory, and gives the row before it its final inputs.
        is_final = ~has_reward & np.append(False, trajectories[1:] == trajectories[:-1])
        rows = order[has_reward]
        outcomes = {key: self._outcomes[key] for key in (REWARDS, TERMINATED)}
        columns = _take(self._inputs | self._actions | outcomes, rows)
        columns[TRUNCATED] = np.append(is_final[1:], False)[has_reward]
        final_inputs = _take(self._inputs, order[is_final])
        store = {}
        if self._pixels is not None:
            columns[STORE_ROW], final_inputs[STORE_ROW] = rows, order[is_final]
            store[PIXELS] = _resized(self._pixels, self._size)
        if not self._state_in:
            return Rollout(columns, final_inputs, store=store)

        first_rows, *states = map(np.concatenate, zip(*self._sequence_starts, strict=True))
        sequence_at = np.full(self._size, _NONE)
        sequence_at[first_rows] = np.arange(len(first_rows))
        starts = np.flatnonzero(sequence_at[rows] != _NONE)
        seq_lens = np.diff(starts, append=len(rows))
        states = [part[sequence_at[rows[starts]]] for part in states]
        return Rollout(columns, final_inputs, seq_lens, states, store)

    def _append(self, inputs: Columns, trajectories: np.ndarray) -> np.ndarray:
        start, self._size = self._size, self._size + len(trajectories)
        if self._size > len(self._outcomes[REWARDS]):
            for columns in (self._inputs, self._actions, self._outcomes):
                columns |= {key: with_capacity(each, self._size) for key, each in columns.items()}
        span = slice(start, self._size)
        if (pixels := inputs.pop(PIXELS, None)) is not None:
            if self._pixels is None:
                self._pixels = np.zeros((0, pixels.shape[1]), np.uint8)
            if self._size > len(self._pixels):
                _resized(self._pixels, self._size + self._size // 16)
            self._pixels[span] = pixels
        self._write(self._inputs, span, inputs)
        self._outcomes[_TRAJECTORY][span], self._outcomes[_HAS_REWARD][span] = trajectories, False
        return np.arange(start, self._size)

    def _write(self, columns: Columns, rows: np.ndarray | slice, values: Columns) -> None:
        for key, array in values.items():
            if key not in columns:
                capacity = len(self._outcomes[REWARDS])
                # The rows before a policy's first mask allowed everything.
                columns[key] = np.full((capacity, *array.shape[1:]), key == MASK, array.dtype)
            columns[key][rows] = array


def _resized(array: np.ndarray, rows: int) -> np.ndarray:
    """In place, so a large array's pages are remapped and not copied. It must have no views."""
    array.resize((rows, array.shape[1]), refcheck=False)
    return array


def _take(columns: Columns, rows: np.ndarray) -> Columns:
    return {key: values.take(rows, axis=0) for key, values in columns.items()}
