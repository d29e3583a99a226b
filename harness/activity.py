"""What this process is doing within an iteration, so that a long wait can be explained."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple


class Activity(NamedTuple):
    describe: Callable[[], str]
    is_optional: bool


class _Abandoned(BaseException):
    """Raised inside an optional activity when the run is stopping."""


class Cancelled(BaseException):
    """Raised between two steps in a runner whose trial no longer needs its work."""


_stack: list[Activity] = []
is_cancelled: Callable[[], bool] = bool
"""A remote runner puts its own here."""


@contextmanager
def doing(describe: Callable[[], str], *, is_optional: bool = False) -> Iterator[None]:
    """Mark a block. Another thread calls `describe`, and a stop may cut an optional block short."""
    depth = len(_stack)
    try:
        with suppress(_Abandoned):
            _stack.append(Activity(describe, is_optional))
            yield
    finally:
        del _stack[depth:]


def current() -> Activity | None:
    return next(iter(_stack[-1:]), None)


def abandon_if_optional(*_: object) -> None:
    """A signal handler that leaves the current block, if it is optional."""
    if _stack and _stack[-1].is_optional:
        raise _Abandoned
