"""Trains RLlib's reference tasks, and prints how each seed did against RLlib's pass mark.

Usage: reference.py [TASK...] [PATH=VALUE...], in a framework's environment. Exits 1 on a miss.
"""

import os
import sys
import tempfile
from pathlib import Path

import harness
from harness import config

TASKS = Path(__file__).resolve().parents[2] / "configs" / "reference"


def main(arguments: list[str]) -> int:
    overrides = ["seeds=[0, 1, 2]", "evaluation.final_episodes=0"]
    overrides.append(
        "rllib.reporting.metrics_num_episodes_for_smoothing=100"
    )  # As in RLlib's tests.
    overrides += [each for each in arguments if "=" in each]
    names = [each for each in arguments if "=" not in each]
    missed = False
    # Ray prints to standard output, which is kept for the table.
    table = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for path in [TASKS / f"{name}.yaml" for name in names] or sorted(TASKS.glob("*.yaml")):
        stop = config.load(path, overrides).experiment.stop
        with tempfile.TemporaryDirectory() as folder:
            summary = harness.train(path, overrides=overrides, out=folder).summary
            curves = harness.curves(folder)
        at_mark = curves[(curves.metric == "return_mean") & (curves.value >= stop.return_)]
        cells = [path.stem, summary["framework"], f"{stop.return_:g} in {stop.env_steps:,}"]
        for trial in summary["trials"]:
            steps = at_mark[at_mark.trial == trial["id"]].env_steps
            missed |= steps.empty
            miss = f"MISSED: {trial['return_mean']:.0f} at {trial['env_steps']:,}"
            cells.append(miss if steps.empty else f"{steps.min():,}")
        print(f"| {' | '.join(cells)} |", file=table, flush=True)
    return missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
