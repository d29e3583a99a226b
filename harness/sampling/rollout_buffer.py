"""One policy's experience while it is being collected."""

from collections.abc import Mapping, Sequence

import numpy as np

from harness.envs.vector import timestep
from harness.envs.vector.timestep import MEMBER, TimeSteps, slots_needed, with_capacity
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
_SLOT, _STEP_TYPE, _ROW = "slot", "step_type", "row"


class _Table:
    """Columns that grow at the end. They keep their memory from one batch to the next."""

    def __init__(self) -> None:
        self.size = self._capacity = 0
        self._columns: Columns = {}

    def __getitem__(self, key: str) -> np.ndarray:
        return self._columns[key][: self.size]

    def append(self, values: Mapping[str, np.ndarray], count: int) -> None:
        columns, start = self._columns, self.size
        stop = self.size = start + count
        if stop > self._capacity:
            self._capacity = max(stop, 2 * self._capacity)
            columns |= {key: with_capacity(each, self._capacity) for key, each in columns.items()}
        for key, array in values.items():
            if key not in columns:
                # The rows before a policy's first mask allowed everything.
                columns[key] = np.full((self._capacity, *array.shape[1:]), key == MASK, array.dtype)
            columns[key][start:stop] = array

    def take(self, rows: np.ndarray, without: Sequence[str] = ()) -> Columns:
        columns = self._columns.items()
        return {key: each.take(rows, axis=0) for key, each in columns if key not in without}

    def keep(self, rows: np.ndarray) -> None:
        for values in self._columns.values():
            values[: len(rows)] = values.take(rows, axis=0)
        self.size = len(rows)


