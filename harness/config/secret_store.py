"""The secrets that were written into settings. A run holds only their names.

They are kept in the user's home, each in a file that only the user can read.
"""

import os
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from harness import redaction

PREFIX = "HARNESS_SECRET_"
_values: dict[str, str] = {}
"""In a trial's process, these are all the variables of its arguments."""
_names: dict[str, str] = {}
"""The reverse of `_values`."""


def folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "harness", "secrets")


def name_for(secret: str, kind: str = "") -> str:
    """The name is random, as a hash would let its reader test guesses."""
    redaction.remember(secret)
    if not _values:
        with suppress(OSError):
            for name in os.listdir(folder()):
                value_of(name)
    if not re.fullmatch(rf"{PREFIX}{kind}[^_]+", name := _names.get(secret, "")):
        hold({(name := f"{PREFIX}{kind}{secrets.token_hex(5).upper()}"): secret})
    return name


def value_of(name: str) -> str | None:
    if name.startswith(PREFIX) and name not in _values:
        with suppress(OSError):
            hold({name: os.fsdecode((folder() / name).read_bytes())})
    return _values.get(name)


def hold(values: dict[str, str]) -> None:
    """Know these values for as long as this process lives."""
    _values.update(values)
    _names.update({value: name for name, value in values.items()})


def save(names: Iterable[str]) -> list[str]:
    """Write those of the variables that are secrets of ours. Returns warnings."""
    try:
        for name in (each for each in names if each.startswith(PREFIX) and each in _values):
            folder().mkdir(0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):
                descriptor = os.open(folder() / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                with open(descriptor, "wb") as file:
                    file.write(os.fsencode(_values[name]))
    except OSError as error:
        return [
            f"Cannot keep the settings' secrets in {folder()}: {error.strerror}. Later commands "
            "will ask for them again. XDG_STATE_HOME names another place."
        ]
    return []
