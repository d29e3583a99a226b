"""Keeps an observation's images as bytes beside its other numbers, until a network reads them."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple, NoReturn

import numpy as np
from gymnasium import spaces

from harness.errors import EnvError
from harness.spaces.encoders import Encoding, compile_space
from harness.spaces.observations import BAD_VALUE_ERRORS, ObservationCodec
from harness.spaces.structure import Space, children

PIXELS = "pixels"
"""The name of the bytes, beside the observations' floats."""


class _Field(NamedTuple):
    path: tuple[Any, ...]
    encoder: Any
    scale: tuple[float, float] | None
    """The centre and gain of an image of bytes, and None for any other field."""


class PixelCodec:
    """Encodes as an ObservationCodec does, but with the images in an array of their own."""

    def __init__(self, codec: ObservationCodec) -> None:
        self._codec, self._fields = codec, list(_fields(codec.space, codec.encoding, ()))
        sizes = [each.encoder.size for each in self._fields]
        self.is_pixel = np.repeat([bool(each.scale) for each in self._fields], sizes)
        """For each column of the codec's row."""
        self.scales = np.repeat([each.scale or (0, 0) for each in self._fields], sizes, axis=0)
        self.size = int(self.is_pixel.sum())

    def encode(self, values: Sequence[Any], who: Callable[[int], str]) -> tuple[np.ndarray, ...]:
        """The floats and the bytes."""

        def write(field: _Field, out: np.ndarray) -> None:
            own = [reduce(getitem, field.path, value) for value in values]
            _write_bytes(field, own, out) if field.scale else field.encoder.write(own, out)

        return self._encoded(write, len(values)) or _refuse(self._codec.encode(values, who), who)

    def encode_stacked(
        self, arrays: Any, rows: np.ndarray, who: Callable[[int], str]
    ) -> tuple[np.ndarray, ...]:
        def write(field: _Field, out: np.ndarray) -> None:
            own = field.encoder.take(reduce(getitem, field.path, arrays), rows)
            _write_bytes(field, own, out) if field.scale else field.encoder.write_stacked(own, out)

        encoded = self._encoded(write, len(rows))
        return encoded or _refuse(self._codec.encode_stacked(arrays, rows, who), who)

    def _encoded(
        self, write: Callable[[_Field, np.ndarray], None], count: int
    ) -> tuple[np.ndarray, ...]:
        floats = np.zeros((count, self._codec.size - self.size), np.float32)
        outs, starts = (floats, np.empty((count, self.size), np.uint8)), [0, 0]
        try:
            for field in self._fields:
                kind, size = bool(field.scale), field.encoder.size
                with np.errstate(over="ignore", invalid="ignore"):
                    write(field, outs[kind][:, starts[kind] : starts[kind] + size])
                starts[kind] += size
        except BAD_VALUE_ERRORS:
            return ()
        return outs if np.isfinite(floats).all() else ()


class PixelScaler:
    """Makes a network's rows from the floats and the bytes, in any library."""

    def __init__(self, codec: PixelCodec, columns: np.ndarray | None, appended: int) -> None:
        """`columns` are a FrameStack's. `appended` floats follow the observation."""
        scales = codec.scales if columns is None else codec.scales[columns % len(codec.scales)]
        scales = np.pad(scales, [(0, appended), (0, 0)])
        self.is_pixel = scales[:, 1] != 0
        starts = [0, *np.flatnonzero(np.diff(scales, axis=0).any(axis=1)) + 1]
        self._runs = [
            (int(size), *scales[start].tolist())
            for start, size in zip(starts, np.diff([*starts, len(scales)]), strict=True)
        ]

    def __call__(self, floats: Any, pixels: Any, concat: Callable[[list[Any], int], Any]) -> Any:
        """`pixels` have been cast to float32. They are scaled in place if the library can."""
        parts, starts = [], [0, 0]
        for size, centre, gain in self._runs:
            start, starts[bool(gain)] = starts[bool(gain)], starts[bool(gain)] + size
            part = (pixels if gain else floats)[..., start : start + size]
            if gain:
                part -= centre
                part *= gain
            parts.append(part)
        return concat(parts, -1) if len(parts) > 1 else parts[0]

    def holds(self, rows: np.ndarray) -> bool:
        """Whether bytes could have given those rows."""
        start = 0
        for size, centre, gain in self._runs:
            values, start = rows[:, start : start + size] / (gain or 1) + centre, start + size
            if gain and not np.allclose(values, values.round().clip(0, 255), rtol=0, atol=1e-3):
                return False
        return True


def _fields(space: Space, encoding: Encoding, path: tuple[Any, ...]) -> Iterator[_Field]:
    if fields := children(space):
        for key, child in fields.items():
            yield from _fields(child, encoding, (*path, key))
        return
    encoder: Any = compile_space(space, encoding)
    is_image = isinstance(space, spaces.Box) and encoder.is_pixels and any(encoder.images(0))
    scale = None
    if is_image and encoder.centre is None:
        scale = 0.0, 1.0
    elif is_image and not (np.ptp(encoder.centre) or np.ptp(encoder.gain)):
        scale = float(encoder.centre[0]), float(encoder.gain[0])
    yield _Field(path, encoder, scale)


def _write_bytes(field: _Field, values: Any, out: np.ndarray) -> None:
    out[:] = flat = field.encoder.flat(np.asarray(values), len(out))
    if flat.dtype != np.uint8 and (out != flat).any():
        raise ValueError("not bytes")


def _refuse(_: np.ndarray, who: Callable[[int], str]) -> NoReturn:
    """For observations in which the ObservationCodec has found no other fault."""
    raise EnvError(
        f"{who(0)}: an image's space is of uint8, and its values are no longer whole numbers from "
        "0 to 255. Declare it as float32, or set resources.fast_paths: false."
    )
