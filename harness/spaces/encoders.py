"""An encoder for each kind of space. They nest as the spaces do, and have the same methods.

*Stacked* values are those of the array protocol: arrays nested as the space is, each with a leading
batch axis.

- `write` encodes a batch into `out`, which must start as zeros. The batch is a list of values, or
  some `rows` of stacked ones. Inside lists, whose `max_lens` are further axes, a row is an item.
- `join` concatenates stacked values, after checking that their shapes start with `leading`.
- `row` gives one row of stacked values, as a member of the space.
- `problems` says why a value does not fit the space. Only the first may be read: others can raise.
- `unflatten` is described in `ObservationCodec`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces

from harness.spaces.canonical import UNBOUNDED, Repeated
from harness.spaces.structure import children

MIN_IMAGE_SIDE, MIN_BOARD_SIDE = 8, 2
WIDE_BOUNDS = 1000.0
_NARROW = 12
Rows = np.ndarray | None
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Encoding:
    """The choices in how a Box is encoded. The field names are stored."""

    scales_wide_bounds: bool = True
    """Whether bounds that are more than WIDE_BOUNDS apart scale a number, as nearer ones do."""
    boards_are_images: bool = False
    """Whether any Box of two or three axes counts as an image, however small."""
    is_raw: bool = False
    """Whether no bounds scale a number."""
    keeps_flags: bool = False
    """Whether numbers with the bounds 0 and 1 stay as they are."""

    @property
    def dtype(self) -> type[np.floating[Any]]:
        """Rows that are to be standardised become float32 only then, so as to lose no digit."""
        return np.float32 if self.scales_wide_bounds else np.float64

    def scales(self, space: spaces.Box) -> np.ndarray:
        """For each number of a Box, flat, whether its bounds scale it."""
        low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
        bounded = (low > -UNBOUNDED) & (high < UNBOUNDED) & (high > low) & (not self.is_raw)
        bounded &= ~((low == 0) & (high == 1) & self.keeps_flags)
        return bounded if self.scales_wide_bounds else bounded & (high <= low + WIDE_BOUNDS)


@dataclass(frozen=True)
class Image:
    """Where an image lies in a row."""

    start: int
    stop: int
    shape: tuple[int, int, int]
    channels_first: bool

    @property
    def sides(self) -> tuple[int, ...]:
        return self.shape[1:] if self.channels_first else self.shape[:2]


@dataclass(frozen=True)
class RepeatedSpan:
    """Where a Repeated lies in a row. Each entry is a flag (0 for padding), then an item."""

    start: int
    stop: int
    max_len: int

    @property
    def item_size(self) -> int:
        return (self.stop - self.start) // self.max_len - 1


def _order_for(width: int) -> Literal["C", "F"]:
    """NumPy pays for each run of numbers that it loops over, so narrow rows go column by column."""
    return "F" if width <= _NARROW else "C"


class _LeafEncoder:
    def __init__(self, shape: Shape) -> None:
        self.shape, self.count = shape, math.prod(shape)

    def flat(self, values: Any, rows: Rows, max_lens: Shape = ()) -> np.ndarray:
        """The numbers of a batch, with a row for each value."""
        try:
            array = np.asarray(values)
        except ValueError:
            if self.count != 1:
                raise
            array = np.array([np.reshape(value, ()) for value in values])
        axes = 1 + len(max_lens)
        is_shaped = array.shape[1:axes] == max_lens and self.fits(array.shape[axes:])
        if not is_shaped or array.dtype.kind not in "biuf":
            raise ValueError(f"got {array.dtype} of shape {array.shape}")
        array = array.reshape(math.prod(array.shape[:axes]), self.count)
        return array if rows is None else array.take(rows, axis=0)

    def fits(self, shape: Shape) -> bool:
        return shape == self.shape or (self.count == 1 and shape in ((), (1,)))

    def join(self, parts: Sequence[Any], leading: Shape, field: str) -> Any:
        arrays = list(map(np.asarray, parts))
        for shape in {each.shape for each in arrays}:
            if shape[: len(leading)] != leading or not self.fits(shape[len(leading) :]):
                raise ValueError(f"{field} has shape {shape}, not {leading + self.shape}")
        return np.concatenate(arrays)

    def row(self, arrays: Any, index: Shape) -> Any:
        return arrays[index]

    def problems(self, value: Any, field: str) -> Iterator[str]:
        try:
            array = np.asarray(value)
        except ValueError:
            array = np.asarray(None)
        if array.dtype.kind not in "biuf":
            yield f"{field} is {value!r:.60}, not numbers of shape {self.shape}"
        elif not self.fits(array.shape):
            yield f"{field} has shape {array.shape}, but its space has {self.shape}"
        elif np.isnan(array).any():
            yield f"{field} holds NaN"
        elif (np.abs(array.astype(np.float64)) > np.finfo(np.float32).max).any():
            yield f"{field} holds infinity, or a number too large for float32"


class BoxEncoder(_LeafEncoder):
    """A Box or MultiBinary. Values with two finite bounds are scaled to [-1, 1]."""

    def __init__(self, space: spaces.Box | spaces.MultiBinary, encoding: Encoding) -> None:
        super().__init__(space.shape)
        self.may_be_board = encoding.boards_are_images
        self.size = self.count
        self.is_pixels = space.dtype == np.uint8
        self.centre = self.gain = None
        if isinstance(space, spaces.Box):
            low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
            bounded = encoding.scales(space)
            low, high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
            if (low != -1).any() or (high != 1).any():
                precise = np.float64 if space.dtype == np.float64 else encoding.dtype
                self.centre = ((high + low) / 2).astype(precise)
                self.gain = (2 / (high - low)).astype(precise)

    def write(self, values: Any, out: np.ndarray, rows: Rows, max_lens: Shape = ()) -> None:
        flat = self.flat(values, rows, max_lens)
        if self.centre is not None:
            flat = np.subtract(flat, self.centre, order=_order_for(self.count))
            flat *= self.gain
        out[:] = flat

    def unflatten(self, rows: Any, reshape: Any, repeated: Any) -> Any:
        return reshape(rows, [-1, *rows.shape[1:-1], *self.shape])

    def image(self, start: int = 0) -> Image | None:
        is_one_plane = len(self.shape) == 2 and (self.is_pixels or self.may_be_board)
        shape = (*self.shape, 1) if is_one_plane else self.shape
        if len(shape) != 3:
            return None
        image = Image(start, start + self.size, shape, channels_first=shape[0] <= 4 < shape[2])
        least = MIN_BOARD_SIDE if self.may_be_board else MIN_IMAGE_SIDE
        return image if min(image.sides) >= least else None


class DiscreteEncoder(_LeafEncoder):
    """A Discrete or MultiDiscrete, one-hot."""

    def __init__(self, space: spaces.Discrete[Any] | spaces.MultiDiscrete) -> None:
        super().__init__(space.shape or ())
        self.space = space
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        self.counts = np.ravel(counts).astype(np.int64)
        self.first = np.ravel(space.start).astype(np.int64)
        self.size = int(self.counts.sum())
        self.parts = np.arange(self.count).repeat(self.counts)
        self.values = (
            np.arange(self.size) + (self.first + self.counts - self.counts.cumsum())[self.parts]
        )
        """For each column, the part of a value that it is for, and the number that sets it."""

    def write(self, values: Any, out: np.ndarray, rows: Rows, max_lens: Shape = ()) -> None:
        flat = self.flat(values, rows, max_lens)
        spread = flat if self.count == 1 else flat[:, self.parts]
        out[:] = is_hot = np.equal(spread, self.values, order=_order_for(self.size))
        if np.count_nonzero(is_hot) < flat.size:
            raise ValueError("out of range")

    def contains(self, flat: np.ndarray) -> bool:
        is_integer = flat.dtype.kind != "f" or (flat == np.floor(flat)).all()
        return bool(is_integer and ((flat >= self.first) & (flat < self.first + self.counts)).all())

    def problems(self, value: Any, field: str) -> Iterator[str]:
        yield from super().problems(value, field)
        if not self.contains(np.ravel(value)):
            yield f"{field} is {np.asarray(value).tolist()}, which is not in {self.space}"

    def unflatten(self, rows: Any, reshape: Any, repeated: Any) -> Any:
        return rows


class DictEncoder:
    """A Dict, in order of its keys, or a Tuple."""

    def __init__(self, space: spaces.Dict | spaces.Tuple, encoding: Encoding) -> None:
        self.is_dict = isinstance(space, spaces.Dict)
        self.children = {
            key: compile_space(each, encoding) for key, each in children(space).items()
        }
        edges = [0, *accumulate(child.size for child in self.children.values())]
        self.spans = dict(zip(self.children, map(slice, edges, edges[1:]), strict=True))
        self.size: int = edges[-1]

    def write(self, values: Any, out: np.ndarray, rows: Rows, max_lens: Shape = ()) -> None:
        if rows is None and sum(map(len, values)) != len(values) * len(self.children):
            raise ValueError("wrong number of fields")
        for key, child in self.children.items():
            own = list(map(itemgetter(key), values)) if rows is None else values[key]
            child.write(own, out[:, self.spans[key]], rows, max_lens)

    def join(self, parts: Sequence[Any], leading: Shape, field: str) -> Any:
        for part in parts:
            keys = part.keys() if hasattr(part, "keys") else set(range(len(part)))
            if keys != self.children.keys():
                raise ValueError(f"{field} must have the fields {list(self.children)}")
        return {
            key: child.join([part[key] for part in parts], leading, f"{field}.{key}")
            for key, child in self.children.items()
        }

    def row(self, arrays: Any, index: Shape) -> Any:
        return self.pack(child.row(arrays[key], index) for key, child in self.children.items())

    def pack(self, values: Iterator[Any]) -> Any:
        return dict(zip(self.children, values, strict=True)) if self.is_dict else tuple(values)

    def problems(self, value: Any, field: str) -> Iterator[str]:
        if not isinstance(value, Mapping if self.is_dict else Sequence | np.ndarray):
            yield f"{field} is {value!r:.60}, not a {'dict' if self.is_dict else 'tuple'}"
        keys = list(value) if self.is_dict else range(len(value))
        name = f"{field}.{{}}" if self.is_dict else f"{field}[{{}}]"
        for key in keys:
            if key not in self.children:
                yield f"{name.format(key)} is not in the space"
        for key, child in self.children.items():
            if key not in keys:
                yield f"{name.format(key)} is missing"
            yield from child.problems(value[key], name.format(key))

    def unflatten(self, rows: Any, reshape: Any, repeated: Any) -> Any:
        return self.pack(
            child.unflatten(rows[..., self.spans[key]], reshape, repeated)
            for key, child in self.children.items()
        )


class RepeatedEncoder:
    """A Repeated: each item after a 1, then zeros as padding up to `max_len`."""

    def __init__(self, space: Repeated, encoding: Encoding) -> None:
        self.child: Encoder = compile_space(space.child_space, encoding)
        self.max_len = space.max_len
        self.size: int = self.max_len * (1 + self.child.size)

    def write(self, values: Any, out: np.ndarray, rows: Rows, max_lens: Shape = ()) -> None:
        if rows is None:
            lengths = np.fromiter(map(len, values), np.int64, len(values))
        else:
            lengths = values[1].take(rows)
        (places,) = (np.arange(self.max_len) < lengths[:, None]).ravel().nonzero()
        counts = lengths.tolist()
        if counts and not 0 <= min(counts) <= max(counts) <= self.max_len:
            raise ValueError(f"a list's length is outside 0 to {self.max_len}")
        if not len(places):
            return
        row, place = np.divmod(places, self.max_len)
        entries = np.zeros((len(row), 1 + self.child.size), out.dtype, _order_for(self.child.size))
        entries[:, 0] = 1
        if rows is None:
            self.child.write(list(chain.from_iterable(values)), entries[:, 1:], None)
        else:
            items = rows[row] * self.max_len + place
            self.child.write(values[0], entries[:, 1:], items, (*max_lens, self.max_len))
        # Splitting the last axis gives a view, whatever the stride between rows.
        out.reshape(len(out), self.max_len, -1)[row, place] = entries

    def join(self, parts: Sequence[Any], leading: Shape, field: str) -> Any:
        if not all(isinstance(part, tuple) and len(part) == 2 for part in parts):
            raise ValueError(f"{field} must be a pair: the padded items, and their counts")
        items, lengths = zip(*parts, strict=True)
        if any(np.shape(each) != leading for each in lengths):
            raise ValueError(f"the counts of {field} must have shape {leading}")
        return self.child.join(items, (*leading, self.max_len), field), np.concatenate(lengths)

    def row(self, arrays: Any, index: Shape) -> Any:
        items, lengths = arrays
        places = (min(place, self.max_len - 1) for place in range(lengths[index]))
        return [self.child.row(items, (*index, place)) for place in places]

    def problems(self, value: Any, field: str) -> Iterator[str]:
        if not isinstance(value, list | tuple | np.ndarray):
            yield f"{field} is {value!r:.60}, not a list"
        if len(value) > self.max_len:
            yield f"{field} has {len(value)} items, but its space has max_len {self.max_len}"
        for place, item in enumerate(value):
            yield from self.child.problems(item, f"{field}[{place}]")

    def unflatten(self, rows: Any, reshape: Any, repeated: Any) -> Any:
        places = reshape(rows, [-1, *rows.shape[1:-1], self.max_len, 1 + self.child.size])
        items = self.child.unflatten(places[..., 1:], reshape, repeated)
        return repeated(items, places[..., 0], self.max_len)


Encoder = BoxEncoder | DiscreteEncoder | DictEncoder | RepeatedEncoder


class Field(NamedTuple):
    """A part of a row that is no Dict or Tuple."""

    path: tuple[Any, ...]
    start: int
    encoder: Encoder


def fields_of(encoder: Encoder, path: tuple[Any, ...] = (), start: int = 0) -> Iterator[Field]:
    if not isinstance(encoder, DictEncoder):
        yield Field(path, start, encoder)
        return
    for key, child in encoder.children.items():
        yield from fields_of(child, (*path, key), start + encoder.spans[key].start)


def compile_space(space: spaces.Space[Any], encoding: Encoding) -> Encoder:
    if isinstance(space, Repeated):
        return RepeatedEncoder(space, encoding)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return DictEncoder(space, encoding)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return DiscreteEncoder(space)
    assert isinstance(space, spaces.Box | spaces.MultiBinary), space
    return BoxEncoder(space, encoding)
