"""Warns of observations that barely vary: within wide bounds, or as images that are never drawn."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from harness.envs.adapters import Agent
from harness.envs.layout import PolicySpaces
from harness.spaces.encoders import WIDE_BOUNDS
from harness.spaces.structure import leaf_spaces

MAX_BOUNDS_OVER_RANGE = 500
"""How many times wider than the values that were seen a number's bounds may be."""
_STILL_STEPS = 20


class SeenRanges:
    """The lowest and highest values that random play has shown of one policy's observations."""

    def __init__(self, policy: PolicySpaces) -> None:
        codec, self._ranges = policy.env_observations, dict[str, tuple[np.ndarray, np.ndarray]]()
        self._boxes = {p: box for p, box in leaf_spaces(codec.space) if isinstance(box, spaces.Box)}
        self._has_images, self._last = bool(codec.images), dict[tuple[Agent, str], np.ndarray]()
        self._still_steps, self._has_changed = Counter[tuple[Agent, str]](), False
        self._widths = {}
        """For each number, how far apart the bounds that scale it are, or 0."""
        for path, box in self._boxes.items():
            is_scaled = codec.encoding.scales(box)
            low, high = (np.where(is_scaled, each.ravel(), 0.0) for each in (box.low, box.high))
            self._widths[path] = high.astype(np.float64) - low

    def add(self, agent: Agent, path: str, values: np.ndarray) -> None:
        if self._has_images and not self._has_changed:
            self._has_changed = not np.array_equal(self._last.get((agent, path), values), values)
            self._last[agent, path] = values
            self._still_steps[agent, path] += 1
        if path in self._boxes:
            low, high = self._ranges.get(path, (values, values))
            self._ranges[path] = np.minimum(low, values), np.maximum(high, values)

    def has_constant_within_wide_bounds(self) -> bool:
        return any(
            ((self._widths[path] >= MAX_BOUNDS_OVER_RANGE) & (low == high)).any()
            for path, (low, high) in self._ranges.items()
        )

    def warnings(self, name: str, *, normalize: bool) -> Iterator[str]:
        steps = max(self._still_steps.values(), default=0)
        if steps >= _STILL_STEPS and not self._has_changed:
            yield (
                f"Policy {name}: no pixel of its observations changed in {steps} steps of random "
                "play. If the environment draws only when it renders, write "
                "env.args.render_mode: rgb_array."
            )
        for path, (lowest, highest) in self._ranges.items():
            box, width = self._boxes[path], self._widths[path]
            is_lost = (highest > lowest) & (width > MAX_BOUNDS_OVER_RANGE * (highest - lowest))
            # Standardising undoes the scaling, unless that has rounded the differences away.
            for at in np.flatnonzero(is_lost & (width > (WIDE_BOUNDS if normalize else 0))):
                field = f"observation.{path}".rstrip(".") + (f"[{at}]" if len(width) > 1 else "")
                fix = "Train from new weights" if normalize else "Write env.normalize: true"
                yield (
                    f"Policy {name}: {field} has the bounds {box.low.flat[at]:g} and "
                    f"{box.high.flat[at]:g}, but in the first steps it lay between {lowest[at]:g} "
                    f"and {highest[at]:g}. Scaled by such wide bounds, it barely varies. {fix}, or "
                    "narrow the bounds."
                )
                return
