"""Stops a run in every way at random moments, resumes it each time, and checks what is left.

Usage: fault_check.py [STOPS [SEED [WAY ...]]], in a framework's environment. Exits 1 at the first
fault. The ways are taken in turn, so the default of 30 stops makes three of each.

A third of the stops fall in the start-up, and the rest among quick iterations. A kill may lose the
iterations since the last checkpoint. A signal that ends the trial's own process may lose the one
whose weights had not yet reached the driver. Every other way must lose none.
"""

import json
import os
import pty
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.runs.trial_directory import TrialDirectory

EVERY = 2
"""Iterations between checkpoints before a kill. Before any other stop, there are none."""
ENVIRONMENT = """
import os, time
from harness.envs import airnet

def make(hang):
    env = airnet.make(aircraft=3, max_steps=5, face="dicts")
    step = env.step
    def step_or_hang(*arguments):
        while os.path.exists(hang):
            time.sleep(0.2)
        return step(*arguments)
    env.step = step_or_hang
    return env
"""
EXPERIMENT = """
env: {source: "env.py:make", args: {hang: hang}, normalize: true}
model: {fcnet_hiddens: [64]}
training: {train_batch_size: 10, num_epochs: 1}
resources: {gpu: none}
checkpoint: {keep: 2}
stop: {iterations: 1_000_000}
"""


@dataclass
class Command:
    process: subprocess.Popen[bytes]
    folder: Path
    output: int | None
    """The reading end of its pipe or terminal."""

    def signal_group(self, number: int) -> None:
        os.killpg(self.process.pid, number)

    def close_output(self) -> None:
        if self.output is not None:
            os.close(self.output)
        self.output = None

    def drain_output(self) -> None:
        with suppress(OSError):
            if self.output is not None:
                os.read(self.output, 1 << 20)


def ctrl_c_into_tee(command: Command) -> None:
    command.close_output()
    command.signal_group(signal.SIGINT)


def ctrl_c_twice(command: Command) -> None:
    (command.folder / "hang").touch()
    time.sleep(1)
    command.signal_group(signal.SIGINT)
    time.sleep(1)
    command.signal_group(signal.SIGINT)


def close_terminal(command: Command) -> None:
    command.close_output()  # The kernel sends SIGHUP, and so would the shell.
    command.signal_group(signal.SIGHUP)


def signal_everyone(command: Command) -> None:
    """Send SIGTERM to every process of the run, as systemd and Slurm do."""
    others = {int(link.parent.name) for link in survivors(command.folder)} - {command.process.pid}
    for each in (command.process.pid, *others):
        with suppress(ProcessLookupError):
            os.kill(each, signal.SIGTERM)


def hang_then_stop(command: Command) -> None:
    (command.folder / "hang").touch()
    time.sleep(1)
    command.process.terminate()


@dataclass(frozen=True)
class Way:
    stop: Callable[[Command], None]
    signal: int
    has_terminal: bool = False
    runners: int = 0
    may_lose: int = 0


WAYS = {
    "kill": Way(lambda command: command.process.kill(), signal.SIGKILL, may_lose=EVERY),
    "sigterm": Way(lambda command: command.process.terminate(), signal.SIGTERM),
    "ctrl-c-into-tee": Way(ctrl_c_into_tee, signal.SIGINT),
    "closed-terminal": Way(close_terminal, signal.SIGHUP, has_terminal=True),
    "kill-group": Way(
        lambda command: command.signal_group(signal.SIGKILL), signal.SIGKILL, may_lose=EVERY
    ),
    "sigterm-group": Way(lambda command: command.signal_group(signal.SIGTERM), signal.SIGTERM),
    "hung-runner": Way(hang_then_stop, signal.SIGTERM, runners=1),
    "hung-environment": Way(hang_then_stop, signal.SIGTERM),
    "ctrl-c-twice": Way(ctrl_c_twice, signal.SIGINT),
    "sigterm-everyone": Way(signal_everyone, signal.SIGTERM, may_lose=1),
}


