"""Policies with no network: random ones, and the user's functions and classes."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from harness import usercode
from harness.config import Experiment
from harness.envs.layout import PolicySpaces
from harness.envs.vector.batch import EnvBatch
from harness.envs.vector.timestep import FIRST, NEXT, Actions, TimeSteps
from harness.errors import ConfigError, EnvError
from harness.spaces.masks import MASK, in_own_order

_OFFERED = ("agent", "rng", MASK)


class Script(NamedTuple):
    function: Callable[..., Any] | None
    """None acts at random. A class has an instance for each agent, new in each episode."""
    setting: str
    """What a message about it names."""
    must_obey_masks: bool = True
    """A script that ignored them might gain by an illegal move, or forfeit its games."""

    @classmethod
    def load(cls, reference: str, setting: str) -> "Script":
        if reference.lower() == "random":
            return cls(None, setting)
        function = usercode.load(reference, setting)
        if not callable(function):
            raise ConfigError(f"{setting}: {reference} is not a function or a class.")
        if inspect.isclass(function) and not _method_name(function):
            raise ConfigError(f"{setting}: the class {reference} needs __call__() or act().")
        return cls(function, setting)

    @classmethod
    def fixed(cls, experiment: Experiment, policy: str) -> "Script":
        script = cls.load(experiment.blocks[policy].fixed or "", f"policies.{policy}.fixed")
        return script._replace(must_obey_masks=not experiment.env.is_lenient)


def _method_name(kind: type) -> str | None:
    return next((name for name in ("__call__", "act") if name in dir(kind)), None)


def _asked_for(function: Callable[..., Any]) -> list[str]:
    """Which of the things that a script may be given it has parameters for."""
    return [name for name in inspect.signature(function).parameters if name in _OFFERED]


class ScriptedPolicy:
    def __init__(
        self, name: str, script: Script, layout: PolicySpaces, env_batch: EnvBatch
    ) -> None:
        self._name, self._actions, self._env_batch = name, layout.actions, env_batch
        self._function, self._setting, self._must_obey_masks = script
        self._players: dict[int, tuple[Callable[..., Any], list[str]]] = {}
        """For each slot, what to call and with which keywords."""
        self._shared = None
        if self._function and not inspect.isclass(self._function):
            self._shared = self._function, _asked_for(self._function)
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
        actions, masks = [], None if allowed is None else in_own_order(allowed, self._actions)
        for row, slot in enumerate(due.slots.tolist()):
            agent, observation = self._env_batch.agent_in_slot(self._name, slot)
            offered = {"agent": agent, "rng": rng, MASK: None if masks is None else masks[row]}
            if not self._shared and due.step_types[row] == FIRST:
                self._players[slot] = self._new_player(offered)
            choose, keywords = self._shared or self._players[slot]
            action = choose(observation, **{name: offered[name] for name in keywords})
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

    def _new_player(self, offered: dict[str, Any]) -> tuple[Callable[..., Any], list[str]]:
        kind: Any = self._function
        instance = kind(**{name: offered[name] for name in _asked_for(kind)})
        if callable(reset := getattr(instance, "reset", None)):
            reset()
        choose = getattr(instance, _method_name(kind) or "")
        return choose, _asked_for(choose)
