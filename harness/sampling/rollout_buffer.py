"""One policy's experience while it is being collected."""

import numpy as np

from harness.config import PolicySettings
from harness.envs.vector.timestep import FIRST, NEXT, TERMINATED, Actions, TimeSteps, grown
from harness.sampling import rollout as c
from harness.sampling.actor import Actor, ActorOutput

_LIFE, _IS_OPEN = "life", "is_open"
_NONE = -1


class RolloutBuffer:
    """Writes a row when an agent acts, and completes it when that agent's next arrival comes.

    Rows go into buffers in the order that they happen, and are sorted into trajectories at a cut.
    """

    def __init__(
        self, actor: Actor, settings: PolicySettings, *, explore: bool, record: bool = True
    ) -> None:
        """Without `record` it only acts, and keeps each agent's state."""
        self._record = record
        self._actor, self._settings, self._explore = actor, settings, explore
        self._waiting: TimeSteps | None = None
        self._rows: dict[str, np.ndarray] = {}
        self._used = self._lives_begun = 0

        # By slot.
        self._open_row = np.zeros(0, np.int64)
        self._life = np.zeros(0, np.int64)
        self._rows_of_life = np.zeros(0, np.int64)
        self._state = [np.zeros((0, *part.shape), part.dtype) for part in actor.initial_state]
        self._state_before = [part.copy() for part in self._state]

        # The rows that begin a sequence, and the state that went into them.
        self._starts: list[tuple[np.ndarray, ...]] = []

    @classmethod
    def of(
        cls, actor: Actor, settings: PolicySettings, *, explore: bool, record: bool
    ) -> "RolloutBuffer":
        """A frozen opponent always samples, so that an evaluation meets the one of training."""
        return cls(actor, settings, explore=explore or not settings.trainable, record=record)

    def receive(self, timesteps: TimeSteps) -> None:
        self._waiting = (
            timesteps if self._waiting is None else TimeSteps.join([self._waiting, timesteps])
        )
        slots = int(timesteps.slots.max()) + 1
        if slots > len(self._life):
            self._open_row = grown(self._open_row, slots, _NONE)
            self._life = grown(self._life, slots)
            self._rows_of_life = grown(self._rows_of_life, slots)
            self._state = [grown(part, slots) for part in self._state]
            self._state_before = [grown(part, slots) for part in self._state_before]

    def advance(self, stepping: np.ndarray) -> Actions | None:
        """One forward pass: it values every arrival, and acts where the environment will step."""
        timesteps = self._waiting
        if timesteps is None:
            return None
        state = [part[timesteps.slots] for part in self._state]
        for part, initial in zip(state, self._actor.initial_state, strict=True):
            part[timesteps.step_types == FIRST] = initial
        output = self._actor.act(timesteps.observations, state, self._explore, timesteps.extras)
        self._complete(timesteps, output.values)

        alive = timesteps.step_types <= NEXT
        acting = alive & stepping[timesteps.envs]
        self._waiting = None
        if not acting.all():
            if (held := alive & ~acting).any():
                self._waiting = timesteps.take(held)
            if not acting.any():
                return None
            timesteps, state = timesteps.take(acting), [part[acting] for part in state]
            output = output.take(acting)
        if self._record:
            self._write(timesteps, output, state)
        for part, after in zip(self._state, output.state, strict=True):
            part[timesteps.slots] = after
        return Actions(timesteps.slots, output.actions)

    def cut(self, envs: int) -> c.Columns | None:
        """Hand over the complete rows. A row still waiting for its reward goes to the next cut."""
        self.advance(np.zeros(envs, bool))
        if not self._used:
            return None
        complete = np.flatnonzero(~self._rows[_IS_OPEN][: self._used])
        order = complete[np.argsort(self._rows[_LIFE][complete], kind="stable")]
        columns = self._gather(order) if len(order) else None

        slots = np.flatnonzero(self._open_row != _NONE)
        for buffer in self._rows.values():
            buffer[: len(slots)] = buffer[self._open_row[slots]]
        self._used = len(slots)
        self._open_row[slots] = np.arange(len(slots))
        self._rows_of_life[:] = self._open_row != _NONE
        self._starts = [(self._open_row[slots], *(part[slots] for part in self._state_before))]
        return columns

    def _complete(self, timesteps: TimeSteps, values: np.ndarray) -> None:
        rows = self._open_row[timesteps.slots]
        answers = (rows != _NONE) & (timesteps.step_types != FIRST)
        rows = rows[answers]
        if len(rows):
            terminated = timesteps.step_types[answers] == TERMINATED
            self._rows[c.REWARDS][rows] = timesteps.rewards[answers]
            self._rows[c.TERMINATED][rows] = terminated
            self._rows[c.NEXT_VALUES][rows] = np.where(terminated, 0, values[answers])
            self._rows[_IS_OPEN][rows] = False
            self._open_row[timesteps.slots] = _NONE

    def _write(self, timesteps: TimeSteps, output: ActorOutput, state: list[np.ndarray]) -> None:
        slots = timesteps.slots
        if len(born := slots[timesteps.step_types == FIRST]):
            self._life[born] = self._lives_begun + np.arange(len(born))
            self._lives_begun += len(born)
            self._rows_of_life[born] = 0
        known = {
            c.OBS: timesteps.observations,
            c.ACTIONS: output.actions,
            c.LOGP: output.logp,
            c.LOGITS: output.logits,
            c.VALUES: output.values,
            _LIFE: self._life[slots],
            **timesteps.extras,
        }
        start, self._used = self._used, self._used + len(slots)
        self._make_room(known)
        for key, values in known.items():
            self._rows[key][start : self._used] = values
        self._rows[_IS_OPEN][start : self._used] = True
        self._open_row[slots] = rows = np.arange(start, self._used)
        if state:
            begins = self._rows_of_life[slots] % self._settings.model.max_seq_len == 0
            self._rows_of_life[slots] += 1
            if begins.any():
                self._starts.append((rows[begins], *(part[begins] for part in state)))
            for part, before in zip(self._state_before, state, strict=True):
                part[slots] = before

    def _make_room(self, known: dict[str, np.ndarray]) -> None:
        if not self._rows:
            self._rows = {key: values[:0].copy() for key, values in known.items()}
            self._rows |= {key: np.zeros(0, np.float32) for key in (c.REWARDS, c.NEXT_VALUES)}
            self._rows |= {key: np.zeros(0, bool) for key in (c.TERMINATED, _IS_OPEN)}
        if self._used > len(self._rows[_LIFE]):
            self._rows = {key: grown(buffer, self._used) for key, buffer in self._rows.items()}

    def _gather(self, order: np.ndarray) -> c.Columns:
        rows = {key: buffer.take(order, axis=0) for key, buffer in self._rows.items()}
        lives, _ = rows.pop(_LIFE), rows.pop(_IS_OPEN)
        rows[c.ENDS] = np.append(lives[1:] != lives[:-1], True)
        training = self._settings.training
        c.add_advantages(rows, training.gamma, training.lambda_)
        if not self._state:
            return c.Columns(rows)
        first_rows, *states = map(np.concatenate, zip(*self._starts, strict=True))
        sequence_at = np.full(self._used, _NONE)
        sequence_at[first_rows] = np.arange(len(first_rows))
        starts = np.flatnonzero(sequence_at[order] != _NONE)
        lengths = np.diff(starts, append=len(order)).astype(np.int32)
        return c.Columns(rows, lengths, [part[sequence_at[order[starts]]] for part in states])
