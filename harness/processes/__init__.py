"""Contains the user's code: its state, its crashes, and the processes that it starts."""

import ctypes
import gc
import multiprocessing.util  # noqa: F401  Its exit handler must run after ours.
import os
import pickle
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from harness.errors import ConfigError, HarnessError, own_output
from harness.processes import keeper, last_words

T = TypeVar("T")
around_isolated: list[Callable[[], AbstractContextManager[Any]]] = [nullcontext]
"""The last one is entered in each isolated call, as a fork has none of its parent's threads."""


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function in a fork of this process, so that only its pickled result has any effect."""
    ctypes.CDLL(None).fflush(None)  # Or the fork would write C's buffers too.
    with open(os.memfd_create("result"), "w+b") as result:
        if not (pid := keeper.fork()):
            try:
                gc.freeze()
                last_words.leave()
                with around_isolated[-1]():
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
