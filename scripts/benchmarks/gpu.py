"""Trains each workload on the GPU and then on the CPU, and prints a table of their speeds.

Usage: gpu.py FOLDER [WORKLOAD...] [PATH=VALUE...], in a framework's environment. The plan has the
whole machine, as in any run. Runs that FOLDER already has are not repeated.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean, median

from timing import ROOT, memory

SECONDS = 12
WORKLOADS = {
    "quickstart": "configs/quickstart.yaml",
    "airnet_ppo": "configs/airnet_ppo.yaml",
    "airnet_appo_lstm": "configs/airnet_appo_lstm.yaml",
    "pistonball": "configs/pistonball.yaml",
    "spread": "configs/benchmarks/spread.yaml",
}
DEVICES = {"GPU": "required", "CPU": "none"}


def train(file: str, out: Path, overrides: list[str]) -> None:
    """Train, and keep the peak memory of all the run's processes beside it."""
    stop = f"stop={{time: {SECONDS}, iterations: null, env_steps: null}}"
    command = [sys.executable, "-m", "harness", "train", str(ROOT / file), "--out", str(out)]
    command += [f"--set={each}" for each in (stop, "evaluation={final_episodes: 0}", *overrides)]
    peak = 0.0
    with out.with_suffix(".log").open("w") as log:
        child = subprocess.Popen(command, stdout=log, stderr=log)
        while child.poll() is None:
            peak = max(peak, memory(child.pid))
            time.sleep(2)
    if child.returncode:
        sys.exit(f"{out} failed: see {out}.log. Delete the folder to train it again.")
    out.with_suffix(".mib").write_text(f"{peak:.0f}")


def cells(out: Path) -> list[str]:
    """The first iteration starts the environments, and is left out if there is another."""
    rows = list(map(json.loads, (out / "tune/trial_000/result.json").read_text().splitlines()))
    rows = rows[1:] or rows
    sampling, learning = (
        median(row["seconds"][part] for row in rows) for part in ("sampling", "learning")
    )
    steps = median(sum(each["rows"] for each in row["policies"].values()) for row in rows)
    # Under WSL2, NVML may give either figure without the other.
    busy, used = (
        [row["gpu"][key] for row in rows if key in row.get("gpu", {})]
        for key in ("utilisation", "memory_mib")
    )
    return [
        str(rows[-1]["live_runners"]),
        f"{steps / (sampling + learning):,.0f}",
        f"{sampling:.2f}",
        f"{learning:.2f}",
        f"{fmean(busy):.0f}%" if busy else "",
        f"{max(used):,.0f}" if used else "",
        f"{int(out.with_suffix('.mib').read_text()):,}",
    ]


def main(arguments: list[str]) -> None:
    names, overrides = ([a for a in arguments[1:] if ("=" in a) == each] for each in (False, True))
    if not arguments or not set(names) <= WORKLOADS.keys():
        sys.exit(f"{__doc__}\nThe workloads are: {', '.join(WORKLOADS)}.")
    (folder := Path(arguments[0]).resolve()).mkdir(parents=True, exist_ok=True)
    print(
        "| Workload | Learner | Runners | Agent steps a second | Sampling, s | Learning, s ", end=""
    )
    print("| GPU busy | GPU MiB | Host MiB |\n" + "|---" * 9 + "|", flush=True)
    for name in names or WORKLOADS:
        for device, mode in DEVICES.items():
            if not (out := folder / f"{name}-{device}").exists():
                train(WORKLOADS[name], out, [f"resources.gpu={mode}", *overrides])
            print(f"| {' | '.join([name, device, *cells(out)])} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
