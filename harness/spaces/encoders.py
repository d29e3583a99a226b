"""An encoder for each kind of space. They nest as the spaces do, and each writes a whole batch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

import numpy as np
from gymnasium import spaces

from harness.spaces.canonical import UNBOUNDED, Repeated

MIN_IMAGE_SIDE, MIN_BOARD_SIDE = 8, 2
WIDE_BOUNDS = 1000.0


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


class Encoder(ABC):
    """Encodes the values of one space as `size` columns.

    *Stacked* values are those of the array protocol: arrays nested as the space is, each with a
    leading batch axis.
    """

    size: int

    @abstractmethod
    def write(self, values: Sequence[Any], out: np.ndarray) -> None:
        """Encode each value into a row of `out`, which must start as zeros."""

    @abstractmethod
    def write_stacked(self, arrays: Any, out: np.ndarray) -> None: ...

    @abstractmethod
    def join(self, parts: Sequence[Any], leading: tuple[int, ...], field: str) -> Any:
        """Concatenate stacked values, after checking that their shapes start with `leading`."""

    @abstractmethod
    def take(self, arrays: Any, rows: Any) -> Any:
        """Some rows of stacked values, still stacked."""

    @abstractmethod
    def flatten(self, arrays: Any) -> Any:
        """Merge the first two axes of stacked values."""

    @abstractmethod
    def row(self, arrays: Any, index: Any) -> Any:
        """One row of stacked values, as a member of the space."""

    @abstractmethod
    def problems(self, value: Any, field: str) -> Iterator[str]:
        """Why a value does not fit the space. Only the first may be read: later ones can raise."""

    @abstractmethod
    def unflatten(self, rows: Any, reshape: Any, repeated: Any) -> Any:
        """Encoded rows, nested again as the space is. See `ObservationCodec.unflatten`."""

    def images(self, start: int) -> Iterator[Image]:
        return iter(())

    def lists(self, start: int) -> Iterator[RepeatedSpan]:
        return iter(())


class _LeafEncoder(Encoder):
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.count = int(np.prod(shape))

    def write(self, values: Sequence[Any], out: np.ndarray) -> None:
        try:
            array = np.array(values)
        except ValueError:
            if self.count != 1:
                raise
            array = np.array([np.reshape(value, ()) for value in values])
        self.write_stacked(array, out)

    def flat(self, array: np.ndarray, count: int) -> np.ndarray:
        if len(array) != count or array.dtype.kind not in "biuf" or not self.fits(array.shape[1:]):
            raise ValueError(f"got {array.dtype} of shape {array.shape}")
        return array.reshape(count, self.count)

    def fits(self, shape: tuple[int, ...]) -> bool:
        return shape == self.shape or (self.count == 1 and shape in ((), (1,)))

    def join(self, parts: Sequence[Any], leading: tuple[int, ...], field: str) -> Any:
        for shape in set(map(np.shape, parts)):
            if shape[: len(leading)] != leading or not self.fits(shape[len(leading) :]):
                raise ValueError(f"{field} has shape {shape}, not {leading + self.shape}")
        return np.concatenate(parts)

    def take(self, arrays: Any, rows: Any) -> Any:
        return arrays.take(rows, axis=0)

    def flatten(self, arrays: Any) -> Any:
        return arrays.reshape(-1, *arrays.shape[2:])

    def row(self, arrays: Any, index: Any) -> Any:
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

    def write_stacked(self, arrays: Any, out: np.ndarray) -> None:
        flat = self.flat(np.asarray(arrays), len(out))
        out[:] = flat if self.centre is None else (flat - self.centre) * self.gain

    def unflatten(self, rows: Any, reshape: Any, repeated: Any) -> Any:
        return reshape(rows, [-1, *rows.shape[1:-1], *self.shape])

    def images(self, start: int) -> Iterator[Image]:
        is_one_plane = len(self.shape) == 2 and (self.is_pixels or self.may_be_board)
        shape = (*self.shape, 1) if is_one_plane else self.shape
        if len(shape) == 3:
            channels_first = shape[0] <= 4 < shape[2]
            image = Image(start, start + self.size, (shape[0], shape[1], shape[2]), channels_first)
            if min(image.sides) >= (MIN_BOARD_SIDE if self.may_be_board else MIN_IMAGE_SIDE):
                yield image


class DiscreteEncoder(_LeafEncoder):
    """A Discrete or MultiDiscrete, one-hot."""

    def __init__(self, space: spaces.Discrete[Any] | spaces.MultiDiscrete) -> None:
        super().__init__(space.shape or ())
        self.space = space
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        self.counts = np.ravel(counts).astype(np.int64)
        self.first = np.ravel(space.start).astype(np.int64)
        self.offsets = np.cumsum(self.counts) - self.counts
        self.size = int(self.counts.sum())

    def write_stacked(self, arrays: Any, out: np.ndarray) -> None:
        flat = self.flat(np.asarray(arrays), len(out))
        if not self.contains(flat):
            raise ValueError("out of range")
        out[np.arange(len(out))[:, None], flat.astype(np.int64) - self.first + self.offsets] = 1

    def contains(self, flat: np.ndarray) -> bool:
        is_integer = flat.dtype.kind != "f" or (flat == np.floor(flat)).all()
        return bool(is_integer and ((flat >= self.first) & (flat < self.first + self.counts)).all())

    def problems(self, value: Any, field: str) -> Iterator[str]:
        yield from super().problems(value, field)
        if not self.contains(np.ravel(value)):
            yield f"{field} is {np.asarray(value).tolist()}, which is not in {self.space}"

    def unflatten(self, rows: Any, reshape: Any, repeated: Any) -> Any:
        return rows


class DictEncoder(Encoder):
    """A Dict, in order of its keys, or a Tuple."""

    def __init__(self, space: spaces.Dict | spaces.Tuple, encoding: Encoding) -> None:
        self.is_dict = isinstance(space, spaces.Dict)
        items = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        self.children: dict[Any, Encoder] = {
            key: compile_space(child, encoding) for key, child in items
        }
        edges = [0, *accumulate(child.size for child in self.children.values())]
        self.spans = dict(zip(self.children, map(slice, edges, edges[1:]), strict=True))
        self.size = edges[-1]

    def write(self, values: Sequence[Any], out: np.ndarray) -> None:
        if sum(map(len, values)) != len(values) * len(self.children):
            raise ValueError("wrong number of fields")
        for key, child in self.children.items():
            child.write([value[key] for value in values], out[:, self.spans[key]])

    def write_stacked(self, arrays: Any, out: np.ndarray) -> None:
        for key, child in self.children.items():
            child.write_stacked(arrays[key], out[:, self.spans[key]])

    def join(self, parts: Sequence[Any], leading: tuple[int, ...], field: str) -> Any:
        for part in parts:
            keys = part.keys() if isinstance(part, Mapping) else set(range(len(part)))
            if keys != self.children.keys():
                raise ValueError(f"{field} must have the fields {list(self.children)}")
        return self.pack(
            child.join([part[key] for part in parts], leading, f"{field}.{key}")
            for key, child in self.children.items()
        )

    def flatten(self, arrays: Any) -> Any:
        return self.pack(child.flatten(arrays[key]) for key, child in self.children.items())

    def take(self, arrays: Any, rows: Any) -> Any:
        return self.pack(child.take(arrays[key], rows) for key, child in self.children.items())

    def row(self, arrays: Any, index: Any) -> Any:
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

    def images(self, start: int) -> Iterator[Image]:
        for key, child in self.children.items():
            yield from child.images(start + self.spans[key].start)

    def lists(self, start: int) -> Iterator[RepeatedSpan]:
        for key, child in self.children.items():
            yield from child.lists(start + self.spans[key].start)


class RepeatedEncoder(Encoder):
    """A Repeated: each item after a 1, then zeros as padding up to `max_len`."""

    def __init__(self, space: Repeated, encoding: Encoding) -> None:
        self.child = compile_space(space.child_space, encoding)
        self.max_len = space.max_len
        self.size = self.max_len * (1 + self.child.size)

    def write(self, values: Sequence[Any], out: np.ndarray) -> None:
        filled = self.filled(np.fromiter(map(len, values), np.int64, len(values)))
        self.scatter(self.child.write, list(chain.from_iterable(values)), filled, out)

    def write_stacked(self, arrays: Any, out: np.ndarray) -> None:
        items, lengths = arrays
        filled = self.filled(lengths)
        items = self.child.take(self.child.flatten(items), np.flatnonzero(filled))
        self.scatter(self.child.write_stacked, items, filled, out)

    def filled(self, lengths: np.ndarray) -> np.ndarray:
        if ((lengths > self.max_len) | (lengths < 0)).any():
            raise ValueError(f"a list's length is outside 0 to {self.max_len}")
        return np.arange(self.max_len) < lengths[:, None]

    def scatter(self, write: Any, items: Any, filled: np.ndarray, out: np.ndarray) -> None:
        rows = np.zeros((np.count_nonzero(filled), 1 + self.child.size), out.dtype)
        if len(rows):
            rows[:, 0] = 1
            write(items, rows[:, 1:])
            # Splitting the last axis gives a view, whatever the stride between rows.
            out.reshape(len(out), self.max_len, -1)[filled] = rows

    def join(self, parts: Sequence[Any], leading: tuple[int, ...], field: str) -> Any:
        if not all(isinstance(part, tuple) and len(part) == 2 for part in parts):
            raise ValueError(f"{field} must be a pair: the padded items, and their counts")
        items, lengths = zip(*parts, strict=True)
        if any(np.shape(each) != leading for each in lengths):
            raise ValueError(f"the counts of {field} must have shape {leading}")
        return self.child.join(items, (*leading, self.max_len), field), np.concatenate(lengths)

    def flatten(self, arrays: Any) -> Any:
        return self.child.flatten(arrays[0]), arrays[1].reshape(-1, *arrays[1].shape[2:])

    def take(self, arrays: Any, rows: Any) -> Any:
        return self.child.take(arrays[0], rows), arrays[1].take(rows, axis=0)

    def row(self, arrays: Any, index: Any) -> Any:
        items, length = self.take(arrays, index)
        return [self.child.row(items, min(place, self.max_len - 1)) for place in range(length)]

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

    def lists(self, start: int) -> Iterator[RepeatedSpan]:
        yield RepeatedSpan(start, start + self.size, self.max_len)


def compile_space(space: spaces.Space[Any], encoding: Encoding) -> Encoder:
    if isinstance(space, Repeated):
        return RepeatedEncoder(space, encoding)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return DictEncoder(space, encoding)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return DiscreteEncoder(space)
    assert isinstance(space, spaces.Box | spaces.MultiBinary), space
    return BoxEncoder(space, encoding)
