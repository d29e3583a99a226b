"""What random play shows of a policy's inputs: fields that look like masks, and wide bounds."""

import re
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import spaces

from harness.config import Experiment
from harness.envs.adapters import ALL
from harness.envs.layout import EnvLayout, PolicySpaces
from harness.envs.vector.timestep import NEXT, EnvBatch, TimeSteps
from harness.spaces.encoders import WIDE_BOUNDS, Encoding
from harness.spaces.structure import Space, leaf_spaces, leaf_values

MAX_BOUNDS_OVER_RANGE = 500
"""How many times wider than the values that were seen a number's bounds may be."""
_MASK_LIKE = re.compile(r"mask|avail|legal|valid|allowed|feasible", re.IGNORECASE)
_OF_ACTIONS, _INVERTED = (
    re.compile("action|move", re.I),
    re.compile("invalid|illegal|unavail", re.I),
)
_AGENTS_A_STEP = 8


class SeenInputs:
    """What random play has shown of one policy's observations and infos."""

    def __init__(self, name: str, policy: PolicySpaces) -> None:
        self._name, self._space = name, policy.env_observations.space
        self._encoding = policy.env_observations.encoding
        self._options = sum(policy.actions.discrete_sizes)
        self.ranges: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        """The lowest and highest values of each field."""
        self.likely_masks = {
            path: not _INVERTED.search(path)
            for path, space in leaf_spaces(self._space)
            if self._is_like_a_mask(path, space.shape) and "[]" not in path
        }
        """By its key, whether each has flags for the allowed options."""

    def add(self, timesteps: TimeSteps, env_batch: EnvBatch) -> None:
        infos = env_batch.last_infos(0)
        for slot in timesteps.slots[timesteps.step_types <= NEXT][:_AGENTS_A_STEP].tolist():
            agent, observation = env_batch.agent_in_slot(self._name, slot)
            for path, value in leaf_values(self._space, observation):
                flat = np.array(value, np.float64).ravel()
                low, high = self.ranges.get(path, (flat, flat))
                if path in self.likely_masks and not _are_flags(flat):
                    del self.likely_masks[path]
                    self.likely_masks |= {path: False} if _is_additive(flat) else {}
                self.ranges[path] = np.minimum(low, flat), np.maximum(high, flat)
            self._look_for_masks(infos.get(agent), "", 1)
        self._look_for_masks(infos.get(ALL), "", len(timesteps.slots))

    def has_constant_within_wide_bounds(self) -> bool:
        for path, space in leaf_spaces(self._space):
            if isinstance(space, spaces.Box) and path in self.ranges:
                is_wide = _scaled_widths(space, self._encoding) >= MAX_BOUNDS_OVER_RANGE
                if (is_wide & np.equal(*self.ranges[path])).any():
                    return True
        return False

    def _look_for_masks(self, info: Any, prefix: str, agents: int) -> None:
        for key, value in info.items() if isinstance(info, Mapping) else ():
            if isinstance(value, Mapping) and prefix.count(".") < 3:
                self._look_for_masks(value, f"{prefix}{key}.", agents)
            elif isinstance(value, np.ndarray | list | tuple) and _MASK_LIKE.search(str(key)):
                flat = np.array(list(_numbers_in(value)))
                fits = flat.size and flat.size in (self._options, self._options * agents)
                if fits and _are_flags(flat):
                    self.likely_masks.setdefault(f"{prefix}{key}", not _INVERTED.search(str(key)))
                elif (fits and _is_additive(flat)) or self._are_indices(str(key), flat):
                    self.likely_masks[f"{prefix}{key}"] = False

    def _are_indices(self, key: str, flat: np.ndarray) -> bool:
        is_named_so = _OF_ACTIONS.search(key) and not _INVERTED.search(key)
        return bool(is_named_so and flat.size and np.isin(flat, range(self._options)).all())

    def _is_like_a_mask(self, path: str, shape: Any) -> bool:
        return bool(shape and _MASK_LIKE.search(path) and np.prod(shape) == self._options)


def _numbers_in(value: Any) -> Iterator[float]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, np.ndarray):
        value = value.ravel().tolist()
    if isinstance(value, list | tuple):
        for part in value:
            yield from _numbers_in(part)
    elif isinstance(value, Real | np.bool_):
        yield float(value)


def _are_flags(values: Any) -> bool:
    return bool(np.isin(values, (0, 1)).all())


def _is_additive(values: Any) -> bool:
    """Whether they could be added to logits, as 0 and minus infinity are."""
    array = np.asarray(values)
    return array.dtype.kind == "f" and bool(((array == 0) | (array <= -1e4)).all())


def has_flags(space: Space, mask_key: str) -> bool:
    """Whether a Box holds flags, of which a custom model may take the logarithm."""
    return any(
        isinstance(box, spaces.Box)
        and (box.low == 0).all()
        and (box.high == 1).all()
        and (box.low.dtype.kind in "biu" or _MASK_LIKE.search(path) or path.startswith(mask_key))
        for path, box in leaf_spaces(space)
    )


def wide_bounds(
    experiment: Experiment, layout: EnvLayout, name: str, seen: SeenInputs
) -> Iterator[str]:
    codec, normalize = layout.policies[name].env_observations, experiment.env.normalize
    for path, space in leaf_spaces(codec.space):
        if not (isinstance(space, spaces.Box) and path in seen.ranges):
            continue
        (lowest, highest), width = seen.ranges[path], _scaled_widths(space, codec.encoding)
        low, high = space.low.ravel(), space.high.ravel()
        is_lost = (highest > lowest) & (width > MAX_BOUNDS_OVER_RANGE * (highest - lowest))
        # Standardising undoes the scaling, unless that has rounded the differences away.
        if len(lost := np.flatnonzero(is_lost & (width > WIDE_BOUNDS * normalize))):
            at = lost[0]
            fix = "Train from new weights" if normalize else "Write env.normalize: true"
            yield (
                f"Policy {name}: observation{'.' * bool(path)}{path}{f'[{at}]' * (len(low) > 1)} "
                f"has the bounds {low[at]:g} and {high[at]:g}, but in the first steps it lay "
                f"between {lowest[at]:g} and {highest[at]:g}. Scaled by such wide bounds, it "
                f"barely varies. {fix}, or narrow the bounds."
            )
            return


def _scaled_widths(space: spaces.Box, encoding: Encoding) -> np.ndarray:
    """For each number, how far apart the bounds that scale it are, or 0."""
    low, high = (np.where(encoding.scales(space), b.ravel(), 0.0) for b in (space.low, space.high))
    return high.astype(np.float64) - low
