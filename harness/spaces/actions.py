"""Actions as flat rows: the index of each discrete part, then each continuous part in [-1, 1]."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from operator import getitem
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces

from harness.errors import EnvError
from harness.spaces.canonical import UNBOUNDED
from harness.spaces.structure import children, enclosing

MAX_CHOICES = 100_000
NO_LIMIT = 1e15
"""A bound of this size, such as the largest float, is never a real one."""
_Decoder = Callable[[np.ndarray, np.ndarray], Any]
ActionScale = Literal["bounds"] | float | None


@dataclass(frozen=True)
class ActionEncoding:
    """The choices in how actions and their masks are read. The field names are stored."""

    scale: ActionScale = "bounds"
    """As `env.action_scale`. With None, a Box with a bound of UNBOUNDED or more is not scaled."""
    mask_fields: Any = None
    """The options of each part, nested as the space is and in the order that a mask has them.
    Default: the order in which the environment declared them."""
    masks_are_flags: bool = True
    """If not, any number but 0 allows an option."""


class ActionPart(NamedTuple):
    """Where a space that holds no other lies in a flat action."""

    path: tuple[Any, ...]
    shape: tuple[int, ...]
    is_discrete: bool
    columns: slice


class ActionCodec:
    def __init__(
        self, space: spaces.Space[Any], within: Any = None, encoding: ActionEncoding | None = None
    ) -> None:
        """`within` is the same space with other bounds, which actions must also keep to."""
        self.space, self.encoding = space, encoding or ActionEncoding()
        self.within: Any = space if within is None else within
        self.discrete_sizes: list[int] = []
        self.continuous_size = 0
        self._leaves: list[tuple[tuple[Any, ...], Any, Any, Any]] = []
        """For each leaf space: its path, the space, its offset and, if continuous, its scale."""
        self._decode = self._compile(space, ())
        self.width = len(self.discrete_sizes) + self.continuous_size
        """The length of a flat action."""
        self.logits = sum(self.discrete_sizes) + 2 * self.continuous_size
        """The number of network outputs. A continuous part has a mean and a log std."""
        self.features = sum(self.discrete_sizes) + self.continuous_size
        """The length of an action as a network input; see `as_features`."""
        self.dtype = np.float32 if self.continuous_size else np.int64
        self.offsets = np.cumsum([0, *self.discrete_sizes])[:-1]
        """The index of each discrete part's first logit."""
        if self.encoding.mask_fields is None:
            self.encoding = replace(self.encoding, mask_fields=mask_fields(space))

    def __reduce__(self) -> tuple[Any, ...]:
        return ActionCodec, (self.space, self.within, self.encoding)

    def for_bounds(self, space: spaces.Space[Any], within: Any = None) -> "ActionCodec":
        """For the same space with other bounds."""
        return ActionCodec(space, within, self.encoding)

    def encoded(self, **choices: Any) -> "ActionCodec":
        """With other values for some fields of its ActionEncoding."""
        return ActionCodec(self.space, self.within, replace(self.encoding, **choices))

    @property
    def flat_space(self) -> spaces.Space[Any]:
        """The space that RLlib is given. A mixed action is a Box, which our distribution reads."""
        if self.continuous_size:
            return spaces.Box(-1.0, 1.0, (self.width,), np.float32)
        if self.width == 1:
            return spaces.Discrete(self.discrete_sizes[0])
        return spaces.MultiDiscrete(self.discrete_sizes)

    def fits(self, other: "ActionCodec") -> bool:
        """Whether a network's outputs mean the same for both, but for the bounds of Boxes."""
        is_alike = enclosing(self.space, other.space) is not None
        return is_alike and self.discrete_sizes == other.discrete_sizes

    def parts(self) -> list[ActionPart]:
        """In the order of the space."""
        found, starts = [], {True: 0, False: len(self.discrete_sizes)}
        for path, space, _, scale in self._leaves:
            start = starts[scale is None]
            stop = starts[scale is None] = start + int(np.prod(space.shape))
            found.append(ActionPart(path, space.shape, scale is None, slice(start, stop)))
        return found

    def rllib_order(self) -> list[int]:
        """For each of our outputs, its index among RLlib's, which has each part's together."""
        edges, theirs = np.cumsum([0, *self.discrete_sizes]), list[int]()
        for part in self.parts():
            if part.is_discrete:
                theirs += range(edges[part.columns.start], edges[part.columns.stop])
            else:
                columns = np.arange(part.columns.start, part.columns.stop)
                means = columns - len(self.discrete_sizes) + edges[-1]
                theirs += [*means, *means + self.continuous_size]
        order: list[int] = np.argsort(theirs).tolist()
        return order

    def decode_stacked(self, rows: np.ndarray) -> Any:
        """Arrays nested as the space is, each with a row for each agent."""
        count = len(self.discrete_sizes)
        return self._decode(rows[:, :count], rows[:, count:])

    def decode(self, rows: np.ndarray) -> list[Any]:
        """Each row as a member of the environment's own space."""
        return unstack(self.decode_stacked(rows))

    def as_features(self, rows: np.ndarray) -> np.ndarray:
        """Actions as network inputs: discrete parts one-hot, continuous ones clipped to [-1, 1]."""
        count = len(self.discrete_sizes)
        out = np.zeros((len(rows), self.features), np.float32)
        out[np.arange(len(rows))[:, None], rows[:, :count].astype(np.int64) + self.offsets] = 1
        out[:, sum(self.discrete_sizes) :] = np.clip(rows[:, count:], -1, 1)
        return out

    def encode(self, action: Any) -> np.ndarray:
        """The row that `decode` turns into this action. Raises ValueError if there is none.

        A continuous one is in float64: through float32, a script's 3 might come back as 2.9999998.
        """
        discrete, continuous = [np.zeros(0)], []
        for path, space, offset, scale in self._leaves:
            value = np.reshape(reduce(getitem, path, action), space.shape).astype(np.float64)
            if scale is None:
                discrete.append(np.ravel(value - offset))
            elif _is_within(value, space, 1e-6 * (np.abs(offset) + scale)):
                continuous.append(np.ravel((value - offset) / np.where(scale, scale, 1)))
            else:
                raise ValueError("out of bounds")
        picks = np.concatenate(discrete)
        if not ((picks == np.floor(picks)) & (picks >= 0) & (picks < self.discrete_sizes)).all():
            raise ValueError("no such option")
        return np.concatenate([picks, *continuous]) if continuous else picks.astype(self.dtype)

    def random(
        self, count: int, rng: np.random.Generator, allowed: np.ndarray | None = None
    ) -> np.ndarray:
        """Uniformly random actions, among those that the mask `allowed` permits."""
        discrete = rng.integers(
            np.array(self.discrete_sizes, np.int64), size=(count, len(self.discrete_sizes))
        )
        if allowed is not None:
            random_scores = np.where(allowed, rng.random(allowed.shape), -1)
            for index, (start, options) in enumerate(
                zip(self.offsets, self.discrete_sizes, strict=True)
            ):
                discrete[:, index] = random_scores[:, start : start + options].argmax(axis=1)
        return np.hstack([discrete, rng.uniform(-1, 1, (count, self.continuous_size))]).astype(
            self.dtype
        )

    def _compile(self, space: spaces.Space[Any], path: tuple[Any, ...]) -> _Decoder:
        if isinstance(space, spaces.Dict):
            named = {key: self._compile(child, (*path, key)) for key, child in space.spaces.items()}
            return lambda *parts: {key: decode(*parts) for key, decode in named.items()}
        if isinstance(space, spaces.Tuple):
            ordered = [self._compile(child, (*path, i)) for i, child in enumerate(space.spaces)]
            return lambda *parts: tuple(decode(*parts) for decode in ordered)
        if isinstance(space, spaces.Discrete):
            return self._add_discrete(space, path, space.n, space.start)
        if isinstance(space, spaces.MultiDiscrete):
            return self._add_discrete(space, path, space.nvec, space.start)
        if isinstance(space, spaces.MultiBinary):
            return self._add_discrete(space, path, np.full(space.shape, 2), 0)
        if not isinstance(space, spaces.Box):
            raise EnvError(f"An action cannot be a {space}. Use Discrete, MultiDiscrete or Box.")
        if np.issubdtype(space.dtype, np.floating):
            return self._add_continuous(space, path)
        return self._add_discrete(
            space, path, space.high.astype(np.float64) - space.low + 1, space.low
        )

    def _add_discrete(
        self, space: spaces.Space[Any], path: tuple[Any, ...], counts: Any, first: Any
    ) -> _Decoder:
        if np.sum(counts) > MAX_CHOICES:
            raise EnvError(f"The action {space} has over {MAX_CHOICES:,} choices. Use a float Box.")
        self._leaves.append((path, space, first, None))
        start = len(self.discrete_sizes)
        self.discrete_sizes += [int(count) for count in np.ravel(counts)]
        span, shape = slice(start, len(self.discrete_sizes)), (-1, *(space.shape or ()))
        is_shifted = np.any(first)

        def decode(discrete: np.ndarray, _: np.ndarray) -> np.ndarray:
            picks = discrete[:, span].reshape(shape)
            return (picks + first if is_shifted else picks).astype(space.dtype, "C")

        return decode

    def _add_continuous(self, space: spaces.Box, path: tuple[Any, ...]) -> _Decoder:
        start = self.continuous_size
        self.continuous_size += space.low.size
        span = slice(start, self.continuous_size)
        centre, radius = box_scale(space, self.encoding.scale)
        self._leaves.append((path, space, centre, radius))
        limit = reduce(getitem, path, self.within)
        low, high = (np.clip(each, limit.low, limit.high) for each in (space.low, space.high))
        grain = np.ldexp(1.0, np.frexp(np.abs(centre) + radius)[1] - 49)

        def decode(_: np.ndarray, continuous: np.ndarray) -> np.ndarray:
            values = centre + radius * continuous[:, span].reshape(-1, *space.shape)
            if continuous.dtype == np.float64:  # Take off what `encode` has added in rounding.
                values = np.round(values / grain) * grain
            return np.minimum(np.maximum(values, low), high).astype(space.dtype)

        return decode


