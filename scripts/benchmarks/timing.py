"""Starts one contender in its own environment, and times its iterations by the wall clock."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.hardware.inventory import Machine

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
FRAMEWORKS = ("tensorflow", "torch")
PEERS = ("rl-games", "sample-factory")
"""They run in .venv-peers."""
CORES = Machine().cores()
WARM_UP_SECONDS, MAX_SECONDS = 1.5, 900
MEMORY_EVERY = 5
"""In seconds. Reading a process's memory stalls it, so most runs have it read only at the end."""
NO_STOP = "stop={time: 1h, iterations: null, env_steps: null}"

Lines = list[dict[str, Any]]


class Unfinished(SystemExit):
    """A contender has failed, or has run out of time."""


def after_warm_up(lines: Lines) -> Lines:
    """The first of these only starts the clock.

    It is never the first of all, as a trainer may have sampled ahead while its learner compiled.
    """
    return [line for line in lines if line["time"] >= lines[0]["time"] + WARM_UP_SECONDS]


def is_timed(seconds: float) -> Callable[[Lines], bool]:
    def is_done(lines: Lines) -> bool:
        timed = after_warm_up(lines)
        return len(timed) > 1 and timed[-1]["time"] - timed[0]["time"] >= seconds

    return is_done


@dataclass(frozen=True)
class Measured:
    lines: Lines
    """One for each iteration that trained, with seconds since the start and MiB in use."""
    memory: float
    """MiB at the end."""

    def rate(self, counter: str = "trained") -> float:
        """A counter's growth each second, with all that happens between the iterations."""
        # A run that has a goal may reach it while it warms up.
        timed = after_warm_up(self.lines)
        first, last = (timed if len(timed) > 1 else self.lines)[0], self.lines[-1]
        return (last[counter] - first[counter]) / (last["time"] - first["time"])

    @property
    def seconds(self) -> float:
        return self.lines[-1]["time"] - self.lines[0]["time"]

    def __str__(self) -> str:
        returns = [line["return"] for line in self.lines if line["return"] is not None]
        learned = f", return {returns[0]:,.1f} to {returns[-1]:,.1f}" if returns else ""
        rows, last = self.lines[-1]["trained"] / len(self.lines), self.lines[-1]["time"]
        return (
            f"{self.rate():,.0f} rows a second, {len(self.lines)} iterations of {rows:,.0f} rows "
            f"in {last:.0f} s{learned}"
        )


def parse(
    parser: argparse.ArgumentParser, known: Collection[str]
) -> tuple[argparse.Namespace, list[str], list[str]]:
    """The options, the names among the words, and the overrides among them."""
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("words", nargs="*", metavar="NAME|PATH=VALUE", help=", ".join(known))
    parser.add_argument("--seconds", type=float, default=8, help="to time each, after its warm-up")
    arguments = parser.parse_intermixed_args()
    names = [word for word in arguments.words if "=" not in word]
    if unknown := set(names) - set(known):
        parser.error(f"There is no {unknown.pop()}. There are: {', '.join(known)}")
    return arguments, names, [word for word in arguments.words if "=" in word]


def descendants(pid: int) -> Iterator[int]:
    yield pid
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in children.read_text().split():
                yield from descendants(int(child))


def memory(pid: int) -> float:
    """MiB over a process and its descendants, with shared pages counted once."""
    total = 0
    for each in descendants(pid):
        with contextlib.suppress(OSError, IndexError):
            total += int(Path(f"/proc/{each}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return total / 1024


@contextlib.contextmanager
def running(command: list[Any], **options: Any) -> Iterator[subprocess.Popen[Any]]:
    """A process that is killed after the block, with all that it has started."""
    child = subprocess.Popen(command, **options)
    try:
        yield child
    finally:
        for pid in list(descendants(child.pid)):
            with contextlib.suppress(OSError):
                # That one frees PyTorch's shared memory once the others are gone, and then ends.
                if not Path(f"/proc/{pid}/comm").read_text().startswith("torch_shm"):
                    os.kill(pid, signal.SIGKILL)
        child.wait()


def measure(
    label: str,
    contender: str,
    workload: dict[str, Any],
    is_done: Callable[[Lines], bool],
    watches_memory: bool = False,
    checkout: Path = ROOT,
) -> Measured:
    """Says on standard error what it has measured, so that one can see whether each learns."""
    if contender in PEERS:
        venv, script = "peers", "peers.py"
    else:
        venv, script = "torch" if contender == "sb3" else workload["framework"], "contenders.py"
    if contender == "harness":
        workload = workload | {"overrides": [NO_STOP, *workload["overrides"]]}
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name,
        tempfile.TemporaryFile("w+") as output,
    ):
        home = Path(name)
        (home / "workload.json").write_text(json.dumps(workload))
        (home / "log").touch()
        # With this file in its home, stock Ray does not query the cloud metadata addresses.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        env = os.environ | {
            "HOME": name,
            "RAY_TMPDIR": name,
            "BENCHMARK_LOG": str(home / "log"),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.getenv("PYTHONPATH")])),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        if workload["resources"]["gpu"] == "none":
            env["CUDA_VISIBLE_DEVICES"] = ""
        python = checkout.resolve() / f".venv-{venv}/bin/python"
        command = [python, HERE / script, contender, home / "workload.json"]
        started, lines = time.time(), Lines()
        used, last_read = 0.0, started
        with (
            # Ray imports from the working directory, which may be another checkout.
            running(command, cwd=home, env=env, stdout=output, stderr=output) as child,
            (home / "log").open() as log,
        ):
            while not is_done(lines):
                if child.poll() is not None or time.time() - started > MAX_SECONDS:
                    output.seek(0)
                    raise Unfinished(f"{label} did not finish:\n{output.read()[-3000:]}")
                time.sleep(0.25)
                if watches_memory and time.time() - last_read > MEMORY_EVERY:
                    used, last_read = memory(child.pid), time.time()
                for line in map(json.loads, log.readlines()):
                    is_new = line["trained"] > (lines[-1]["trained"] if lines else 0)
                    if is_new and not is_done(lines):
                        lines.append(line | {"time": line["time"] - started, "memory": used})
            measured = Measured(lines, memory(child.pid))
    print(f"{label}: {measured}", file=sys.stderr)
    return measured
