"""The failures that we expect. Each says where, what and how to fix it, and has an exit code."""

import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path

from harness import redaction

_HARNESS_FOLDER = Path(__file__).parent
_HIDDEN_PACKAGES = {"ray", "tensorflow", "tf_keras", "keras", "torch", "tree"}
_LAST_BYTES, _LAST_LINES, _LONGEST_LINE = 1 << 17, 8, 500


class HarnessError(Exception):
    """Base of every expected failure. Its text is fit to print without a traceback."""

    exit_code = 1

    def __str__(self) -> str:
        return redaction.blanked(super().__str__())


class TrialError(HarnessError):
    """Training began and could not go on."""


class ConfigError(HarnessError):
    """The configuration, the environment or the run directory is wrong."""

    exit_code = 2


class EnvError(ConfigError):
    """The environment returned something that its own spaces or its API do not allow."""


class HardwareError(HarnessError):
    """This machine cannot do what was asked."""

    exit_code = 3


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run."""

    def __init__(self, signal_number: int, advice: str = "") -> None:
        super().__init__(f"Stopped by signal {signal_number}. {advice}".rstrip())
        self.exit_code, self._arguments = 128 + signal_number, (signal_number, advice)

    def __reduce__(self) -> tuple[type, tuple[int, str]]:
        return type(self), self._arguments


def is_sigterm(error: BaseException) -> bool:
    """Ray's workers turn SIGTERM into a SystemExit, in whatever code is running."""
    return hasattr(error, "ray_terminate_msg")


def explain(error: BaseException) -> str:
    """Describe an exception by the user's frames, leaving out ours, Ray's and the framework's."""
    chain = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    # RLlib wraps an environment's exception in a bare RuntimeError.
    for cause in chain:
        if isinstance(cause, HarnessError):
            return str(cause)
        frames = [f for f in traceback.extract_tb(cause.__traceback__) if is_user_code(f.filename)]
        if frames:
            text = f"{user_frames(frames)}\n{''.join(traceback.format_exception_only(cause))}"
            if isinstance(cause, SystemExit):  # Code that exits usually prints the reason first.
                text += last_output(own_output())
            return redaction.blanked(text.rstrip())
    return redaction.blanked("".join(traceback.format_exception_only(chain[-1])).rstrip())


def user_frames(frames: Sequence[traceback.FrameSummary]) -> str:
    lines = traceback.format_list(frames)
    return "".join(["Traceback (your frames):\n", *lines]).rstrip() if lines else ""


def last_output(outputs: Iterable[str]) -> str:
    """The last lines of each of a process's output streams, under a heading."""
    shown = []
    for text in outputs:
        # Ray marks its workers' logs with lines such as ":job_id:01000000".
        lines = [
            each
            for each in redaction.blanked(text).splitlines()
            if each.strip() and not each.startswith(":")
        ]
        shown += [each[:_LONGEST_LINE] for each in lines[-_LAST_LINES:]]
    return "\n  ".join(["Its last output:", *dict.fromkeys(shown)]) if shown else ""


def own_output() -> list[str]:
    return [end_of(f"/proc/self/fd/{stream}") for stream in (1, 2)]


def end_of(path: str | Path, start: int = 0) -> str:
    """The last part of a file, from `start` at the earliest. A terminal or a pipe has none."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return ""
    with open(path, "rb") as file:
        file.seek(max(start, os.path.getsize(path) - _LAST_BYTES))
        return file.read(_LAST_BYTES).decode(errors="replace")


def location_of(thread: int) -> str | None:
    """The innermost line of user code that a thread is running, if any."""
    stack = traceback.extract_stack(sys._current_frames()[thread])
    frame = next((each for each in reversed(stack) if is_user_code(each.filename)), None)
    return frame and f"{frame.name}() at {frame.filename}:{frame.lineno}"


def is_our_code(filename: str) -> bool:
    return Path(filename).is_relative_to(_HARNESS_FOLDER)


def is_user_code(filename: str) -> bool:
    """Whether a file is user code: not ours, Python's, Ray's or a framework's."""
    path = Path(filename)
    if not path.is_absolute() or is_our_code(filename):
        return False
    if path.is_relative_to(Path(traceback.__file__).parent) and "site-packages" not in path.parts:
        return False
    pairs = list(zip(path.parts, path.parts[1:], strict=False))
    if ("rllib", "examples") in pairs:  # Users name these as their own models and environments.
        return True
    return not any(a.endswith("-packages") and b in _HIDDEN_PACKAGES for a, b in pairs)


class FastPathError(Exception):
    """A fast path cannot start, or differs from the plain one. The text is the reason's clause."""

    @classmethod
    def of(cls, error: Exception) -> "FastPathError":
        first_line = str(error).strip().partition("\n")[0][:200].rstrip(".")
        return error if isinstance(error, cls) else cls(f"it failed with: {first_line}")
