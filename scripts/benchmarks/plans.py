"""Trains with the plans for 1, 16 and 32 cores, and prints how well each learns from equal steps.

Usage: plans.py [TASK|PATH=VALUE...] [--cores N...] [--seeds N]. The cores are pretended: a plan's
runners are real, and share the ones that this machine has. So the times are the plans' predictions.
LunarLander needs the package box2d, and Hopper and Walker2d need mujoco.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

from harness import config
from harness.events import RunListener
from harness.hardware.inventory import Machine
from harness.training import run

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
TASKS = {
    "airnet": ("quickstart.yaml", 20_480, ["baselines={}"]),
    "simple_spread": ("simple_spread.yaml", 153_600, []),
    "lunar_lander": ("benchmarks/lunar_lander.yaml", 500_000, []),
    "hopper": ("benchmarks/hopper.yaml", 1_000_000, []),
    "walker": ("benchmarks/walker.yaml", 1_000_000, []),
}


def train(task: str, cores: int, overrides: list[str]) -> tuple[float, dict[str, Any]]:
    """The final evaluation's score, and the plan."""
    file, steps, own = TASKS[task]
    settings = [f"stop={{iterations: null, env_steps: {steps}}}", "evaluation.final_episodes=50"]
    study = config.load(CONFIGS / file, [*settings, "resources.gpu=none", *own, *overrides])
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Machine, "cores", return_value=cores),
    ):
        run.train(study, Path(folder), RunListener())
        summary, plan = (
            json.loads(next(Path(folder).rglob(name)).read_text())
            for name in ("summary.json", "plan.json")
        )
    return summary["trials"][0]["final"]["score"], plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="TASK|PATH=VALUE")
    parser.add_argument("--cores", type=int, nargs="+", default=[1, 16, 32])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    tasks, extra = ([w for w in arguments.words if ("=" in w) == each] for each in (False, True))
    print("| Task | Cores | Runners | Copies | Batch | Ahead | Seeds | Mean | Predicted, s |")
    print("|---" * 9 + "|")
    for task in tasks or TASKS:
        for cores in arguments.cores:
            runs = [train(task, cores, [f"seeds=[{n}]", *extra]) for n in range(arguments.seeds)]
            scores, plan = [score for score, _ in runs], runs[0][1]
            own = plan["plan"]["trials"]["trial_000"]
            cells = [task, cores, own["env_runners"]]
            cells += [max(1, own["env_runners"]) * own["envs_per_runner"]]
            cells += [plan["training"]["train_batch_size"], own["sample_ahead"]]
            cells += [", ".join(f"{each:.4g}" for each in scores), f"{fmean(scores):.4g}"]
            print(
                "|", " | ".join(map(str, cells)), f"| {plan['expected_seconds']:.0f} |", flush=True
            )


if __name__ == "__main__":
    main()
