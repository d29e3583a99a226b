"""Encodes batches of observations as rows of floats, by a codec compiled once for a space."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from harness.errors import EnvError
from harness.spaces.canonical import Repeated
from harness.spaces.encoders import (
    BoxEncoder,
    Encoding,
    RepeatedEncoder,
    RepeatedSpan,
    Rows,
    compile_space,
    fields_of,
)
from harness.spaces.structure import Space, children, like

BAD_VALUE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, OverflowError)
_LARGEST = float(np.finfo(np.float32).max)


class ObservationCodec:
    def __init__(self, space: spaces.Space[Any], encoding: Encoding | None = None) -> None:
        self.space, self.encoding = space, encoding or Encoding()
        self._root = compile_space(space, self.encoding)
        self.size, self.fields = self._root.size, list(fields_of(self._root))
        images = (e.image(start) for _, start, e in self.fields if isinstance(e, BoxEncoder))
        self.images = tuple(filter(None, images))
        self.lists = tuple(
            RepeatedSpan(start, start + encoder.size, encoder.max_len)
            for _, start, encoder in self.fields
            if isinstance(encoder, RepeatedEncoder)
        )

    def encode(self, values: Any, who: Callable[[int], str], rows: Rows = None) -> np.ndarray:
        """A row for each of a list of values, or for those `rows` of stacked values.

        `who(row)` names the row's agent in errors.
        """
        out = np.zeros((len(values if rows is None else rows), self.size), self.encoding.dtype)
        try:
            self._write(values, out, rows)
            # These two are quicker than `min` and `max`, and stop at a NaN.
            if (
                not out.size
                or -_LARGEST <= out.item(out.argmin()) <= out.item(out.argmax()) <= _LARGEST
            ):
                return out
            detail = "it is too large for float32"
        except BAD_VALUE_ERRORS as error:
            detail = str(error)
        # Encoding the batch shows only that something is wrong. Check each row to find what.
        with suppress(*BAD_VALUE_ERRORS):
            for index in range(len(out)):
                value = values[index] if rows is None else self.unstacked(values, rows[index])
                for problem in self._root.problems(value, "observation"):
                    raise EnvError(f"{who(index)}: {problem}.")
        raise EnvError(f"{who(0)}: the observations do not fit {self.space}: {detail}.")

    @np.errstate(over="ignore", invalid="ignore")
    def _write(self, values: Any, out: np.ndarray, rows: Rows) -> None:
        self._root.write(values, out, rows)

    def join(self, parts: Sequence[Any], count: int) -> Any:
        """Concatenate the observations of array-protocol steps. Each part has `count` rows."""
        return self._root.join(parts, (count,), "observation")

    def unstacked(self, arrays: Any, row: int) -> Any:
        """One row of stacked values, as a member of the space."""
        return self._root.row(arrays, (row,))

    def span_of(self, key: str) -> slice | None:
        """Where a key of the outermost Dict lies in a row."""
        span: slice | None = getattr(self._root, "spans", {}).get(key)
        return span

    def unflatten(
        self, rows: Any, reshape: Callable[..., Any], repeated: Callable[..., Any]
    ) -> Any:
        """Encoded rows, in any tensor library, nested again as the space is.

        `reshape` is that library's. `repeated(items, flags, max_len)` builds a Repeated's value.
        """
        return self._root.unflatten(rows, reshape, repeated)


class FrameStack:
    """`env.frame_stack`. Each field is stacked alone, oldest first, and an image by channels."""

    def __init__(self, frame: ObservationCodec, count: int, mask_key: str) -> None:
        self.frame, self.count, self._mask_path = frame, count, tuple(mask_key.split("."))
        side_by_side = np.arange(count * frame.size).reshape(count, frame.size)
        space, self.columns = self._stack(frame.space, side_by_side, ())
        """For each column of a stacked row, its index among the frames' rows side by side."""
        self.stacked = ObservationCodec(space, frame.encoding)

    def join(self, frames: np.ndarray) -> np.ndarray:
        """Stacked rows, from an array of agents by frames by columns."""
        return frames.reshape(len(frames), -1).take(self.columns, axis=1)

    def _stack(
        self, space: Space, columns: np.ndarray, path: tuple[str, ...]
    ) -> tuple[Space, np.ndarray]:
        if path == self._mask_path:
            return space, columns[-1]
        encoder: Any = compile_space(space, self.frame.encoding)
        if fields := children(space):
            parts = {
                key: self._stack(child, columns[:, encoder.spans[key]], (*path, str(key)))
                for key, child in fields.items()
            }
            stacked = like(space, [(key, child) for key, (child, _) in parts.items()])
            return stacked, np.concatenate([each for _, each in parts.values()])
        if not isinstance(space, spaces.Box):
            # The newest list goes first, as an action picks a neighbour from the first that fits.
            ordered = columns[::-1] if isinstance(space, Repeated) else columns
            return spaces.Tuple([space] * self.count), ordered.ravel()
        image = encoder.image()

        def arranged(frames: Any) -> np.ndarray:
            if image is None:
                return np.ravel(frames)
            planes = np.reshape(frames, (self.count, *image.shape))
            return np.concatenate(
                np.moveaxis(planes, 1, -1) if image.channels_first else planes, -1
            )

        low, high = (arranged([bound] * self.count) for bound in (space.low, space.high))
        return spaces.Box(low, high, low.shape, low.dtype.type), arranged(columns).ravel()
