"""Finds out why a process died without an exception, from what it wrote last."""

import atexit
import ctypes
import faulthandler
import gc
import io
import multiprocessing.util
import os
import posix
import re
import signal
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from itertools import dropwhile, takewhile
from typing import Any, NoReturn

from harness.errors import is_our_code, is_user_code, last_output, user_frames

SHOW_STACK = signal.SIGURG
"""It makes a process write its stack. Once Python has shut down, it does nothing."""
DIED = "died without an exception"
EXIT_SECONDS = 5
"""For exit handlers and threads, once a command is done."""
CUT_SHORT = f"An exit handler or a thread was ended, {EXIT_SECONDS} s after the work was done."
is_heard = False
"""Whether another process reports the death of this one."""
_CRASHED, _EXITED = "native code crashed", "the code that it ran exited"
_LINE_BUFFERED = 1
_FILE = io.IOBase.__mro__[1]
"""The base in C, for which `issubclass` is quick."""
_STACKS = re.compile(
    r"(?:Fatal Python error: (?P<fault>.*)\n\n)?"
    r"(?:(?:Current t|T)hread 0x\w+.* \(most recent call first\):\n(?:  .*\n)*\n?)+"
    r"(?:Extension modules: .*\n)?"
)
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def leave() -> None:
    """From now on, write the stack to standard error if native code or `os._exit` ends us."""
    global is_heard
    libc, own, is_heard = ctypes.CDLL(None), os.getpid(), True
    faulthandler.disable()  # This also removes the handlers that Ray has put on top of it.
    faulthandler.enable(2)
    faulthandler.register(SHOW_STACK, 2)
    # No Python code may run within exit(), as the thread may lack the GIL. A signal needs none.
    libc["__cxa_atexit"](libc["raise"], ctypes.c_void_p(SHOW_STACK), None)

    def exit_at_once(status: int) -> NoReturn:
        if os.getpid() == own:
            faulthandler.dump_traceback(2)
        posix._exit(status)

    os._exit = exit_at_once
    # What is still in a buffer would be lost.
    libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _LINE_BUFFERED, 0)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    # This runs just before multiprocessing's own handler, which would wait for them for ever.
    atexit.register(_kill_multiprocessing_children)


def exit_quietly(code: int) -> NoReturn:
    """End a forked process, with no stack shown and none of its parent's cleaning up."""
    try:
        flush_files()
    finally:
        posix._exit(code)


def flush_files() -> None:
    """Write out Python's and C's buffers, as an ordinary exit would. Frozen objects are left out.

    A fork calls `gc.freeze` first, or it would write its parent's buffers a second time.
    """
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, _FILE)}
    flush_streams(*(each for each in objects if type(each) in kinds))


def flush_streams(*others: Any) -> None:
    for file in (*others, sys.stdout, sys.stderr):
        with suppress(Exception):  # It may be closed, or of any class.
            if file.writable():
                file.flush()
    ctypes.CDLL(None).fflush(None)


def explain(outputs: Iterable[str], code: int | None = None) -> str:
    """What follows "the process", given the ends of its output streams and its exit code."""
    stacks, report = _read(outputs)
    if stacks and stacks["fault"]:
        cause = f"{_CRASHED} ({stacks['fault']})"
    elif code is not None and code - 128 in signal.valid_signals() and not stacks:
        cause = f"signal {code - 128} ({signal.strsignal(code - 128)}) ended it"
        if code - 128 == signal.SIGKILL:
            cause += ", as it does when memory runs out"
    elif code is not None:
        cause = f"{_EXITED}, with code {code}"
    elif stacks:
        cause = _EXITED
    else:
        cause = "a signal, _exit() in native code, or too little memory"
    return f"{DIED}: {cause}.{report}"


def blames_code(explanation: str) -> bool:
    """Whether the process is known to have ended itself, and was not killed or lost."""
    return _CRASHED in explanation or _EXITED in explanation


def whereabouts(outputs: Iterable[str]) -> str:
    """The lines to add about a process that was sent SHOW_STACK."""
    return _read(outputs)[1]


def _read(outputs: Iterable[str]) -> tuple[re.Match[str] | None, str]:
    """The last stacks that were written, and lines with the user's frames and messages."""
    texts = list(outputs)
    stacks = next(reversed([each for text in texts for each in _STACKS.finditer(text)]), None)
    threads = stacks[0].split("\n\n") if stacks else []
    # A thread of a native library has no frames. Then the main thread's, which come last, tell.
    current = [each for each in threads if each.startswith("Current")]
    frames = next(filter(None, map(_users_part, current + threads[::-1])), [])
    parts = user_frames(frames), last_output(_STACKS.sub("", text) for text in texts)
    return stacks, "".join(f"\n{part}" for part in parts if part)


def _users_part(thread: str) -> list[traceback.FrameSummary]:
    """The frames since our last call of the user's code, outermost first."""
    frames = [
        traceback.FrameSummary(file.encode().decode("unicode_escape"), int(line), name)
        for file, line, name in _FRAME.findall(thread)
    ]
    below_exit = dropwhile(lambda frame: frame.filename == __file__, frames)
    theirs = takewhile(lambda frame: not is_our_code(frame.filename), below_exit)
    return [frame for frame in theirs if is_user_code(frame.filename)][::-1]


def _kill_multiprocessing_children() -> None:
    for child in multiprocessing.active_children():
        child.kill()
