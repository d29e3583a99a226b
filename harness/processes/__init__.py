"""Contains the user's code: its state, its crashes, and the processes that it starts."""

import atexit
import multiprocessing.util  # noqa: F401  Its exit handler must run after ours.
import os
import pickle
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from harness.errors import ConfigError, HarnessError, own_output
from harness.processes import keeper, last_words

T = TypeVar("T")
_START_TIME = 19
"""The field of a process's status that tells it from a later one with the same id."""


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function in a fork of this process, so that only its pickled result has any effect."""
    with open(os.memfd_create("result"), "w+b") as result:
        if not (pid := keeper.fork()):
            try:
                last_words.leave()
                result.write(pickle.dumps(outcome_of(function, *arguments)))
                result.flush()
            finally:
                last_words.exit_quietly(0)
        try:
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        except BaseException:
            keeper.end(pid)
            raise
        result.seek(0)
        if not (pickled := result.read()):
            raise ConfigError(f"The process {last_words.explain(own_output(), code)}")
    value, error = pickle.loads(pickled)
    if error:
        raise error
    return value


def outcome_of(function: Callable[..., T], *arguments: Any) -> tuple[T | None, Exception | None]:
    """The result or the error, fit to be sent to another process."""
    try:
        return function(*arguments), None
    except HarnessError as error:
        return None, error
    except (Exception, SystemExit):
        return None, RuntimeError(traceback.format_exc())


@contextmanager
def children_end_at_exit() -> Iterator[None]:
    """For a user's program, which has no keeper: what the block leaves running ends with it.

    Until then the program may have a use for a simulator that its own module has started.
    """
    before = set(keeper.descendants([os.getpid()]))
    try:
        yield
    finally:
        for pid in set(keeper.descendants([os.getpid()])) - before:
            if status := keeper.status_of(pid):
                atexit.register(_kill_tree, os.getpid(), pid, status[_START_TIME])


def _kill_tree(owner: int, root: int, start_time: bytes) -> None:
    if os.getpid() == owner and keeper.status_of(root)[_START_TIME:][:1] == [start_time]:
        for pid in (root, *keeper.descendants([root])):
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
