"""Encodes batches of observations as rows of floats, by a codec compiled once for a space."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from harness.errors import EnvError
from harness.spaces.encoders import Encoding, compile_space

BAD_VALUE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, OverflowError)
_LARGEST = float(np.finfo(np.float32).max)


class ObservationCodec:
    def __init__(self, space: spaces.Space[Any], encoding: Encoding | None = None) -> None:
        self.space, self.encoding = space, encoding or Encoding()
        self._root = compile_space(space, self.encoding)
        self.size = self._root.size
        self.images = tuple(self._root.images(0))
        self.lists = tuple(self._root.lists(0))

    def encode(self, values: Sequence[Any], who: Callable[[int], str]) -> np.ndarray:
        """One row for each value. `who(row)` names the row's agent in errors."""
        return self._checked(self._root.write, values, len(values), values.__getitem__, who)

    def join(self, parts: Sequence[Any], count: int) -> Any:
        """Concatenate the observations of array-protocol steps. Each part has `count` rows."""
        return self._root.join(parts, (count,), "observation")

    def encode_stacked(
        self, arrays: Any, rows: np.ndarray, who: Callable[[int], str]
    ) -> np.ndarray:
        """Encode some rows of what `join` gave."""
        root, chosen = self._root, self._root.take(arrays, rows)
        return self._checked(root.write_stacked, chosen, len(rows), partial(root.row, chosen), who)

    def unstacked(self, arrays: Any, row: int) -> Any:
        """One row of what `join` gave, as a member of the space."""
        return self._root.row(arrays, row)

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

    def _checked(
        self,
        write: Callable[[Any, np.ndarray], None],
        values: Any,
        count: int,
        row: Callable[[int], Any],
        who: Callable[[int], str],
    ) -> np.ndarray:
        out = np.zeros((count, self.size), self.encoding.dtype)
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                write(values, out)
            if np.abs(out).max(initial=0) <= _LARGEST:
                return out
            detail = "it is too large for float32"
        except BAD_VALUE_ERRORS as error:
            detail = str(error)
        # Encoding the batch shows only that something is wrong. Check each row to find what.
        for index in range(count):
            try:
                problem = next(self._root.problems(row(index), "observation"), None)
            except BAD_VALUE_ERRORS:
                break
            if problem:
                raise EnvError(f"{who(index)}: {problem}.")
        raise EnvError(f"{who(0)}: the observations do not fit {self.space}: {detail}.")
