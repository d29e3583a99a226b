"""Temporary changes to the process's environment variables."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def updated(values: Mapping[str, str]) -> Iterator[None]:
    """Set these variables for the block. Afterwards undo them, and any that the block changed."""
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
