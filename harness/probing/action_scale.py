"""`env.action_scale: auto`: finds out how large the actions of a Box with huge bounds are.

`Box(0, 1e12)` may be a bit rate, or someone's way to write "no limit". So the same episode is
played with actions of several sizes, to see which ones the environment responds to.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from harness.envs.layout import EnvLayout, PolicySpaces
from harness.envs.vector.timestep import FIRST
from harness.probing.random_play import OBSERVATIONS, REWARDS, Player, Trace, differences
from harness.spaces.actions import NO_LIMIT, ActionScale, spans_all_sizes
from harness.spaces.canonical import UNBOUNDED
from harness.spaces.structure import leaf_spaces

STEPS, MAX_STEPS, SECONDS = 30, 1000, 0.5
"""Play goes on beyond STEPS only if those have had no reward."""
_LARGE = 1e6
_NOTICEABLE = 1e-6
"""As a share of a number's size."""


def settle(player: Player) -> None:
    """Set the scale of each policy that needs one, or add a refusal."""
    experiment, layout = player.experiment, player.layout
    if experiment.env.action_scale != "auto" or experiment.env.is_lenient:
        return
    sizes = {
        name: [size for _, size in _ranges(each)] for name, each in layout.all_policies.items()
    }
    doubtful = [name for name in sizes if min(sizes[name], default=NO_LIMIT) < NO_LIMIT]
    unbounded = [name for name in layout.policies if max(sizes[name], default=0) >= NO_LIMIT]
    if not (names := doubtful or unbounded):
        return
    test = _Test(player, names)
    text = f"Policy {names[0]} acts in {layout.all_policies[names[0]].actions.space}"
    if not doubtful:
        if test.ignores_small_actions():
            layout.refusals.append(
                f"{text}, and actions near 1 are too small to have any effect. Give the space "
                "bounds, or write the size of a typical action, such as env.action_scale: 1e9."
            )
        return
    is_round = any(_is_round(size) for name in names for size in sizes[name])
    if (scale := test.likely_scale() or (None if is_round else "bounds")) is None:
        layout.refusals.append(
            f"{text}, and random play does not show whether such bounds are real. If they are, "
            "write env.action_scale: bounds. If they mean no limit, write the size of a typical "
            "action, such as env.action_scale: 1."
        )
    _scale(layout, names, scale or 1.0)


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


class _Test:
    def __init__(self, player: Player, names: list[str]) -> None:
        self._player, self._layout = replace(player), player.layout.without_critics()
        self._names, self._steps = names, STEPS
        self._unit = self._trace(1.0, SECONDS)
        if len(self._unit) == STEPS and not _rewards(self._unit).any():
            self._steps = MAX_STEPS
            self._unit = self._trace(1.0, SECONDS)
        self._steps = len(self._unit)
        nearest = (n for name in names for n, _ in _ranges(self._layout.all_policies[name]))
        self._double = self._trace(2 * max(1.0, *nearest))
        self._effects = _changed(self._unit, self._double)
        """What differs between small actions and those of twice the size."""

    def likely_scale(self) -> ActionScale:
        if REWARDS in _changed(self._unit, self._trace(1.0)):
            return None
        is_paid = REWARDS in self._effects
        if (full := self._huge_trace("bounds")) is None:
            return 1.0 if self._effects else None
        if self._dwarfs_small_actions(full):
            return "bounds"
        is_better = _rewards(full).sum() > _rewards(self._unit).sum()
        if is_paid and not is_better:
            return 1.0
        large = self._huge_trace(_LARGE)
        if self._effects and large and not _changed(large, full):
            return 1.0  # The environment clips its actions.
        responds = not is_paid and REWARDS in _changed(self._unit, full)
        return "bounds" if responds and (is_better or not self._effects) else None

    def ignores_small_actions(self) -> bool:
        """Huge actions may break an environment, so they are tried only if there is a doubt."""
        if self._effects and not 0 < np.abs(_rewards(self._unit)).max(initial=0) < _NOTICEABLE:
            return False
        if (huge := self._huge_trace(UNBOUNDED)) is None:
            return False
        if self._effects:
            return self._dwarfs_small_actions(huge)
        return bool(_changed(self._unit, huge))

    def _dwarfs_small_actions(self, huge: Trace) -> bool:
        """Whether a huge action gains so much that all the rewards of small ones are alike."""
        small, best = _rewards(self._unit + self._double), _rewards(huge).max(initial=-np.inf)
        return bool(small.any() and np.ptp(small) < _NOTICEABLE * (best - small.max()))

    def _huge_trace(self, scale: ActionScale) -> Trace | None:
        """None if the environment breaks."""
        try:
            with np.errstate(all="ignore"):
                return self._trace(scale)
        except Exception:
            return None

    def _trace(self, scale: ActionScale, seconds: float = np.inf) -> Trace:
        policies, fixed = dict(self._layout.policies), dict(self._layout.fixed)
        self._player.layout = replace(self._layout, policies=policies, fixed=fixed)
        _scale(self._player.layout, self._names, scale)
        return self._player.trace(0, self._steps, seconds)


def _scale(layout: EnvLayout, names: list[str], scale: ActionScale) -> None:
    for name in names:
        policy = layout.all_policies[name].with_actions_encoded(scale=scale)
        layout.change(name, actions=policy.actions, agent_actions=policy.agent_actions)


def _rewards(trace: Trace) -> np.ndarray:
    timesteps = (each for polled in trace for each in polled.values())
    return np.concatenate([[], *(each.rewards[each.step_types != FIRST] for each in timesteps)])


def _changed(first: Trace, second: Trace) -> set[str]:
    aspects = {each.aspect for each in differences(first, second, _NOTICEABLE)}
    return aspects & {REWARDS, OBSERVATIONS}
