"""Handles Ctrl-C, SIGTERM and a closed terminal.

Left to itself, Tune would exit with 0 on Ctrl-C, and die without a checkpoint on the others.
"""

import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, Self

_DUPLICATE_SECONDS = 0.3
"""A second signal within this time is ignored: `timeout` and `uv run` deliver each one twice."""


class Signals:
    """Raises KeyboardInterrupt on a signal. With `defer_first`, the first only sets `received`."""

    def __init__(self, pass_on: Callable[[int], object] | None = None) -> None:
        """With `pass_on`, that gets every signal, and nothing is raised."""
        self._pass_on = pass_on
        self.received: int | None = None
        self.defer_first = False
        self._received_at, self._owner = 0.0, os.getpid()
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # It is ignored under `nohup`.
            numbers.append(signal.SIGHUP)
        self._previous = {number: signal.getsignal(number) for number in numbers}
        self._install(dict.fromkeys(numbers, self._handle))
        return self

    def __exit__(self, *_: object) -> None:
        self._install(self._previous)

    def _handle(self, number: int, _: Any) -> None:
        if os.getpid() != self._owner:  # A simulator that was forked has inherited this handler.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if self._pass_on:
            self.received = self.received or number
            self._pass_on(number)
            return
        if self.received is None:
            self.received, self._received_at = number, time.monotonic()
            if self.defer_first:
                return
        # A closing terminal sends SIGHUP through both the shell and the kernel.
        elif number == signal.SIGHUP or time.monotonic() - self._received_at < _DUPLICATE_SECONDS:
            return
        raise KeyboardInterrupt

    @staticmethod
    def _install(handlers: dict[int, Any]) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)