def start(folder: Path, way: Way, *settings: str) -> Command:
    exists = (folder / "run/experiment.yaml").exists()
    if not exists:
        shutil.rmtree(folder / "run", ignore_errors=True)  # Killed before it held any settings.
    arguments = ["resume", "run"] if exists else ["train", "experiment.yaml", "--out", "run"]
    every = EVERY if way.signal == signal.SIGKILL else 10**6
    settings = (f"checkpoint.every={every}", f"resources.env_runners={way.runners}", *settings)
    arguments += [word for each in settings for word in ("--set", each)]
    reader, writer = pty.openpty() if way.has_terminal else os.pipe()
    os.set_blocking(reader, False)
    process = subprocess.Popen(
        [sys.executable, "-m", "harness", *arguments],
        cwd=folder,
        stdout=writer,
        stderr=writer if way.has_terminal else None,
        start_new_session=not way.has_terminal,
        preexec_fn=(lambda: os.login_tty(1)) if way.has_terminal else None,
    )
    os.close(writer)
    return Command(process, folder, reader)


def survivors(folder: Path) -> list[Path]:
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            found += [link] * (link.readlink() == folder)
    return found


def wait_until(condition: Callable[[], object], seconds: float, complaint: str) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, complaint
        time.sleep(0.1)


def inspect(folder: Path, safe: int) -> tuple[int, int]:
    """The newest checkpoint's iteration, and how many iterations past it are lost."""
    wait_until(lambda: not survivors(folder), 20, "a process outlived the command")
    trial = TrialDirectory(folder / "run/tune/trial_000")
    valid, damaged = trial.checkpoints()
    results = trial.path / "result.json"
    lines = results.read_bytes().split(b"\n")[:-1] if results.exists() else []
    numbers = [json.loads(line)["iterations"] for line in lines]
    newest = valid[-1].iteration if valid else 0
    assert not damaged, damaged
    assert numbers == list(range(1, len(numbers) + 1)), "an iteration is repeated or missing"
    assert safe <= newest <= len(numbers) <= newest + EVERY, (safe, newest, len(numbers))
    assert [row["env_steps"] for row in trial.rows()][: len(numbers)] == [10 * n for n in numbers]
    return newest, len(numbers) - newest


def run_and_stop(folder: Path, way: Way, rng: random.Random, past: int | None) -> None:
    """Start the run, and stop it after iteration `past`, or if that is None, during start-up."""
    command, trial = start(folder, way), TrialDirectory(folder / "run/tune/trial_000")

    def has_trained() -> bool:
        command.drain_output()
        assert command.process.poll() is None, "it ended by itself"
        return past is None or len(trial.rows()) > past

    def has_ended() -> bool:
        command.drain_output()
        return command.process.poll() is not None

    try:
        wait_until(has_trained, 300, "it did not train")
        time.sleep(rng.uniform(0, 8 if past is None else 1))
        with suppress(ProcessLookupError):
            way.stop(command)
        wait_until(has_ended, 90, "it did not stop")
    finally:
        command.process.kill()
        command.close_output()
        (folder / "hang").unlink(missing_ok=True)
    # Before Python has imported the command, a signal has its default effect.
    status, is_killed = command.process.wait(), way.signal == signal.SIGKILL
    assert status == 128 + way.signal or (status == -way.signal and (is_killed or not past)), status
    if not is_killed and past is not None:
        assert json.loads((folder / "run/summary.json").read_text())["status"] == "interrupted"


def main(stops: int = 30, seed: int = 0, *names: str) -> None:
    rng, safe, lost, names = random.Random(seed), 0, 0, names or tuple(WAYS)
    most_lost = Counter[str]()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, the runs would ignore it too.
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        (folder / "experiment.yaml").write_text(EXPERIMENT)
        (folder / "env.py").write_text(ENVIRONMENT)
        for number in range(stops):
            name, is_early, lost_before = names[number % len(names)], number % 3 == 1, lost
            run_and_stop(folder, WAYS[name], rng, None if is_early else safe + lost + EVERY)
            safe, lost = inspect(folder, safe)
            # A stop during the checks leaves the rows of the kill before it as they were.
            newly_lost = 0 if is_early and lost == lost_before else lost
            assert newly_lost <= WAYS[name].may_lose, f"{name} lost {newly_lost}"
            most_lost[name] = max(most_lost[name], newly_lost)
            when = "starting" if is_early else "training"
            print(
                f"{number + 1}. {name} while {when}: checkpoint {safe}, {newly_lost} lost",
                flush=True,
            )
        last = start(folder, WAYS["kill"], f"stop.iterations={safe + 3}")
        last.close_output()
        assert last.process.wait() == 0
        summary = json.loads((folder / "run/summary.json").read_text())
        assert (summary["status"], inspect(folder, safe)) == ("finished", (safe + 3, 0))
        assert summary["trials"][0]["task"] == 0
    print(
        f"{summary['framework']}: {stops} stops survived. Most iterations lost: {dict(most_lost)}"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]), *sys.argv[3:])
