"""`env.action_scale: auto`: finds out how large the actions of a Box with huge bounds are.

`Box(0, 1e12)` may be a bit rate, or someone's way to write "no limit". So the same episode is
played with actions of several sizes, to see which ones the environment responds to.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from harness.config import Experiment
from harness.envs.adapters import EnvAdapter
from harness.envs.layout import EnvLayout, PolicySpaces
from harness.envs.vector.timestep import FIRST
from harness.probing.random_play import RandomPlay
from harness.probing.shared_state import ReachableState
from harness.probing.traces import fixed_chance
from harness.spaces.actions import NO_LIMIT, ActionScale, spans_all_sizes
from harness.spaces.canonical import UNBOUNDED
from harness.spaces.structure import leaf_spaces

STEPS, MAX_STEPS, SECONDS = 30, 1000, 0.5
"""Play goes on beyond the first for as long as there has been no reward."""
_LARGE = 1e6
_NOTICEABLE = 1e-6
"""As a share of a number's size."""


class _Trace(NamedTuple):
    rewards: np.ndarray
    observations: np.ndarray


def settle(experiment: Experiment, layout: EnvLayout, adapter: EnvAdapter) -> None:
    """Set the scale of each policy that needs one, or add a refusal."""
    if experiment.env.action_scale != "auto" or experiment.env.is_lenient:
        return
    sizes = {
        name: [size for _, size in _ranges(each)] for name, each in layout.all_policies.items()
    }
    doubtful = [name for name in sizes if min(sizes[name], default=NO_LIMIT) < NO_LIMIT]
    unbounded = [name for name in layout.policies if max(sizes[name], default=0) >= NO_LIMIT]
    if not (names := doubtful or unbounded):
        return
    player = _Player(experiment, layout, adapter, names)
    text = f"Policy {names[0]} acts in {layout.all_policies[names[0]].actions.space}"
    if not doubtful:
        if player.ignores_small_actions():
            layout.refusals.append(
                f"{text}, and actions near 1 are too small to have any effect. Give the space "
                "bounds, or write the size of a typical action, such as env.action_scale: 1e9."
            )
        return
    is_round = any(_is_round(size) for name in names for size in sizes[name])
    if (scale := player.likely_scale() or (None if is_round else "bounds")) is None:
        layout.refusals.append(
            f"{text}, and random play does not show whether such bounds are real. If they are, "
            "write env.action_scale: bounds. If they mean no limit, write the size of a typical "
            "action, such as env.action_scale: 1."
        )
    for name in names:
        policy = layout.all_policies[name].with_actions_encoded(scale=scale or 1.0)
        layout.change(name, actions=policy.actions, agent_actions=policy.agent_actions)


def _ranges(policy: PolicySpaces) -> Iterator[tuple[float, float]]:
    """The least and the greatest size of each number that may be of very unlike sizes."""
    for codec in (policy.actions, *policy.agent_actions.values()):
        for _, box in leaf_spaces(codec.space):
            if isinstance(box, spaces.Box):
                low, high = (bound[spans_all_sizes(box)].tolist() for bound in (box.low, box.high))
                yield from {(max(a, -b, 0), max(-a, b)) for a, b in zip(low, high, strict=True)}


def _is_round(size: float) -> bool:
    """Whether it is a power of 10 or of 2, as "no limit" mostly is."""
    powers = (np.log10(size), np.log2(size)) if size < NO_LIMIT else ()
    return any(abs(power - round(power)) < 1e-6 for power in powers)


class _Player:
    def __init__(
        self, experiment: Experiment, layout: EnvLayout, adapter: EnvAdapter, names: list[str]
    ) -> None:
        self._experiment, self._layout = experiment, layout.without_critics()
        self._adapter, self._names, self._steps = adapter, names, 0
        self._generators = ReachableState(adapter.env).generators
        nearest = (n for name in names for n, _ in _ranges(layout.all_policies[name]))
        self._unit, self._double = self._trace(1.0), self._trace(2 * max(1.0, *nearest))

    def likely_scale(self) -> ActionScale:
        unit = self._unit
        if _differ(unit.rewards, self._trace(1.0).rewards):
            return None
        is_paid = _differ(unit.rewards, self._double.rewards)
        is_seen = _differ(unit.observations, self._double.observations)
        if (full := self._huge_trace("bounds")) is None:
            return 1.0 if is_paid or is_seen else None
        if self._dwarfs_small_actions(full):
            return "bounds"
        is_better = full.rewards.sum() > unit.rewards.sum()
        if is_paid and not is_better:
            return 1.0
        large = self._huge_trace(_LARGE)
        if (is_paid or is_seen) and large and not any(map(_differ, large, full)):
            return 1.0  # The environment clips its actions.
        responds = not is_paid and _differ(unit.rewards, full.rewards)
        return "bounds" if responds and (is_better or not is_seen) else None

    def ignores_small_actions(self) -> bool:
        """Huge actions may break an environment, so they are tried only if there is a doubt."""
        has_effect = any(map(_differ, self._unit, self._double))
        if has_effect and not 0 < np.abs(self._unit.rewards).max(initial=0) < _NOTICEABLE:
            return False
        if (huge := self._huge_trace(UNBOUNDED)) is None:
            return False
        return (
            self._dwarfs_small_actions(huge) if has_effect else any(map(_differ, self._unit, huge))
        )

    def _dwarfs_small_actions(self, huge: _Trace) -> bool:
        """Whether a huge action gains so much that all the rewards of small ones are alike."""
        small = np.concatenate([self._unit.rewards, self._double.rewards])
        if not (small.any() and len(huge.rewards)):
            return False
        return bool(np.ptp(small) < _NOTICEABLE * (huge.rewards.max() - small.max()))

    def _huge_trace(self, scale: ActionScale) -> _Trace | None:
        """None if the environment breaks."""
        try:
            with np.errstate(all="ignore"):
                return self._trace(scale)
        except Exception:
            return None

    def _trace(self, scale: ActionScale) -> _Trace:
        """The first takes the steps that time allows, and the others as many."""
        scaled = {
            field: {
                name: each.with_actions_encoded(scale=scale) if name in self._names else each
                for name, each in getattr(self._layout, field).items()
            }
            for field in ("policies", "fixed")
        }
        layout = replace(self._layout, policies=scaled["policies"], fixed=scaled["fixed"])
        polls, is_paid, deadline = [], False, time.monotonic() + SECONDS
        with fixed_chance(0, self._generators):
            play = RandomPlay(self._experiment, layout, self._adapter, 0)
            for polled in islice(play, self._steps or MAX_STEPS):
                polls.append(polled)
                is_paid = is_paid or any(each.rewards.any() for each in polled.values())
                is_late = len(polls) > 2 and time.monotonic() > deadline
                if not self._steps and (is_late or (is_paid and len(polls) >= STEPS)):
                    break
        self._steps = len(polls)
        timesteps = [each for polled in polls for each in polled.values()]
        width = max((each.observations.shape[1] for each in timesteps), default=0)
        rows = [
            np.pad(each.observations, [(0, 0), (0, width - each.observations.shape[1])])
            for each in timesteps
        ]
        rewards = np.concatenate(
            [[], *(each.rewards[each.step_types != FIRST] for each in timesteps)]
        )
        return _Trace(rewards, np.concatenate([np.zeros((0, width)), *rows]))


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape:
        return True
    sizes = np.abs(first).max(axis=0, initial=0)
    return bool((np.abs(first - second) > _NOTICEABLE * sizes).any())
