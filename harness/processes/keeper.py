"""Gives a process a keeper: a parent that outlives it, and ends everything that it has started.

Linux hands the keeper every orphan below it, so a simulator cannot escape by a session of its own.
This file imports nothing from harness, because setup_worker.py loads it by its path.
"""

import ctypes
import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

GRACE_SECONDS = 2.0
"""Between the SIGTERM and the SIGKILL that a leftover process gets."""
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_TICK = 0.2
_END = signal.SIGRTMIN + 7


def fork() -> int:
    """As `os.fork`, but the parent gets the id of the child's keeper, which exits as the child."""
    parent = os.getpid()
    if keeper := os.fork():
        return keeper
    if (code := keep(parent)) is not None:
        os._exit(code)
    return 0


def end(keeper: int) -> None:
    """Kill a child of `fork`, and wait until all that it has started is gone."""
    os.kill(keeper, _END)
    os.waitpid(keeper, 0)


def keep(parent: int, must_end: Callable[[int], object] = lambda child: False) -> int | None:
    """Fork, and return None in the child. This process becomes its keeper.

    The keeper passes on the signals that `parent` sends, and kills the child if `parent` dies or
    `must_end` says so. It returns the child's exit code, in the shell's form, once nothing is left.
    """
    signals, libc = signal.valid_signals(), ctypes.CDLL(None)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, exit codes are lost.
    libc.prctl(_SET_CHILD_SUBREAPER, 1)
    libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGCHLD)
    if not (child := os.fork()):
        libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return None
    with suppress(PermissionError):  # A session's leader has a group of its own already.
        os.setpgid(0, 0)  # To survive a SIGKILL of the child's group.
    # Python's sigtimedwait may return a signal that never came, after a suspension.
    signal.setitimer(signal.ITIMER_REAL, _TICK, _TICK)
    while (code := _collect().get(child)) is None:
        if os.getppid() != parent or must_end(child):
            os.kill(child, signal.SIGKILL)
        sent = signal.sigwaitinfo(signals)
        if sent.si_pid == parent and sent.si_signo != signal.SIGCHLD:
            os.kill(child, signal.SIGKILL if sent.si_signo == _END else sent.si_signo)
    _end_descendants()
    return code


def exit_code(status: int) -> int:
    """In the shell's form: 128 and the signal's number, if one ended the process."""
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _end_descendants() -> None:
    """They may start others meanwhile."""
    began, asked = time.monotonic(), set[int]()
    while left := descendants([os.getpid()]):
        if (waited := time.monotonic() - began) > 3 * GRACE_SECONDS:
            break  # One is another user's, or stuck in the kernel.
        for pid in left:
            with suppress(OSError):
                if waited > GRACE_SECONDS:
                    os.kill(pid, signal.SIGKILL)
                elif pid not in asked:
                    os.kill(pid, signal.SIGTERM)
        asked.update(left)
        time.sleep(0.01)
    _collect()


def wait_for(pids: Collection[int]) -> None:
    """Wait for processes that are being ended. In a container, nobody may collect them."""
    deadline = time.monotonic() + 3 * GRACE_SECONDS
    while any(map(_is_alive, map(status_of, pids))) and time.monotonic() < deadline:
        time.sleep(0.01)


def descendants(roots: Collection[int]) -> list[int]:
    """The living processes below those."""
    children = defaultdict(list)
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        if _is_alive(fields := status_of(pid)):
            children[int(fields[1])].append(pid)
    found = [child for root in roots for child in children[root]]
    for pid in found:
        found += children[pid]
    return found


def status_of(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the state on, or none if there is no such process."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


def _is_alive(status: list[bytes]) -> bool:
    """A process shows as a zombie once its first thread has ended, though others may run on."""
    return bool(status) and (status[0] != b"Z" or int(status[17]) > 1)


def _collect() -> dict[int, int]:
    """The exit codes of the children that have ended."""
    codes = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = exit_code(ended[1])
    return codes
