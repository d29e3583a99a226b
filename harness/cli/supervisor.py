"""Runs a command in a child process, so that native code can neither end it unseen nor outlive it.

The process that the user started only passes on signals. Its child is the command's keeper, which
is still there after a SIGKILL of either, and says why the command died if it did.
"""

import json
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from harness.cli.text import without_controls
from harness.errors import Interrupted, end_of
from harness.processes import keeper, last_words

_STOPS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_PASSED_ON = {*_STOPS, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_SENT_BY_KERNEL = 0x80
_BUSY_SECONDS = 30
_to_keeper: socket.socket | None = None


def run(command: Callable[[], object]) -> NoReturn:
    global _to_keeper
    # If a standard stream is closed, as by `>&-`, open /dev/null in its place.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    front = os.getpid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
    if pid := os.fork():
        os._exit(_pass_on_signals(pid))
    notes, _to_keeper = socket.socketpair(type=socket.SOCK_SEQPACKET)
    watch = _Watch(front, notes)
    if (code := keeper.keep(front, watch.must_end)) is not None:
        os._exit(watch.conclude(code))
    notes.close()
    own, code = os.getpid(), 1
    last_words.leave()
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        command()
    except SystemExit as ending:
        code = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
        raise
    else:
        sys.exit(code := 0)
    finally:
        if os.getpid() == own:  # The user's code may have forked.
            _to_keeper.send(json.dumps({"code": code}).encode())


def note_output() -> None:
    """Tell the keeper where the standard streams now go."""
    if _to_keeper:
        sizes = [os.fstat(stream).st_size for stream in (1, 2)]
        socket.send_fds(_to_keeper, [json.dumps({"sizes": sizes}).encode()], [1, 2])


def _pass_on_signals(pid: int) -> int:
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        sent = signal.sigwaitinfo({*_PASSED_ON, signal.SIGCHLD})
        if sent.si_signo == signal.SIGCHLD:
            continue
        # The terminal sends Ctrl-C to the command too, but a hangup only to a session's leader.
        if sent.si_code != _SENT_BY_KERNEL or sent.si_signo == signal.SIGHUP:
            os.kill(pid, sent.si_signo)
    return keeper.exit_code(ended[1])


class _Watch:
    """What the keeper knows of the command."""

    def __init__(self, front: int, notes: socket.socket) -> None:
        self._front, self._notes = front, notes
        notes.setblocking(False)
        self._streams: dict[int, int] = {}
        """The command's output files, and where its part of each begins."""
        self._code: int | None = None
        self._deadline = float("inf")
        self._is_suspended = False

    def must_end(self, command: int) -> bool:
        self._read_notes()
        # SIGSTOP cannot be caught and passed on.
        if self._is_suspended != (keeper.status_of(self._front)[:1] == [b"T"]):
            self._is_suspended = not self._is_suspended
            os.kill(command, signal.SIGSTOP if self._is_suspended else signal.SIGCONT)
        if (overdue := time.monotonic() - self._deadline) <= 0:
            return False
        # On a busy machine, unloading a framework may take longer by itself.
        return overdue > _BUSY_SECONDS or keeper.status_of(command)[:1] not in ([b"R"], [b"D"])

    def conclude(self, code: int) -> int:
        """The exit code for the user. Explains the command's death, if it ended unexpectedly."""
        self._read_notes()
        if code == 128 + signal.SIGKILL and time.monotonic() > self._deadline:
            with suppress(OSError):
                os.write(2, f"{last_words.CUT_SHORT}\n".encode())
        if self._code is not None or os.getppid() != self._front:
            return self._code or 0
        if code - 128 in _STOPS:
            text = str(Interrupted(code - 128))
        else:
            files = {os.fstat(fd).st_ino: (fd, at) for fd, at in self._streams.items()}.values()
            outputs = [end_of(f"/proc/self/fd/{fd}", start) for fd, start in files]
            text = f"The command's process {last_words.explain(outputs, code)}"
        with suppress(OSError):
            if "--json" in sys.argv:
                os.write(1, json.dumps({"ok": False, "error": text}, indent=2).encode() + b"\n")
            elif os.isatty(1):
                os.write(1, b"\x1b[?25h")  # The progress bars hide the cursor.
            os.write(2, f"{without_controls(text)}\n".encode(errors="replace"))
        return code if code > 128 else 1

    def _read_notes(self) -> None:
        with suppress(BlockingIOError):
            while True:
                message, streams, _, _ = socket.recv_fds(self._notes, 1024, 2)
                note = json.loads(message)
                if "code" in note:
                    self._code = note["code"]
                    self._deadline = time.monotonic() + last_words.EXIT_SECONDS
                    continue
                for old in self._streams:
                    os.close(old)
                self._streams = dict(zip(streams, note["sizes"], strict=True))
