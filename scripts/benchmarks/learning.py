"""Trains the tasks in configs/benchmarks, and prints the table of docs/results.md.

Usage: learning.py FOLDER [TASK...] [--seeds N] [--set PATH=VALUE]. Each run has one core, and they
go side by side. Runs that FOLDER already has are not repeated. The curves go to FOLDER/results.png.
A task's file names any package that it needs, which may be in a folder on PYTHONPATH.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Queue
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from harness.reporting.plots import COLOURS, band

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
TUNED_ON = [
    *("lunar_lander", "hopper", "half_cheetah", "mountain_car", "pendulum", "airnet", "spread")
]
HELD_OUT = [
    *("walker", "swimmer", "acrobot", "door_key", "mamujoco"),
    *("foraging", "foraging_2s", "speaker_listener"),
]
"""Run these only once a change to a preset is settled."""
SETTINGS = "evaluation.final_episodes=50", "rllib.reporting.metrics_num_episodes_for_smoothing=100"
Rows = list[dict[str, Any]]


def train_all(runs: dict[Path, tuple[Path, list[str]]]) -> None:
    """Each folder gets a run of a file with some settings, unless it has one."""
    free: Queue[int] = Queue()
    for core in os.sched_getaffinity(0):
        free.put(core)

    def train(out: Path) -> None:
        (file, settings), core = runs[out], free.get()
        command = ["taskset", "-c", str(core), sys.executable, "-m", "harness", "train", str(file)]
        command += [f"--out={out}", *(f"--set={each}" for each in settings)]
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.with_suffix(".log").open("w") as log:
            subprocess.run(command, stdout=log, stderr=log, check=False)
        free.put(core)

    with ThreadPoolExecutor(free.qsize()) as pool:
        list(pool.map(train, [out for out in runs if not out.exists()]))


def trial_of(run: Path) -> dict[str, Any]:
    file = run / "summary.json"
    trials = json.loads(file.read_text())["trials"] if file.exists() else []
    if not (trials and trials[0]["status"] == "finished"):
        sys.exit(f"{run} did not finish: see {run}.log. Delete the folder to train it again.")
    return trials[0]


def results_of(run: Path) -> Rows:
    return list(map(json.loads, (run / "tune/trial_000/result.json").read_text().splitlines()))


def has_alarm(run: Path) -> bool:
    """Whether the learning doctor said anything, during the run or at its end."""
    lines = run.with_suffix(".log").read_text().splitlines()
    return any(line.startswith("Learning:") for line in lines)


def print_table(runs: dict[str, list[Path]]) -> None:
    print(
        "| Task | Held out | Steps | Mean | Seeds | In training | Last gamma | Seconds | Alarms |"
    )
    print("|---" * 9 + "|")
    for task, seeds in runs.items():
        trials = list(map(trial_of, seeds))
        scores = [each["final"]["score"] for each in trials]
        gammas = sorted({round(g, 3) for each in trials for g in each["gammas"].values()})
        cells = [task, "yes" if task in HELD_OUT else "", f"{trials[0]['env_steps']:,}"]
        cells += [f"{fmean(scores):,.5g}", ", ".join(f"{each:,.5g}" for each in scores)]
        cells += [f"{fmean(each['score'] for each in trials):,.5g}", ", ".join(map(str, gammas))]
        cells += [f"{fmean(t['seconds'] for t in trials):.0f}", str(sum(map(has_alarm, seeds)))]
        print(f"| {' | '.join(cells)} |")


def draw_curves(runs: dict[str, list[Path]], file: Path) -> None:
    rows = math.ceil(len(runs) / 4)
    figure = Figure(figsize=(12, 2.4 * rows), layout="constrained")
    for number, (task, seeds) in enumerate(runs.items(), 1):
        points = (
            [(row["env_steps"], row["return_mean"]) for row in results_of(run) if row["episodes"]]
            for run in seeds
        )
        steps, mean, low, high = band([tuple(np.array(each).T) for each in points])
        axes = figure.add_subplot(rows, 4, number, title=task)
        axes.plot(steps, mean, color=COLOURS[0])
        axes.fill_between(steps, low, high, color=COLOURS[0], alpha=0.16, linewidth=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.supxlabel("Environment steps")
    figure.supylabel("Return in training")
    figure.savefig(file, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tasks", nargs="*", default=TUNED_ON + HELD_OUT)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="PATH=VALUE")
    given = parser.parse_args()
    folder, seeds = given.folder.resolve(), range(given.seeds)
    runs = {task: [folder / f"{task}-{seed}" for seed in seeds] for task in given.tasks}
    train_all(
        {
            out: (CONFIGS / f"benchmarks/{task}.yaml", [f"seeds=[{seed}]", *SETTINGS, *given.set])
            for task, outs in runs.items()
            for seed, out in enumerate(outs)
        }
    )
    print_table(runs)
    draw_curves(runs, folder / "results.png")


if __name__ == "__main__":
    main()
