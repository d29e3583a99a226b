"""Kills a run at random moments, resumes it each time, and checks what is left.

Usage: fault_check.py [KILLS [SEED]], in a framework's environment. Exits 1 at the first fault.

A quarter of the kills fall in the start-up, and the rest among quick iterations with a checkpoint
after every second one. Half hit the command alone, and half its whole process group.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from harness.runs.trial_folder import TrialFolder

EVERY = 2
EXPERIMENT = f"""
env: {{source: airnet, args: {{aircraft: 3, max_steps: 5}}, normalize: true}}
model: {{fcnet_hiddens: [64]}}
training: {{train_batch_size: 10, num_epochs: 1}}
resources: {{gpu: none, env_runners: 0}}
checkpoint: {{every: {EVERY}, keep: 2}}
stop: {{iterations: 1_000_000}}
"""


def start(folder: Path, *overrides: str) -> subprocess.Popen[bytes]:
    exists = (folder / "run/experiment.yaml").exists()
    if not exists:
        shutil.rmtree(folder / "run", ignore_errors=True)  # Killed before it held any settings.
    arguments = ["resume", "run"] if exists else ["train", "experiment.yaml", "--out", "run"]
    return subprocess.Popen(
        [sys.executable, "-m", "harness", *arguments, *overrides],
        cwd=folder,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )


def survivors(folder: Path) -> list[Path]:
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            found += [link] * (link.readlink() == folder)
    return found


def wait_until(condition: Any, seconds: float, complaint: str) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, complaint
        time.sleep(0.1)


def is_past(trial: TrialFolder, iteration: int) -> bool:
    return len(trial.rows()) > iteration


def inspect(folder: Path, safe: int) -> tuple[int, int]:
    """The newest checkpoint's iteration, and how many iterations past it are lost."""
    wait_until(lambda: not survivors(folder), 60, "a process outlived the command")
    trial = TrialFolder(folder / "run/tune/trial_000")
    whole, damaged = trial.checkpoints()
    results = trial.path / "result.json"
    lines = results.read_bytes().split(b"\n")[:-1] if results.exists() else []
    numbers = [json.loads(line)["iterations"] for line in lines]
    newest = whole[-1].iteration if whole else 0
    assert not damaged, damaged
    assert numbers == list(range(1, len(numbers) + 1)), "an iteration is repeated or missing"
    assert safe <= newest <= len(numbers) <= newest + EVERY, (safe, newest, len(numbers))
    assert [row["env_steps"] for row in trial.rows()][: len(numbers)] == [10 * n for n in numbers]
    return newest, len(numbers) - newest


def main(kills: int = 20, seed: int = 0) -> None:
    rng, safe, most_lost = random.Random(seed), 0, 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        (folder / "experiment.yaml").write_text(EXPERIMENT)
        trial = TrialFolder(folder / "run/tune/trial_000")
        for kill in range(kills):
            with start(folder) as child:
                try:
                    if is_early := kill % 4 == 1:
                        time.sleep(rng.uniform(0, 8))
                    else:
                        wait_until(partial(is_past, trial, safe + EVERY), 300, "it did not train")
                        time.sleep(rng.uniform(0, 1))
                    assert child.poll() is None, "it ended by itself"
                finally:
                    (os.killpg if rng.random() < 0.5 else os.kill)(child.pid, signal.SIGKILL)
            safe, lost = inspect(folder, safe)
            most_lost = max(most_lost, lost)
            when = "starting" if is_early else "training"
            print(f"Kill {kill + 1}, while {when}: checkpoint {safe}, {lost} lost", flush=True)
        assert start(folder, "--set", f"stop.iterations={safe + 3}").wait() == 0
        summary = json.loads((folder / "run/summary.json").read_text())
        assert (summary["status"], inspect(folder, safe)) == ("finished", (safe + 3, 0))
    print(f"{summary['framework']}: {kills} kills survived; at most {most_lost} iterations lost.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
