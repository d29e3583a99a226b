"""Temporary changes to what a process hands down to those that it starts."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
"""For workers of which each core has one. Libraries read these as they are imported."""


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


@contextmanager
def restored() -> Iterator[None]:
    """Undo what the user's code does to the variables, the working directory and the cores."""
    folder, cores = os.getcwd(), os.sched_getaffinity(0)
    try:
        with updated({}):
            yield
    finally:
        with suppress(FileNotFoundError):
            os.chdir(folder)
        os.sched_setaffinity(0, cores)
