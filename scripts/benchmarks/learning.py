"""Trains the tasks in configs/benchmarks, and prints the table of docs/results.md.

Usage: learning.py FOLDER [TASK...], after `scripts/setup` of both frameworks. A run that stops at a
time goes alone on two cores. The others have one core each, and go side by side. Runs that FOLDER
already has are not repeated. The curves go to FOLDER/results.png. Exits 1 if a preset's mean misses
its mark.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Queue
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from harness.reporting.plots import COLOURS, band

ROOT = Path(__file__).resolve().parents[2]
SEEDS = (0, 1, 2)
Rows = list[dict[str, Any]]


class Task(NamedTuple):
    mark: float
    is_compared: bool = False
    """Whether it also runs on TensorFlow, and with `preset: rllib` for the same time."""
    is_timed: bool = False
    """Whether it stops at a time, so that its return depends on the cores that it has."""


class Run(NamedTuple):
    task: str
    contender: str
    seed: int


TASKS = {
    "pendulum": Task(-250, is_compared=True),
    "airnet": Task(1500, is_compared=True, is_timed=True),
    "foraging": Task(0.98, is_compared=True),
    "foraging_2s": Task(0.8),
    "speaker_listener": Task(-16),
    "spread": Task(-45),
}


class Benchmark:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def train(self, task: str, contender: str, seed: int, cores: list[int]) -> None:
        if (out := self._run(task, contender, seed)).exists():
            return
        out.parent.mkdir(parents=True, exist_ok=True)
        framework, overrides = contender, [f"seeds=[{seed}]", "evaluation.final_episodes=0"]
        overrides.append("rllib.reporting.metrics_num_episodes_for_smoothing=100")
        if contender == "rllib":
            framework = "torch"
            overrides += ["preset=rllib", f"stop={{time: {self.seconds(task)}}}"]
        command = ["taskset", "-c", ",".join(map(str, cores))]
        command += [str(ROOT / f".venv-{framework}/bin/python"), "-m", "harness", "train"]
        command += [str(ROOT / f"configs/benchmarks/{task}.yaml"), "--out", str(out)]
        command += [f"--set={each}" for each in overrides]
        with out.with_suffix(".log").open("w") as log:
            subprocess.run(command, stdout=log, stderr=log, cwd=ROOT, check=False)

    def seconds(self, task: str) -> float:
        return fmean(rows[-1]["seconds"]["total"] for rows in self.results(task, "torch"))

    def results(self, task: str, contender: str) -> list[Rows]:
        """Each seed's results. RLlib's defaults get only the iterations that ended in time."""
        limit = self.seconds(task) if contender == "rllib" else np.inf
        seeds = (_read_results(self._run(task, contender, seed)) for seed in SEEDS)
        return [[row for row in rows if row["seconds"]["total"] <= limit] for rows in seeds]

    def alarms(self, task: str, contender: str) -> list[str]:
        """Everything that the learning doctor said, during the runs or at their end."""
        logs = (self._run(task, contender, seed).with_suffix(".log") for seed in SEEDS)
        lines = (line for log in logs for line in log.read_text().splitlines())
        return [line for line in lines if line.startswith("Learning:")]

    def _run(self, task: str, contender: str, seed: int) -> Path:
        return self.folder / task / f"{contender}-{seed}"


def _read_results(run: Path) -> Rows:
    file = run / "tune/trial_000/result.json"
    rows = list(map(json.loads, file.read_text().splitlines())) if file.exists() else []
    if not (rows and rows[-1]["done"]):
        sys.exit(f"{run} did not finish: see {run}.log. Delete the folder to train it again.")
    return rows


def contenders(task: str) -> list[str]:
    return ["torch", "tensorflow", "rllib"] if TASKS[task].is_compared else ["torch"]


def train_side_by_side(benchmark: Benchmark, runs: list[Run], core_sets: list[list[int]]) -> None:
    """Each run takes one of the sets of cores when it is free."""
    free: Queue[list[int]] = Queue()
    for cores in core_sets:
        free.put(cores)

    def train(run: Run) -> None:
        cores = free.get()
        try:
            benchmark.train(*run, cores)
        finally:
            free.put(cores)

    with ThreadPoolExecutor(len(core_sets)) as pool:
        list(pool.map(train, runs))


def train_all(benchmark: Benchmark, tasks: list[str]) -> None:
    cores = sorted(os.sched_getaffinity(0))
    runs = [Run(t, each, seed) for t in reversed(tasks) for each in contenders(t) for seed in SEEDS]
    # RLlib's defaults come last, as they need the times of the others.
    for is_rllib in (False, True):
        group = [run for run in runs if (run.contender == "rllib") == is_rllib]
        alone = [run for run in group if TASKS[run.task].is_timed]
        others = [run for run in group if run not in alone]
        train_side_by_side(benchmark, others, [[core] for core in cores])
        train_side_by_side(benchmark, alone, [cores[:2]])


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
