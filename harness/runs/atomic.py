"""Writes that a kill or a power cut cannot leave half done, and reads that check what they find."""

import csv
import errno
import io
import json
import os
import stat
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from harness.errors import ConfigError

T = TypeVar("T")


class Unreadable(ConfigError):
    """A file is missing, or is not valid JSON."""


def write_durably(path: Path, content: bytes, mode: str = "wb") -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def replace(path: Path, content: bytes) -> None:
    """Replace a file in one step, so that a reader never sees half of it."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        write_durably(draft, content)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def check_regular(path: Path) -> None:
    """A run from elsewhere may hold a link to a device or a pipe, which has no end."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(errno.EINVAL, "Not a regular file", str(path))


def read_bytes(path: Path) -> bytes:
    check_regular(path)
    return path.read_bytes()


def read_json(path: Path, kind: type[T]) -> T:
    try:
        content = json.loads(read_bytes(path))
    except PermissionError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise Unreadable(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    return checked(content, kind, str(path))


def checked(content: Any, kind: type[T], where: str) -> T:
    """Validate the content as that type. People edit these files, so an error names the key."""
    try:
        return _adapter(kind).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "the content"
        wrong = f"is {first['input']!r:.60}: {first['msg'].replace('Input should', 'it must')}"
        raise ConfigError(
            f"{where}: {key} {'is missing' if first['type'] == 'missing' else wrong}."
        ) from None


_adapter: Any = cache(TypeAdapter)


def as_cell(value: Any) -> Any:
    """A value for a CSV file. A spreadsheet would run text that begins like a formula."""
    if isinstance(value, list | dict):
        value = json.dumps(value, default=str)
    is_risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_risky else value


def as_csv(rows: Sequence[dict[str, Any]]) -> str:
    """A table with a column for each key that any row has."""
    columns = dict.fromkeys(key for row in rows for key in row)
    return csv_text([columns, *([row.get(key) for key in columns] for row in rows)])


def csv_text(lines: Iterable[Iterable[Any]]) -> str:
    csv.writer(text := io.StringIO()).writerows(map(as_cell, line) for line in lines)
    return text.getvalue()


def as_json(content: Any, indent: int | None = 2) -> bytes:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return (json.dumps(content, indent=indent, default=plain) + "\n").encode()
