"""Measures what is not a rate: starting, a sweep's further trials, many policies, memory, a runner.

Usage: overheads.py [MEASURE...] [PATH=VALUE...], in a framework's environment.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import gymnasium
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv

import harness
from harness.processes import keeper

TINY = [
    *("preset=standard", "env={source: CartPole-v1}", "training.train_batch_size=128"),
    *("stop.iterations=1", "resources={gpu: none, env_runners: 0}"),
]
SWARM = Path(__file__).with_name("swarm.yaml")
PICTURE, FURTHER_TRIALS, ROUNDS = (84, 84, 4), 20, 3


class Pictures(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, PICTURE, np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(0, 256, PICTURE, np.uint8), {}

    def step(self, action):
        return self.reset()[0], float(action), self.np_random.random() < 0.01, False, {}


class Introspective(CartPoleEnv):
    """Reports its process's memory, and the age at which that took its first step."""

    first_step = None

    def step(self, action):
        if self.first_step is None:
            started = int(keeper.status_of(os.getpid())[19]) / os.sysconf("SC_CLK_TCK")
            self.first_step = time.clock_gettime(time.CLOCK_BOOTTIME) - started
        info = {"seconds": self.first_step, "bytes": kernels_figure(os.getpid(), "VmRSS")}
        info["frameworks"] = len(sys.modules.keys() & {"torch", "tensorflow", "ray.rllib"})
        return *super().step(action)[:4], info


def kernels_figure(pid: int, name: str) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split(f"{name}:")[1].split()[0])


def train(file: Path | None, overrides: list[str]) -> tuple[float, float, int]:
    """The seconds to the first iteration and to the last, and the trial's peak memory in bytes."""
    with tempfile.TemporaryDirectory() as folder:
        (empty := Path(folder, "empty.yaml")).write_text("name: overheads")
        command = [
            sys.executable,
            "-m",
            "harness",
            "train",
            file or empty,
            "--out",
            f"{folder}/run",
        ]
        started, times, peak = time.monotonic(), [], 0
        command += [f"--set={each}" for each in overrides]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
            for line in child.stdout:
                if b": iteration " in line:
                    times.append(time.monotonic() - started)
                    peak = max(peak, peak_memory(Path(folder, "run/tune/trial_000/result.json")))
        if child.returncode:
            sys.exit(f"This failed: {command}")
    return times[0], times[-1], peak


def peak_memory(results: Path) -> int:
    """The kernel's high-water mark for the trial's process, while that lives."""
    try:
        pid = json.loads(results.read_text().splitlines()[0])["pid"]
        return kernels_figure(pid, "VmHWM")
    except (OSError, IndexError):
        return 0


def start(extra: list[str]) -> str:
    cases = {"CartPole": (None, TINY), "the swarm, which imports RLlib": (SWARM, [])}
    seconds = {
        name: median(train(file, [*own, "stop.iterations=1", *extra])[0] for _ in range(ROUNDS))
        for name, (file, own) in cases.items()
    }
    return ", ".join(f"{each:.1f} s for {name}" for name, each in seconds.items())


def sweep(extra: list[str]) -> str:
    first, last, _ = train(None, [*TINY, f"seeds={list(range(1 + FURTHER_TRIALS))}", *extra])
    each = (last - first) / FURTHER_TRIALS
    return f"{each:.2f} s for each further trial, or {each / first:.3f} of the start"


def policies(extra: list[str]) -> str:
    many = ["env.args.agents=50", "policies=per_agent", "stop.iterations=1", *extra]
    each, shared = (train(SWARM, [*many, *own])[0] for own in ([], ["policies=shared"]))
    return f"{each:.1f} s from the start to the first iteration's end with 50, {shared:.1f} with 1"


def memory(extra: list[str]) -> str:
    settings = [f"env={{source: '{__file__}:Pictures', normalize: false}}"]
    settings += ["resources={gpu: none, env_runners: 0}"]
    settings += ["training.num_epochs=1", "stop.iterations=3", "model.conv_filters=[[4, 8, 8]]"]
    sizes = 2000, 12000
    small, large = (
        train(None, [*settings, f"training.train_batch_size={size}", *extra])[2] for size in sizes
    )
    return f"{(large - small) / (sizes[1] - sizes[0]) / np.prod(PICTURE):.2f} times a row's size"


def runner(extra: list[str]) -> str:
    settings = [*TINY, f"env={{source: '{__file__}:Introspective'}}", "resources.env_runners=1"]
    with tempfile.TemporaryDirectory() as folder:
        (empty := Path(folder, "empty.yaml")).write_text("name: overheads")
        run = harness.train(empty, overrides=[*settings, *extra], out=Path(folder, "run"))
        info = json.loads((run.path / "tune/trial_000/result.json").read_text())["info"]
    return (
        f"{info['seconds']:.2f} s from its process's start to its first step, with "
        f"{info['bytes'] / 2**20:.0f} MiB resident and {info['frameworks']:.0f} of PyTorch, "
        "TensorFlow and RLlib imported"
    )


if __name__ == "__main__":
    measures = {each.__name__: each for each in (start, sweep, policies, memory, runner)}
    names, overrides = ([a for a in sys.argv[1:] if ("=" in a) == each] for each in (False, True))
    if not set(names) <= measures.keys():
        sys.exit(f"{__doc__}\nThe measures are: {', '.join(measures)}.")
    for name in names or measures:
        print(f"{name}: {measures[name](overrides)}", flush=True)