def box_scale(space: spaces.Box, scale: ActionScale) -> tuple[np.ndarray, np.ndarray]:
    """The centre and radius that take [-1, 1] to a Box's bounds, or to its typical values."""
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    nearest, size = np.clip(0, low, high), np.maximum(-low, high)
    is_open, centre, radius = size >= UNBOUNDED, np.zeros_like(size), np.ones_like(size)
    if scale is not None:
        is_open &= (size >= NO_LIMIT) | (spans_all_sizes(space) & (scale != "bounds"))
        radius = np.maximum(np.abs(nearest), 1 if scale == "bounds" else scale)
        # Where the actions around 0 are out of bounds, the typical ones begin at the bound.
        centre = np.where(np.abs(nearest) == radius, 2 * nearest, 0)
    low, high = np.where(is_open, centre - radius, low), np.where(is_open, centre + radius, high)
    return (high + low) / 2, (high - low) / 2


def spans_all_sizes(space: spaces.Box) -> np.ndarray:
    """Which numbers may be huge, and also a million times smaller."""
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    size = np.maximum(-low, high)
    return np.asarray((size >= UNBOUNDED) & (size >= 1e6 * np.abs(np.clip(0, low, high))))


def mask_fields(space: spaces.Space[Any], *, is_sorted: bool = False) -> Any:
    """See ActionEncoding."""
    if isinstance(space, spaces.Dict):
        keys = space.keys() if is_sorted else getattr(space, "declared", space.keys())
        return {str(key): mask_fields(space[key], is_sorted=is_sorted) for key in keys}
    if fields := children(space):
        return [mask_fields(each, is_sorted=is_sorted) for each in fields.values()]
    return sum(ActionCodec(space, encoding=ActionEncoding(mask_fields=0)).discrete_sizes)


def _is_within(value: np.ndarray, space: spaces.Box, slack: np.ndarray) -> bool:
    return bool(((value >= space.low - slack) & (value <= space.high + slack)).all())


def unstack(arrays: Any) -> list[Any]:
    """Nested arrays as a list with one nested value for each row."""
    if type(arrays) is np.ndarray and arrays.ndim == 1:
        return list(arrays.flat)  # An array's own iterator is slow to end.
    if isinstance(arrays, dict):
        return [dict(zip(arrays, row, strict=True)) for row in unstack(tuple(arrays.values()))]
    if isinstance(arrays, tuple):
        return list(zip(*map(unstack, arrays), strict=True))
    return list(arrays)