class RolloutBuffer:
    """Records time steps and actions as they come, and leaves it to `flush` to pair them up.

    Agents come, go and take turns, so `flush` sorts the time steps: by policy if it holds a
    group's, and then into trajectories. Each then has the reward for the action on the one before.
    """

    def __init__(self, initial_state: Sequence[np.ndarray], max_seq_len: int) -> None:
        self._max_seq_len = max_seq_len
        self._timesteps, self._actions = _Table(), _Table()
        self._pixels: np.ndarray | None = None
        self._pixel_rows = 0
        self._is_group = False

        # By agent slot: its newest time step, and for a recurrent policy, the state that it last
        # acted from and its steps since the last flush.
        self._newest = np.zeros(0, np.int64)
        self._state_in = [np.zeros((0, *part.shape), part.dtype) for part in initial_state]
        self._steps = np.zeros(0, np.int64)

        self._sequence_starts: list[tuple[np.ndarray, ...]] = []
        """The time steps that begin a sequence, and the recurrent state that went into them."""

    def add_timesteps(self, timesteps: TimeSteps) -> None:
        slots, _, step_types, rewards, observations, extras = timesteps
        if (count := slots_needed(slots)) > len(self._newest):
            self._newest, self._steps, *self._state_in = (
                with_capacity(each, count) for each in (self._newest, self._steps, *self._state_in)
            )
        if self._state_in:
            self._steps[slots[step_types == timestep.FIRST]] = 0
        columns = {_SLOT: slots, _STEP_TYPE: step_types, REWARDS: rewards, OBS: observations}
        if extras:
            columns.update(extras)
            self._is_group = MEMBER in extras
            if PIXELS in extras:
                columns[STORE_ROW] = self._store(columns.pop(PIXELS), step_types)
        start = self._timesteps.size
        self._timesteps.append(columns, len(slots))
        self._newest[slots] = np.arange(start, self._timesteps.size)

    def add_actions(
        self, slots: np.ndarray, output: ActorOutput, state_in: Sequence[np.ndarray]
    ) -> None:
        rows = self._newest[slots]
        columns = {_ROW: rows, ACTIONS: output.actions, LOGP: output.logp, LOGITS: output.logits}
        self._actions.append(columns, len(rows))
        if not state_in:
            return
        steps = self._steps[slots]
        if len(starts := (steps % self._max_seq_len == 0).nonzero()[0]):
            self._sequence_starts.append((rows[starts], *(part[starts] for part in state_in)))
        self._steps[slots] = steps + 1
        for stored, part in zip(self._state_in, state_in, strict=True):
            stored[slots] = part

    def flush(self) -> Rollout | None:
        """Hand over the actions that have their reward. Each living agent's newest step stays."""
        if not self._timesteps.size:
            return None
        order, is_last = self._in_trajectories()
        action_at = np.full(len(order), _NONE)
        if self._actions.size:
            action_at[self._actions[_ROW]] = np.arange(self._actions.size)
        last = order[is_last]
        rollout = self._rollout(order, is_last, action_at) if len(last) < len(order) else None

        living = last[self._timesteps[_STEP_TYPE][last] <= timestep.NEXT]
        self._timesteps.keep(living)
        slots, (acted,) = self._timesteps[_SLOT], (action_at[living] != _NONE).nonzero()
        self._newest[slots] = np.arange(len(living))
        self._actions.keep(action_at[living[acted]])
        if len(acted):
            self._actions[_ROW][:] = acted
        if self._pixels is not None:  # The rollout keeps the old array.
            self._pixels = self._pixels.take(self._timesteps[STORE_ROW], axis=0)
            self._timesteps[STORE_ROW][:], self._pixel_rows = np.arange(len(living)), len(living)
        if self._state_in:
            self._steps[:] = 0
            self._steps[slots[acted]] = 1
            self._sequence_starts = [(acted, *(part[slots[acted]] for part in self._state_in))]
        return rollout

    def _in_trajectories(self) -> tuple[np.ndarray, np.ndarray]:
        """The time steps' order, oldest trajectory first, and which places there end one."""
        slots, size = self._timesteps[_SLOT], self._timesteps.size
        # NumPy sorts narrow integers by their digits, which is much faster.
        by_slot = slots.astype(np.min_scalar_type(len(self._newest))).argsort(kind="stable")
        slots, begins = slots[by_slot], self._timesteps[_STEP_TYPE][by_slot] == timestep.FIRST
        begins[0] = True
        begins[1:] |= slots[1:] != slots[:-1]
        keys = by_slot[begins]
        if self._is_group:
            keys += size * self._timesteps[MEMBER][keys]
        places = keys[begins.cumsum() - 1].argsort(kind="stable")
        return by_slot[places], np.concatenate([begins[places[1:]], begins[:1]])

    def _rollout(self, order: np.ndarray, is_last: np.ndarray, action_at: np.ndarray) -> Rollout:
        timesteps, (places,) = self._timesteps, (~is_last).nonzero()
        rows, following, not_inputs = order[places], order[1:][places], (_SLOT, _STEP_TYPE, REWARDS)
        columns = timesteps.take(rows, not_inputs) | self._actions.take(action_at[rows], [_ROW])
        columns[REWARDS] = timesteps[REWARDS][following].astype(np.float64, copy=False)
        columns[TERMINATED] = timesteps[_STEP_TYPE][following] == timestep.TERMINATED
        columns[TRUNCATED] = is_last[1:][places] & ~columns[TERMINATED]
        final_inputs = timesteps.take(following[columns[TRUNCATED]], not_inputs)
        store = {} if self._pixels is None else {PIXELS: _resized(self._pixels, self._pixel_rows)}
        if not self._state_in:
            return Rollout(columns, final_inputs, store=store)

        first_rows, *states = map(np.concatenate, zip(*self._sequence_starts, strict=True))
        sequence_at = np.full(len(order), _NONE)
        sequence_at[first_rows] = np.arange(len(first_rows))
        starts = np.flatnonzero(sequence_at[rows] != _NONE)
        seq_lens = np.diff(starts, append=len(rows))
        states = [part[sequence_at[rows[starts]]] for part in states]
        return Rollout(columns, final_inputs, seq_lens, states, store)

    def _store(self, pixels: np.ndarray, step_types: np.ndarray) -> np.ndarray:
        """Returns their rows. No value is bootstrapped from a terminal image, so it gets none."""
        is_kept, start = step_types != timestep.TERMINATED, self._pixel_rows
        stop = self._pixel_rows = start + int(np.count_nonzero(is_kept))
        if self._pixels is None:
            self._pixels = np.zeros((0, pixels.shape[1]), np.uint8)
        if stop > len(self._pixels):
            _resized(self._pixels, stop + stop // 16)
        self._pixels[start:stop] = pixels if stop - start == len(pixels) else pixels[is_kept]
        return start + is_kept.cumsum() - 1


def _resized(array: np.ndarray, rows: int) -> np.ndarray:
    """In place, so a large array's pages are remapped and not copied. It must have no views."""
    array.resize((rows, array.shape[1]), refcheck=False)
    return array
