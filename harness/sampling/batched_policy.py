"""One policy acting for all its agents, in all environments, with one forward pass a step."""

import numpy as np

from harness.envs.vector.timestep import FIRST, NEXT, Actions, TimeSteps, with_capacity
from harness.models.actor import Actor
from harness.sampling.rollout_buffer import RolloutBuffer


class BatchedPolicy:
    """Keeps each agent's recurrent state, and records to a rollout buffer if it is given one."""

    def __init__(self, actor: Actor, *, explore: bool, buffer: RolloutBuffer | None = None) -> None:
        self.buffer = buffer
        self._actor, self._explore = actor, explore
        self._pending: TimeSteps | None = None
        self._state = [np.zeros((0, *part.shape), part.dtype) for part in actor.initial_state]

    def observe(self, timesteps: TimeSteps) -> None:
        earlier = [] if self._pending is None else [self._pending]
        self._pending = TimeSteps.join([*earlier, timesteps])
        self._state = [with_capacity(part, int(timesteps.slots.max()) + 1) for part in self._state]
        if self.buffer:
            self.buffer.add_timesteps(timesteps)

    def act(self, is_stepping: np.ndarray) -> Actions | None:
        """Act in the environments that are about to step. The others' observations stay pending."""
        timesteps, self._pending = self._pending, None
        if timesteps is None:
            return None
        slots = timesteps.slots
        state = [part[slots] for part in self._state]
        for part, initial in zip(state, self._actor.initial_state, strict=True):
            part[timesteps.step_types == FIRST] = initial
        output = self._actor.act(timesteps.observations, state, self._explore, timesteps.extras)

        alive = timesteps.step_types <= NEXT
        acting = alive & is_stepping[timesteps.envs]
        if not acting.all():
            if (waiting := alive & ~acting).any():
                self._pending = timesteps.take(waiting)
            if not acting.any():
                return None
            slots, output = slots[acting], output.take(acting)
            state = [part[acting] for part in state]
        if self.buffer:
            self.buffer.add_actions(slots, output, state)
        for part, after in zip(self._state, output.state, strict=True):
            part[slots] = after
        return Actions(slots, output.actions)
