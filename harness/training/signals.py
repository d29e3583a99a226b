"""Ctrl-C and SIGTERM. Tune would die on the second, and exit with 0 on the first."""

import signal
import threading
from typing import Any, Self

_STOPS = (signal.SIGINT, signal.SIGTERM)


class Signals:
    """While `patient`, a first signal is only noted. Any other raises KeyboardInterrupt."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.patient = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._previous = {number: signal.getsignal(number) for number in _STOPS}
        self.listen()
        return self

    def __exit__(self, *_: object) -> None:
        self._install(self._previous)

    def listen(self) -> None:
        """Call it again after ray.init(), which installs a handler of its own."""
        self._install(dict.fromkeys(_STOPS, self._handle))

    def _handle(self, number: int, _: Any) -> None:
        self.received = self.received or number
        if not self.patient:
            raise KeyboardInterrupt
        self.patient = False

    @staticmethod
    def _install(handlers: dict[int, Any]) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, handler or signal.SIG_DFL)
