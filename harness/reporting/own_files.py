"""Names the files that a report writes unasked, so that none replaces a file of the user's."""

import itertools
import os
from contextlib import suppress
from pathlib import Path

_BYTES_READ = 1 << 24
_TABLES = (".csv", ".tex")
"""These must begin with their signature, as a paper may have our table pasted into it."""


def _is_ours(file: Path, signature: bytes) -> bool:
    if file.is_file() and not file.is_symlink():
        with suppress(OSError), file.open("rb") as opened:
            content = opened.read(_BYTES_READ)
            return content.startswith(signature) if file.suffix in _TABLES else signature in content
    return False


def place_for(file: Path, signature: bytes) -> Path:
    """The file, unless someone else's has that name. Then the same with a number added.

    Every file of its kind that we write has the `signature`.
    """
    numbered = (file.with_stem(f"{file.stem}-{number}") for number in itertools.count(2))
    names = itertools.chain([file], numbered)
    return next(each for each in names if not os.path.lexists(each) or _is_ours(each, signature))
