"""Policies with no network: random ones, and the user's functions."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from harness import usercode
from harness.envs.spec import PolicySpaces
from harness.envs.vector.timestep import NEXT, Actions, EnvBatch, TimeSteps
from harness.errors import ConfigError, EnvError
from harness.spaces.masks import MASK


class Script(NamedTuple):
    function: Callable[..., Any] | None
    """None acts at random."""
    setting: str
    """What a message about it names."""
    must_obey_masks: bool = True
    """Its forfeits would count as the other side's wins."""

    @classmethod
    def load(cls, reference: str, setting: str) -> "Script":
        function = None if reference == "random" else usercode.load(reference, setting)
        if reference != "random" and not callable(function):
            raise ConfigError(f"{setting}: {reference} is not a function.")
        return cls(function, setting)


class ScriptedPolicy:
    def __init__(
        self, name: str, script: Script, layout: PolicySpaces, env_batch: EnvBatch
    ) -> None:
        self._name, self._actions, self._env_batch = name, layout.actions, env_batch
        self._function, self._setting, self._must_obey_masks = script
        self._parameters = set(
            inspect.signature(self._function).parameters if self._function else ()
        )
        self._waiting: list[TimeSteps] = []

    def receive(self, timesteps: TimeSteps) -> None:
        self._waiting.append(timesteps.take(timesteps.step_types <= NEXT))

    def act(self, envs: Sequence[int], rng: np.random.Generator) -> Actions | None:
        """Actions for this policy's agents that are waiting in those environments, if any."""
        if not self._waiting:
            return None
        waiting = TimeSteps.join(self._waiting)
        is_due = np.isin(waiting.envs, envs)
        self._waiting, due = [waiting.take(~is_due)], waiting.take(is_due)
        if not len(due.slots):
            return None
        allowed = due.extras.get(MASK)
        if self._function is None:
            return Actions(due.slots, self._actions.random(len(due.slots), rng, allowed))
        actions = []
        for row, slot in enumerate(due.slots.tolist()):
            agent, observation = self._env_batch.agent_in_slot(self._name, slot)
            offered = {"agent": agent, "rng": rng, MASK: None if allowed is None else allowed[row]}
            action = self._function(
                observation, **{k: offered[k] for k in self._parameters & {*offered}}
            )
            codec = self._env_batch.action_codec(self._name, slot)
            try:
                actions.append(codec.encode(action))
            except (ValueError, TypeError, LookupError):
                raise EnvError(
                    f"{self._setting} gave {action!r:.60} for agent {agent}, which is not in "
                    f"{codec.space}."
                ) from None
            if self._must_obey_masks and allowed is not None:
                picks = actions[-1][: len(codec.offsets)].astype(np.int64)
                if not allowed[row, codec.offsets + picks].all():
                    raise EnvError(
                        f"{self._setting} gave {action!r:.60} for agent {agent}, which its "
                        "action_mask forbids. A parameter called action_mask is given the mask."
                    )
        return Actions(due.slots, np.array(actions))
