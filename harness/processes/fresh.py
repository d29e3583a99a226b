"""Calls functions in a new Python process, which has none of this one's modules or threads."""

import atexit
import codecs
import functools
import logging
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn, ParamSpec, Self, TypeVar

from harness.errors import ConfigError, HarnessError, Interrupted, end_of, explain
from harness.processes import keeper, last_words
from harness.signals import Signals

P = ParamSpec("P")
T = TypeVar("T")
_PROGRAM = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve()"
_log = logging.getLogger("harness")


def contained(function: Callable[P, T]) -> Callable[P, T]:
    """Run it in a new process with a keeper, unless this is one already, as a command's is."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        if last_words.is_heard:
            return function(*arguments, **options)
        process = FreshProcess(is_in_foreground=True)
        with Signals(process.send_signal) as signals, process:
            try:
                return process.call(functools.partial(call, *arguments, **options))
            except Interrupted:
                raise
            except (KeyboardInterrupt, ConfigError):
                if signals.received:
                    raise Interrupted(signals.received) from None
                raise

    return call


class FreshProcess:
    """It starts with the first call. What it prints and logs comes out here."""

    def __init__(
        self, say: Callable[[str], None] | None = None, *, is_in_foreground: bool = False
    ) -> None:
        """`say` gets its log. In the foreground, it gets the terminal's signals too."""
        self._say, self._is_in_foreground = say, is_in_foreground
        self._keeper: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    def send_signal(self, number: int) -> None:
        if not self._keeper:
            raise Interrupted(number)
        self._keeper.send_signal(number)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        process = self._keeper = self._keeper or self._start()
        try:
            self._pipe.send((sys.argv, sys.orig_argv, function, arguments))
            self._is_busy = True
            value: T
            value, error = self._receive()
            self._is_busy = False
        except (EOFError, ConnectionError):
            code = process.wait()
            why = last_words.explain([each.end() for each in self._outputs], code)
            self._end()
            raise ConfigError(f"The process {why}") from None
        if error:
            raise error
        return value

    def _start(self) -> subprocess.Popen[bytes]:
        self._pipe, theirs = Pipe()
        self._outputs, self._is_busy = (_Output("stdout"), _Output("stderr")), True
        arguments = map(str, (theirs.fileno(), os.getpid(), *sys.path))
        with theirs:
            return subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *arguments],
                stdout=self._outputs[0].file,
                stderr=self._outputs[1].file,
                env=os.environ,
                pass_fds=[theirs.fileno()],
                start_new_session=not self._is_in_foreground,
            )

    def _receive(self) -> Any:
        while True:
            has_message = self._pipe.poll(0.1)
            for output in self._outputs:
                output.show()
            if has_message:
                name, level, content = self._pipe.recv()
                if name is None:
                    return content
                if self._say:
                    self._say(content)
                else:
                    logging.getLogger(name).log(level, "%s", content)

    def _end(self) -> None:
        if not (process := self._keeper):
            return
        if not self._is_busy:
            try:
                self._pipe.send(None)
                process.wait(last_words.EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                _log.warning(last_words.CUT_SHORT)
            except ConnectionError:
                pass
        if process.poll() is None:
            keeper.end(process.pid)
            process.wait()
        self._keeper = None
        self._pipe.close()
        for output in self._outputs:
            output.show()
            output.file.close()


class _Output:
    """A standard stream of the process. It is a file, so that its last words can be read."""

    def __init__(self, name: str) -> None:
        self.file = open(os.memfd_create(name), "a+b", buffering=0)  # noqa: SIM115
        self._name, self._shown = name, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def show(self) -> None:
        while new := os.pread(self.file.fileno(), 1 << 16, self._shown):
            self._shown += len(new)
            with suppress(OSError, ValueError):
                print(self._decoder.decode(new), end="", file=getattr(sys, self._name), flush=True)

    def end(self) -> str:
        return end_of(f"/proc/self/fd/{self.file.fileno()}")


def serve() -> NoReturn:
    """The new process's program."""
    pipe, sending = Connection(int(sys.argv[1])), threading.Lock()
    os.set_inheritable(pipe.fileno(), False)
    if (code := keeper.keep(int(sys.argv[2]))) is not None:
        os._exit(code)
    last_words.leave()

    def send(*message: Any) -> None:
        with sending:
            pipe.send(message)

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send(record.name, record.levelno, self.format(record))

    _log.addHandler(Handler())
    _log.setLevel(logging.INFO)
    _log.propagate = False
    # Between calls, a signal is for the parent to act on.
    signal.signal(signal.SIGINT, lambda *_: None)
    while request := pipe.recv():
        sys.argv, sys.orig_argv, function, arguments = request
        send(None, None, _outcome(function, arguments))
    atexit._run_exitfuncs()
    last_words.exit_quietly(0)


def _outcome(function: Callable[..., Any], arguments: Any) -> tuple[Any, BaseException | None]:
    try:
        with Signals():
            return function(*arguments), None
    except (HarnessError, KeyboardInterrupt) as error:
        return None, error
    except SystemExit as error:
        return None, ConfigError(explain(error))
    except Exception as error:
        if type(error).__module__ != "builtins":  # The caller may be unable to import its class.
            return None, RuntimeError(traceback.format_exc())
        error.add_note(traceback.format_exc())
        return None, error
