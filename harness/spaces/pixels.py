"""Keeps an observation's images as bytes beside its other numbers, until a network reads them."""

from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from harness.errors import EnvError
from harness.spaces.encoders import BoxEncoder, Encoder, Rows
from harness.spaces.observations import BAD_VALUE_ERRORS, ObservationCodec

PIXELS = "pixels"
"""The name of the bytes, beside the observations' floats."""


class PixelCodec:
    """Encodes as an ObservationCodec does, but with the images in an array of their own."""

    def __init__(self, codec: ObservationCodec) -> None:
        scales = [_scale_of_bytes(each.encoder) for each in codec.fields]
        self._codec, self._are_images = codec, [gain != 0 for _, gain in scales]
        self.scales = np.repeat(scales, [each.encoder.size for each in codec.fields], axis=0)
        self.is_pixel = self.scales[:, 1] != 0
        """For each column of the codec's row."""
        self.size = int(self.is_pixel.sum())

    def encode(
        self, values: Any, who: Callable[[int], str], rows: Rows = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The floats and the bytes."""
        count = len(values if rows is None else rows)
        floats = np.zeros((count, self._codec.size - self.size), np.float32)
        outs, starts = (floats, np.empty((count, self.size), np.uint8)), [0, 0]
        with suppress(*BAD_VALUE_ERRORS), np.errstate(over="ignore", invalid="ignore"):
            for (path, _, encoder), is_image in zip(
                self._codec.fields, self._are_images, strict=True
            ):
                out = outs[is_image][:, starts[is_image] : starts[is_image] + encoder.size]
                starts[is_image] += encoder.size
                if rows is None:
                    own = [reduce(getitem, path, value) for value in values]
                else:
                    own = reduce(getitem, path, values)
                if not (is_image and isinstance(encoder, BoxEncoder)):
                    encoder.write(own, out, rows)
                    continue
                out[:] = flat = encoder.flat(own, rows)
                if flat.dtype != np.uint8 and (out != flat).any():
                    raise ValueError("not bytes")
            if np.isfinite(floats).all():
                return outs
        self._codec.encode(values, who, rows)  # It names any other fault.
        raise EnvError(
            f"{who(0)}: an image's space is of uint8, and its values are no longer whole numbers "
            "from 0 to 255. Declare it as float32, or set resources.fast_paths: false."
        )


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


def _scale_of_bytes(encoder: Encoder) -> tuple[float, float]:
    """The centre and gain of an image of bytes that has one of each. Zeros for any other field."""
    if not (isinstance(encoder, BoxEncoder) and encoder.is_pixels and encoder.image()):
        return 0.0, 0.0
    if encoder.centre is None or encoder.gain is None:
        return 0.0, 1.0
    is_uniform = not (np.ptp(encoder.centre) or np.ptp(encoder.gain))
    return (float(encoder.centre[0]), float(encoder.gain[0])) if is_uniform else (0.0, 0.0)
