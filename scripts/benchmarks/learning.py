"""Trains the tasks in configs/benchmarks, and prints the table of docs/results.md.

Usage: learning.py FOLDER [TASK...], after `scripts/setup` of both frameworks. Each run has one
core, and as many go at once as there are cores. Runs that FOLDER already has are not repeated. The
curves go to FOLDER/results.png. Exits 1 if a mean misses its mark.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Queue
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from harness.reporting.curves import COLOURS, band

ROOT = Path(__file__).resolve().parents[2]
SEEDS = (0, 1, 2)
START_UP_SECONDS = 45
"""What a run gets beyond its training time before it is stopped in the middle of an iteration."""
Rows = list[dict[str, Any]]


class Task(NamedTuple):
    mark: float
    is_compared: bool = False
    """Whether it also runs on TensorFlow, and with `preset: rllib` for the same time."""


TASKS = {
    "pendulum": Task(-250, is_compared=True),
    "airnet": Task(1500, is_compared=True),
    "foraging": Task(0.98, is_compared=True),
    "foraging_2s": Task(0.8),
    "speaker_listener": Task(-16),
    "spread": Task(-45),
}


class Benchmark:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.cores: Queue[int] = Queue()
        for core in os.sched_getaffinity(0):
            self.cores.put(core)

    def train_with_preset(self, task: str, framework: str) -> None:
        self._train(task, framework, framework, [f"seeds={list(SEEDS)}"])

    def train_with_defaults(self, task: str, seed: int) -> None:
        seconds = self.seconds(task)
        overrides = ["preset=rllib", f"seeds=[{seed}]", f"stop={{time: {seconds}}}"]
        self._train(task, f"rllib-{seed}", "torch", overrides, seconds + START_UP_SECONDS)

    def seconds(self, task: str) -> float:
        return fmean(rows[-1]["seconds"]["total"] for rows in self.results(task, "torch"))

    def results(self, task: str, contender: str) -> list[Rows]:
        """Each seed's results. RLlib's defaults get only the iterations that ended in time."""
        limit = self.seconds(task) if contender == "rllib" else np.inf
        trials = [self.folder / task / contender / f"tune/trial_{seed:03d}" for seed in SEEDS]
        if contender == "rllib":
            trials = [self.folder / task / f"rllib-{seed}/tune/trial_000" for seed in SEEDS]
        files = (trial / "result.json" for trial in trials)
        lines = (file.read_text().splitlines() if file.exists() else [] for file in files)
        seeds = [list(map(json.loads, each)) for each in lines]
        if contender != "rllib" and not all(rows and rows[-1]["done"] for rows in seeds):
            run = self.folder / task / contender
            sys.exit(f"{run} did not finish: see {run}.log. Delete the folder to train it again.")
        return [[row for row in rows if row["seconds"]["total"] <= limit] for rows in seeds]

    def alarms(self, task: str, contender: str) -> list[str]:
        """Everything that the learning doctor said, during the runs or at their end."""
        logs = sorted((self.folder / task).glob(f"{contender}*.log"))
        lines = (line for log in logs for line in log.read_text().splitlines())
        return [line for line in lines if line.startswith("Learning:")]

    def _train(
        self,
        task: str,
        name: str,
        framework: str,
        overrides: list[str],
        timeout: float | None = None,
    ) -> None:
        if (out := self.folder / task / name).exists():
            return
        out.parent.mkdir(parents=True, exist_ok=True)
        core = self.cores.get()
        command = ["taskset", "-c", str(core), str(ROOT / f".venv-{framework}/bin/python")]
        command += ["-m", "harness", "train", str(ROOT / f"configs/benchmarks/{task}.yaml")]
        command += ["--out", str(out), *(f"--set={each}" for each in overrides)]
        with (
            out.with_suffix(".log").open("w") as log,
            subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT) as process,
        ):
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
            process.terminate()
        self.cores.put(core)


def contenders(task: str) -> list[str]:
    return ["torch", "tensorflow", "rllib"] if TASKS[task].is_compared else ["torch"]


def train_all(benchmark: Benchmark, tasks: list[str]) -> None:
    compared = [task for task in tasks if TASKS[task].is_compared]
    first: list[Callable[[], None]] = [
        *(partial(benchmark.train_with_preset, task, "torch") for task in reversed(tasks)),
        *(partial(benchmark.train_with_preset, task, "tensorflow") for task in reversed(compared)),
    ]
    # These need the times of the first.
    then = [partial(benchmark.train_with_defaults, t, seed) for t in compared for seed in SEEDS]
    for jobs in (first, then):
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(lambda job: job(), jobs))


def print_table(benchmark: Benchmark, tasks: list[str]) -> bool:
    """Returns whether every mean with a preset is at its mark."""
    print("| Task | Run | Mean | Seeds | Steps | Seconds | Seconds to the mark | Alarms |")
    print("|---" * 8 + "|")
    has_passed = True
    for task in tasks:
        mark = TASKS[task].mark
        for contender in contenders(task):
            seeds = benchmark.results(task, contender)
            cells = ["no iteration ended in time", "", "", "", ""]
            mean = -np.inf
            if all(seeds):
                last = [rows[-1] for rows in seeds]
                mean = fmean(row["return_mean"] for row in last)
                cells = [
                    f"{mean:,.4g}" + " (missed)" * (mean < mark),
                    ", ".join(f"{row['return_mean']:,.4g}" for row in last),
                    f"{fmean(row['env_steps'] for row in last):,.0f}",
                    f"{fmean(row['seconds']['total'] for row in last):.0f}",
                    ", ".join(_seconds_to(mark, rows) for rows in seeds),
                ]
            has_passed &= contender == "rllib" or mean >= mark
            alarms = str(len(benchmark.alarms(task, contender)))
            print(f"| {' | '.join([task, contender, *cells, alarms])} |")
    return has_passed


def _seconds_to(mark: float, rows: Rows) -> str:
    reached = (row for row in rows if row["episodes"] and row["return_mean"] >= mark)
    return next((f"{row['seconds']['total']:.0f}" for row in reached), "never")


def draw_curves(benchmark: Benchmark, tasks: list[str]) -> None:
    figure = Figure(figsize=(11, 6), layout="constrained")
    for axes, task in zip(figure.subplots(2, 3).flat, tasks, strict=False):
        for colour, contender in zip(COLOURS, contenders(task), strict=False):
            points = (
                [(row["env_steps"], row["return_mean"]) for row in rows if row["episodes"]]
                for rows in benchmark.results(task, contender)
            )
            if series := [tuple(np.array(each).T) for each in points if each]:
                steps, mean, low, high = band(series)
                label = "preset: rllib" if contender == "rllib" else contender
                axes.plot(steps, mean, color=colour, label=label)
                axes.fill_between(steps, low, high, color=colour, alpha=0.16, linewidth=0)
        axes.axhline(TASKS[task].mark, color="#444444", linestyle=":", label="mark")
        axes.set(title=task, xlabel="Environment steps", ylabel="Return")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.legend(frameon=False)
    figure.savefig(benchmark.folder / "results.png", dpi=80)


def main(arguments: list[str]) -> int:
    if not arguments or not set(arguments[1:]) <= TASKS.keys():
        sys.exit(f"{__doc__}\nThe tasks are: {', '.join(TASKS)}.")
    benchmark, tasks = Benchmark(Path(arguments[0]).resolve()), arguments[1:] or list(TASKS)
    train_all(benchmark, tasks)
    draw_curves(benchmark, tasks)
    return not print_table(benchmark, tasks)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
